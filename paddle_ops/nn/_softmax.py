import torch
from torch import Tensor

from paddle_ops._interop.patched import watch
from paddle_ops._interop.routing import formulas, route
from paddle_ops._ops.cross_entropy import cross_entropy
from paddle_ops.nn._base import Ours

_is_softmax_patched = watch("nn.Softmax.forward", "nn.functional.softmax", "Tensor.softmax")
_is_log_softmax_patched = watch("nn.LogSoftmax.forward", "nn.functional.log_softmax", "Tensor.log_softmax")
_is_loss_patched = watch("nn.CrossEntropyLoss.forward", "nn.functional.cross_entropy")


def _axis(dim: int | None, input: Tensor) -> int:
    if dim is not None:
        return dim
    return 0 if input.dim() in (0, 1, 3) else 1  # what torch's modules choose when given none


class Softmax(Ours, torch.nn.Softmax):
    """`torch.nn.Softmax` on `paddle_ops.softmax`."""

    def forward(self, input: Tensor) -> Tensor:
        operators = route(input)
        if operators is formulas or _is_softmax_patched():
            return super().forward(input)
        return operators.softmax(input, _axis(self.dim, input), None)


class LogSoftmax(Ours, torch.nn.LogSoftmax):
    """`torch.nn.LogSoftmax` on `paddle_ops.log_softmax`."""

    def forward(self, input: Tensor) -> Tensor:
        operators = route(input)
        if operators is formulas or _is_log_softmax_patched():
            return super().forward(input)
        return operators.log_softmax(input, _axis(self.dim, input), None)


class CrossEntropyLoss(Ours, torch.nn.CrossEntropyLoss):
    """`torch.nn.CrossEntropyLoss` on `paddle_ops.cross_entropy`."""

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        if _is_loss_patched():
            return super().forward(input, target)
        return cross_entropy(
            input,
            target,
            self.weight,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
        )
