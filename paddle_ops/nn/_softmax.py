import torch
from torch import Tensor
from torch.nn import functional

from paddle_ops._routing import operators
from paddle_ops._softmax import cross_entropy


def _axis(dim: int | None, input: Tensor) -> int:
    if dim is not None:
        return dim
    return 0 if input.dim() in (0, 1, 3) else 1  # what torch's modules choose when given none


class Softmax(torch.nn.Softmax):
    """`torch.nn.Softmax` on `paddle_ops.softmax`."""

    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():
            ours = operators(input)
            if ours is not None:
                return ours.softmax(input, _axis(self.dim, input), None)
        return functional.softmax(input, self.dim, _stacklevel=5)


class LogSoftmax(torch.nn.LogSoftmax):
    """`torch.nn.LogSoftmax` on `paddle_ops.log_softmax`."""

    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():
            ours = operators(input)
            if ours is not None:
                return ours.log_softmax(input, _axis(self.dim, input), None)
        return functional.log_softmax(input, self.dim, _stacklevel=5)


class CrossEntropyLoss(torch.nn.CrossEntropyLoss):
    """`torch.nn.CrossEntropyLoss` on `paddle_ops.cross_entropy`."""

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return cross_entropy(
            input,
            target,
            self.weight,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
        )
