import torch
from torch import Tensor

from paddle_ops._softmax import log_softmax, softmax


def _axis(dim: int | None, input: Tensor) -> int:
    if dim is not None:
        return dim
    return 0 if input.dim() in (0, 1, 3) else 1  # what torch's modules choose when given none


class Softmax(torch.nn.Softmax):
    """`torch.nn.Softmax` on `paddle_ops.softmax`."""

    def forward(self, input: Tensor) -> Tensor:
        return softmax(input, _axis(self.dim, input))


class LogSoftmax(torch.nn.LogSoftmax):
    """`torch.nn.LogSoftmax` on `paddle_ops.log_softmax`."""

    def forward(self, input: Tensor) -> Tensor:
        return log_softmax(input, _axis(self.dim, input))
