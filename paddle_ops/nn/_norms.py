import torch
from torch import Tensor

from paddle_ops._interop.internals import is_bare, weight_and_bias
from paddle_ops._interop.patched import watch
from paddle_ops._interop.routing import route
from paddle_ops._ops.group_norm import group_norm, group_norm_in_torchs_layout
from paddle_ops.nn._base import CONVERTED, Ours

_is_layer_norm_patched = watch("nn.LayerNorm.forward", "nn.functional.layer_norm", "layer_norm")
_is_group_norm_patched = watch("nn.GroupNorm.forward", "nn.functional.group_norm", "group_norm")
_is_rms_norm_patched = watch("nn.RMSNorm.forward", "nn.functional.rms_norm", "rms_norm")


class LayerNorm(Ours, torch.nn.LayerNorm):
    """`torch.nn.LayerNorm` on `paddle_ops.layer_norm`."""

    def forward(self, input: Tensor) -> Tensor:
        if _is_layer_norm_patched():
            return super().forward(input)
        weight, bias = weight_and_bias(self, LayerNorm)
        return route(input, weight, bias).layer_norm(
            input, self.normalized_shape, weight, bias, self.eps, None
        )


class RMSNorm(Ours, torch.nn.RMSNorm):
    """`torch.nn.RMSNorm` on `paddle_ops.rms_norm`."""

    def forward(self, x: Tensor) -> Tensor:
        # torch gives a channels-last input a channels-last result, and ours is contiguous.
        if _is_rms_norm_patched() or (getattr(x, "ndim", 0) > 3 and _keeps_channels_last(self, x)):
            return super().forward(x)
        weight = self.weight
        return route(x, weight).rms_norm(x, self.normalized_shape, weight, self.eps, None)


def _keeps_channels_last(norm: RMSNorm, x: Tensor) -> bool:
    is_strided = isinstance(x, Tensor) and not x.is_contiguous() and not x.is_nested
    return CONVERTED in norm.__dict__ and is_strided and x.stride(1) <= x.stride(-1)


class GroupNorm(Ours, torch.nn.GroupNorm):
    """`torch.nn.GroupNorm` on `paddle_ops.group_norm`."""

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input) if _is_group_norm_patched() else normalize_groups(self, input, None)


_GROUP_NORM_FORWARD = GroupNorm.forward


def normalize_groups(norm: GroupNorm, input: Tensor, activation: str | None) -> Tensor:
    function = group_norm_in_torchs_layout if CONVERTED in norm.__dict__ else group_norm
    return function(
        input, norm.num_groups, *weight_and_bias(norm, GroupNorm), norm.eps, activation=activation
    )


def is_plain_group_norm(module: torch.nn.Module) -> bool:
    """Whether a call of the module is `normalize_groups`, but for global hooks."""
    return type(module).forward is _GROUP_NORM_FORWARD and is_bare(module) and not _is_group_norm_patched()
