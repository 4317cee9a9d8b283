import torch
from torch import Tensor

from paddle_ops._norms import layer_norm, rms_norm
from paddle_ops._torch_internals import weight_and_bias


class LayerNorm(torch.nn.LayerNorm):
    """`torch.nn.LayerNorm` on `paddle_ops.layer_norm`."""

    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():
            weight, bias = weight_and_bias(self, LayerNorm)
            return layer_norm(input, self.normalized_shape, weight, bias, self.eps)
        return layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)


class RMSNorm(torch.nn.RMSNorm):
    """`torch.nn.RMSNorm` on `paddle_ops.rms_norm`."""

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.normalized_shape, self.weight, self.eps)
