"""GRU, LSTM and RNN. `states` lists the one or two initial states, or is empty."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import RNNBase
from torch.nn.utils.rnn import PackedSequence

from paddle_ops._interop.internals import has_patched_recurrent_functions, is_under_torch_func, parameters_of
from paddle_ops._interop.patched import watch
from paddle_ops._interop.routing import formulas, route
from paddle_ops._interop.tracers import let_dynamo_trace, outside_graphs
from paddle_ops._loading import extension
from paddle_ops._ops.activation import GRU_ACTIVATIONS, check_activation
from paddle_ops._ops.recurrence import has_torchs_cell
from paddle_ops._ops.recurrent import Lengths, as_lengths, as_states
from paddle_ops.nn._base import CONVERTED, Ours

_is_patched = watch("nn.GRU.forward", "nn.LSTM.forward", "nn.RNN.forward")
_GRU_DEFAULTS = {"reset_after": True, "activation": "tanh", "gate_activation": "sigmoid"}
_USUAL_CELL = (True, "tanh", "sigmoid")

# With `proj_size` the kernels multiply by a larger weight, which each call must form first. On an H100, in
# wall time with backward, we were 1.4x cuDNN at 8 steps and at 1,024 units, but 0.85x at 2,048 units, and
# 1.1x at twice these products a step.
_FEWEST_PROJECTED_STEPS, _MOST_PROJECTED_UNITS, _MOST_PROJECTED_PRODUCTS = 8, 1024, 1 << 26


class _Layers(Ours, RNNBase):
    @classmethod
    def _meet_torchs_tools(cls) -> None:
        super()._meet_torchs_tools()
        let_dynamo_trace(_Layers)

    def flatten_parameters(self) -> None:
        """The kernels read the parameters wherever they are. An LSTM with `proj_size` may go to cuDNN."""
        if self.proj_size:
            super().flatten_parameters()

    def _cell_options(self) -> tuple[bool, str, str]:
        """`reset_after`, `activation` and `gate_activation`."""
        return _USUAL_CELL


class GRU(_Layers, torch.nn.GRU):
    """`torch.nn.GRU`, with the cell options, `lengths` and `resets` of `paddle_ops.gru`."""

    def __init__(
        self,
        *args: Any,
        reset_after: bool = True,
        activation: str = "tanh",
        gate_activation: str = "sigmoid",
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self.reset_after = reset_after
        self.activation = check_activation("activation", activation, GRU_ACTIVATIONS)
        self.gate_activation = check_activation("gate_activation", gate_activation, GRU_ACTIVATIONS)

    def extra_repr(self) -> str:
        options = zip(_GRU_DEFAULTS.items(), self._cell_options(), strict=True)
        changed = (f", {name}={value!r}" for (name, default), value in options if value != default)
        return super().extra_repr() + "".join(changed)

    def forward(
        self,
        input: Tensor | PackedSequence,
        hx: Tensor | None = None,
        *,
        lengths: Lengths | None = None,
        resets: Tensor | None = None,
    ) -> tuple[Any, Tensor]:
        """Returns `(output, h_n)` as torch does. `lengths` and `resets` apply to every layer."""
        return _run(self, GRU, input, hx, [] if hx is None else [hx], lengths, resets)

    def _cell_options(self) -> tuple[bool, str, str]:
        own = self.__dict__
        if CONVERTED in own or "reset_after" not in own:  # the first release converted without a mark
            return _USUAL_CELL
        return own["reset_after"], own["activation"], own["gate_activation"]


class RNN(_Layers, torch.nn.RNN):
    """`torch.nn.RNN`, with the `lengths` and `resets` of `paddle_ops.gru`."""

    def forward(
        self,
        input: Tensor | PackedSequence,
        hx: Tensor | None = None,
        *,
        lengths: Lengths | None = None,
        resets: Tensor | None = None,
    ) -> tuple[Any, Tensor]:
        """Returns `(output, h_n)` as torch does. `lengths` and `resets` apply to every layer."""
        return _run(self, RNN, input, hx, [] if hx is None else [hx], lengths, resets)


class LSTM(_Layers, torch.nn.LSTM):
    """`torch.nn.LSTM`, with the `lengths` and `resets` of `paddle_ops.lstm`."""

    def forward(
        self,
        input: Tensor | PackedSequence,
        hx: tuple[Tensor, Tensor] | None = None,
        *,
        lengths: Lengths | None = None,
        resets: Tensor | None = None,
    ) -> tuple[Any, tuple[Tensor, Tensor]]:
        """Returns `(output, (h_n, c_n))` as torch does. `lengths` and `resets` apply to every layer."""
        return _run(self, LSTM, input, hx, [] if hx is None else [*as_states("LSTM", hx)], lengths, resets)


def _autocasts(input: Tensor) -> bool:
    device = input.device.type
    return torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)


def is_for_torchs_module(module: torch.nn.Module, operators: Any, tensors: tuple[Any, ...]) -> bool:
    """Whether a recurrent module leaves a call, which torch's module could take, to that one."""
    if CONVERTED not in module.__dict__:  # it has our dtypes and errors on every device
        return not _autocasts(tensors[0]) if operators is formulas else tensors[0].is_complex()
    if operators is not extension or extension.suits_kernels(*tensors):
        return operators is formulas
    return not is_under_torch_func() and tensors[0].numel() > 0  # only our formula takes those


def _is_faster_in_cudnn(lstm: _Layers, input: Any, states: list[Tensor]) -> bool:
    is_packed = isinstance(input, PackedSequence)
    data = input.data if is_packed else input
    # cuDNN cannot be compiled, has no backward pass in eval(), and has dtypes of its own under autocast.
    if (
        torch.compiler.is_compiling()
        or (torch.is_grad_enabled() and not lstm.training)
        or is_under_torch_func()
    ):
        return False
    if not data.is_cuda or (CONVERTED not in lstm.__dict__ and _autocasts(data)):
        return False
    steps = len(input.batch_sizes) if is_packed else input.shape[-2 if lstm.batch_first else 0]
    units = lstm.hidden_size + (lstm.proj_size if states else 0)
    products = data.shape[:-1].numel() * units**2
    return steps > 0 and (
        steps < _FEWEST_PROJECTED_STEPS
        or units > _MOST_PROJECTED_UNITS
        or products > steps * _MOST_PROJECTED_PRODUCTS
    )


def _run(
    module: _Layers,
    kind: Any,
    input: Any,
    hx: Any,
    states: list[Tensor],
    lengths: Lengths | None,
    resets: Tensor | None,
) -> tuple[Any, Any]:
    is_packed, has_masks = isinstance(input, PackedSequence), lengths is not None or resets is not None
    if is_packed and has_masks:
        raise ValueError(
            f"{kind.__name__}: lengths and resets need a padded input, but input is a PackedSequence"
        )
    data, parameters, cell = (
        input[0] if is_packed else input,
        parameters_of(module, kind),
        module._cell_options(),
    )
    tensors = (data, *states, *parameters)
    operators, rank = route(*tensors), data.dim()
    if (
        not has_masks
        and (cell is _USUAL_CELL or has_torchs_cell("GRU", *cell))
        and (
            _is_patched()
            or has_patched_recurrent_functions()
            or is_for_torchs_module(module, operators, tensors)
            or not 2 <= rank <= 3
            or (module.proj_size and _is_faster_in_cudnn(module, input, states))
        )
    ):
        output, finals = super(kind, module).forward(input, hx)
        return output.contiguous() if isinstance(output, Tensor) else output, finals

    call = (module, operators, parameters, cell)
    if is_packed:
        # The formula's sizes depend on the values of `batch_sizes`, so it stays outside compiled graphs.
        run = _run_packed if data.is_cuda or data.is_meta else _run_packed_eagerly
        output, *finals = run(call, input, states)
    elif rank == 2:
        masks = as_lengths(lengths), None if resets is None else _as_batch_of_one(resets)
        results = _call_operator(
            call, input.unsqueeze(1), [_as_batch_of_one(each) for each in states], *masks, False
        )
        output, *finals = (result.squeeze(1) for result in results)
    else:
        output, *finals = _call_operator(
            call, input, states, as_lengths(lengths) if has_masks else None, resets, module.batch_first
        )
    return output, finals[0] if len(finals) == 1 else tuple(finals)


def _as_batch_of_one(tensor: Tensor) -> Tensor:
    return tensor.unsqueeze(min(tensor.dim(), 1))


def _run_packed(call: tuple[Any, ...], input: PackedSequence, states: list[Tensor]) -> list[Any]:
    data, batch_sizes, sorted_indices, unsorted_indices = input
    # A compiler knows the count of sequences from a shape, but must wait for a value.
    if sorted_indices is not None:
        batch = sorted_indices.shape[0]
        for state in states:
            call[0].check_hidden_size(state, (state.shape[0], batch, state.shape[-1]))
        states = [state.index_select(1, sorted_indices) for state in states]
    else:
        batch = states[0].shape[-2] if states else int(batch_sizes[0])
    output, *finals = _call_operator(call, data, states, None, None, False, batch_sizes, batch)
    if unsorted_indices is not None:
        finals = [final.index_select(1, unsorted_indices) for final in finals]
    return [PackedSequence(output, batch_sizes, sorted_indices, unsorted_indices), *finals]


_run_packed_eagerly = outside_graphs(_run_packed)


def _call_operator(
    call: tuple[Any, ...],
    input: Tensor,
    states: list[Tensor],
    lengths: Tensor | None,
    resets: Tensor | None,
    batch_first: bool,
    batch_sizes: Tensor | None = None,
    packed_batch: int = 0,
) -> list[Tensor]:
    module, operators, parameters, cell = call
    return operators._rnn_layers(
        module.mode,
        input,
        states[0] if states else None,
        states[1] if len(states) > 1 else None,
        parameters,
        lengths,
        resets,
        batch_sizes,
        packed_batch,
        module.bias,
        module.num_layers,
        module.dropout if module.training else 0.0,
        module.bidirectional,
        batch_first,
        *cell,
        CONVERTED in module.__dict__,
    )
