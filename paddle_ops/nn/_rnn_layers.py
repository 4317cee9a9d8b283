"""What GRU, LSTM and RNN do with a call. `states` lists the one or two initial states, or is empty."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from paddle_ops._rnn import Lengths, as_lengths
from paddle_ops._routing import kernels, own_operators
from paddle_ops._torch_internals import let_dynamo_trace, outside_graphs
from paddle_ops.nn._calls import try_torch
from paddle_ops.nn._rnn_script import ScriptableLayers

_Layers = TypeVar("_Layers", bound="Layers")


class Layers(ScriptableLayers):
    def __new__(cls: type[_Layers], *args: Any, **kwargs: Any) -> _Layers:
        let_dynamo_trace(Layers)  # here, because unpickling skips __init__
        return super().__new__(cls)

    def flatten_parameters(self) -> None:
        """The kernels read the parameters wherever they are. An LSTM with projections may go to cuDNN."""
        if self.proj_size:
            super().flatten_parameters()

    def _is_faster_in_torch(self, input: Any, states: list[Tensor]) -> bool:
        return False

    def _run(
        self,
        parameters: list[Tensor],
        input: Any,
        states: list[Tensor],
        lengths: Lengths | None,
        resets: Tensor | None,
    ) -> tuple[Any, list[Tensor]]:
        """Of a tensor or a PackedSequence. Returns the output and the final states."""
        is_packed, has_masks = isinstance(input, PackedSequence), lengths is not None or resets is not None
        if is_packed and has_masks:
            raise ValueError(
                f"{self._cell()}: lengths and resets need a padded input, but input is a PackedSequence"
            )
        data = input[0] if is_packed else input
        ours = kernels(data, *states, *parameters)
        if ours is None or (self.proj_size and self._is_faster_in_torch(input, states)):
            if not has_masks and self._has_torchs_cell():
                results = try_torch(_run_in_torch, super().forward, parameters[0], input, states)
                if results is not None:
                    return results
            ours = own_operators(data, *states, *parameters)
        if not is_packed:
            lengths = None if lengths is None else as_lengths(lengths)
            if input.dim() == 3:  # the usual call is spared two frames
                return self._run_operator(
                    ours, parameters, input, states, lengths, resets, None, 0, self.batch_first
                )
            return self._run_padded(ours, parameters, input, states, lengths, resets)
        if input.data.is_cuda or input.data.is_meta:
            return self._run_packed(ours, parameters, input, states)
        return _run_packed_eagerly(self, parameters, input, states)


@outside_graphs
def _run_packed_eagerly(
    layers: Layers, parameters: list[Tensor], input: PackedSequence, states: list[Tensor]
) -> tuple[PackedSequence, list[Tensor]]:
    """The reference's sizes depend on the values of `batch_sizes`, so it stays outside compiled graphs."""
    return layers._run_packed(own_operators(input.data, *states, *parameters), parameters, input, states)


def _run_in_torch(
    forward: Callable[..., Any], weight: Tensor, input: Any, states: list[Tensor]
) -> tuple[Any, list[Tensor]]:
    """torch's results, with the layout and the dtypes that the kernels give."""

    def run(input: Any, states: list[Tensor]) -> tuple[Any, list[Tensor]]:
        output, finals = forward(input, tuple(states) if len(states) > 1 else states[0] if states else None)
        return output, list(finals) if isinstance(finals, tuple) else [finals]

    device = weight.device.type
    autocasts = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    autocasts = autocasts and weight.dtype in (torch.float32, torch.float16, torch.bfloat16)
    if autocasts and device == "cpu":
        # There torch would round the gates to 16 bits, and a gate near 1 then stops the state altogether.
        with torch.autocast(device, enabled=False):
            output, finals = run(input.to(weight.dtype), [state.to(weight.dtype) for state in states])
    else:
        output, finals = run(input, states)
    if autocasts:
        dtype = torch.get_autocast_dtype(device)
        output = output.to(dtype)
        finals = [final.to(torch.float32 if dtype == torch.bfloat16 else dtype) for final in finals]
    return output if isinstance(output, PackedSequence) else output.contiguous(), finals
