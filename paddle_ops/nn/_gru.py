from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from paddle_ops._gru import Lengths, as_lengths
from paddle_ops._routing import kernels, own_operators
from paddle_ops._torch_internals import let_dynamo_trace, outside_graphs, parameters_of
from paddle_ops.nn._activation import GRU_ACTIVATIONS, check_activation
from paddle_ops.nn._calls import try_torch
from paddle_ops.nn._gru_script import ScriptableLayers


class GRU(ScriptableLayers):
    """`torch.nn.GRU`, with the cell options, `lengths` and `resets` of `paddle_ops.gru`."""

    def __new__(cls, *args: Any, **kwargs: Any) -> "GRU":
        let_dynamo_trace(GRU)  # here, because unpickling skips __init__
        return super().__new__(cls)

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

    def flatten_parameters(self) -> None:
        """Does nothing: the kernels read the parameters wherever they are."""

    def extra_repr(self) -> str:
        names = ("reset_after", "activation", "gate_activation")
        changed = (name for name in names if getattr(self, name) != getattr(GRU, name))
        return super().extra_repr() + "".join(f", {name}={getattr(self, name)!r}" for name in changed)

    def forward(
        self,
        input: Tensor | PackedSequence,
        hx: Tensor | None = None,
        *,
        lengths: Lengths | None = None,
        resets: Tensor | None = None,
    ) -> tuple[Any, Tensor]:
        """Returns `(output, h_n)` as torch does. `lengths` and `resets` apply to every layer."""
        parameters = parameters_of(self, GRU)
        is_packed = isinstance(input, PackedSequence)
        has_masks = lengths is not None or resets is not None
        if is_packed and has_masks:
            raise ValueError("GRU: lengths and resets need a padded input, but input is a PackedSequence")
        data = input[0] if is_packed else input
        ours = kernels(data, hx, *parameters)
        if ours is None:
            if not has_masks and self._has_torchs_cell():
                stock = super().forward  # type: ignore[has-type, unused-ignore]
                results = try_torch(_run_in_torch, stock, parameters[0], input, hx)
                if results is not None:
                    return results
            ours = own_operators(data, hx, *parameters)
        if isinstance(input, PackedSequence):
            return _run_packed_eagerly(self, parameters, input, hx)
        lengths = None if lengths is None else as_lengths(lengths)
        return self._run_padded(ours, parameters, input, hx, lengths, resets)

    def __prepare_scriptable__(self) -> "GRU":
        if type(self).forward is GRU.forward:  # a subclass's own is compiled as it stands
            self._overload_forward()
        return self


@outside_graphs
def _run_packed_eagerly(
    gru: GRU, parameters: list[Tensor], input: PackedSequence, hx: Tensor | None
) -> tuple[PackedSequence, Tensor]:
    """Its sizes depend on the values of `batch_sizes`, so it stays outside compiled graphs."""
    return gru._run_packed(own_operators(input.data, hx, *parameters), parameters, input, hx)


def _run_in_torch(
    forward: Callable[..., Any], weight: Tensor, input: Any, hx: Tensor | None
) -> tuple[Any, Tensor]:
    """torch's results, with the layout and the dtypes that the kernels give."""
    device = weight.device.type
    autocasts = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    autocasts = autocasts and weight.dtype in (torch.float32, torch.float16, torch.bfloat16)
    if autocasts and device == "cpu":
        # There torch would round the gates to 16 bits, and a gate near 1 then stops the state altogether.
        with torch.autocast(device, enabled=False):
            output, h_n = forward(input.to(weight.dtype), None if hx is None else hx.to(weight.dtype))
    else:
        output, h_n = forward(input, hx)
    if autocasts:
        dtype = torch.get_autocast_dtype(device)
        output, h_n = output.to(dtype), h_n.to(torch.float32 if dtype == torch.bfloat16 else dtype)
    return output if isinstance(output, PackedSequence) else output.contiguous(), h_n
