"""The loss of transformers' causal language models, which first casts all logits to float32.

A model takes another function for it as `loss_function`. Pickles name `FusedLoss` here, so it must not move.
"""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, functional

from paddle_ops._foreign.probe import attempt, suits_kernels
from paddle_ops._softmax import cross_entropy


class _Logits:
    """Stands for logits in float32. All that it can do is be reshaped, and go to `cross_entropy`."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.device = tensor, tensor.device

    def float(self) -> "_Logits":
        return self

    def view(self, *sizes: int) -> "_Logits":
        return _Logits(self.tensor.reshape(*sizes))

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any, keywords: Any) -> Any:
        if function is not functional.cross_entropy:
            return NotImplemented
        logits, target = arguments
        options = {name: value for name, value in keywords.items() if value is not None}
        if not logits.tensor.is_cuda:
            return cross_entropy(logits.tensor.float(), target, **options)
        with torch.autocast("cuda"):  # which makes the loss float32
            return cross_entropy(logits.tensor, target, **options)


class FusedLoss:
    """Calls the library's own function, with logits that put off their cast."""

    def __init__(self, model_class: Any, loss_type: str | None) -> None:
        self.model_class, self.settings = model_class, SimpleNamespace(loss_type=loss_type)
        self.getter = model_class.loss_function.fget  # torch 2.13 cannot trace this part

    def __reduce__(self) -> tuple[Any, ...]:
        return FusedLoss, (self.model_class, self.settings.loss_type)  # a property's getter does not pickle

    def look_up(self) -> Callable[..., Tensor]:
        """At each call, as the stock model does, so that `torch.compile` makes the same graphs of both.

        GPT-2's lookup warns, which ends a graph. In one graph with the loss, its logits would get a gradient
        of zeros, which costs a compiled step 1 to 3% in time and 14% in memory.
        """
        return self.getter(self.settings)

    def __call__(self, logits: Tensor, *arguments: Any, **keywords: Any) -> Tensor:
        is_ours = suits_kernels(logits) and logits.dtype != torch.float64
        return self.look_up()(_Logits(logits) if is_ours else logits, *arguments, **keywords)


def adopt(model: Any) -> bool:
    if not isinstance(getattr(type(model), "loss_function", None), property) or not hasattr(model, "lm_head"):
        return False
    own = model.loss_function
    is_default = getattr(own, "__name__", None) == "ForCausalLMLoss" and not any(
        each is own for each in vars(model).values()
    )
    fused = FusedLoss(type(model), getattr(model, "loss_type", None))
    if not is_default or not _confirm(fused, own):
        return False
    model.loss_function = fused
    return True


def revert(model: Module) -> None:
    for name in [name for name, value in vars(model).items() if isinstance(value, FusedLoss)]:
        del vars(model)[name]


@attempt
def _confirm(fused: FusedLoss, own: Callable[..., Tensor]) -> bool:
    logits, labels = torch.randn(2, 5, 7).bfloat16(), torch.randint(7, (2, 5))
    choices: list[dict[str, Any]] = [{}, {"num_items_in_batch": 3, "ignore_index": 1, "shift_labels": labels}]
    return fused.look_up() is own and all(
        torch.equal(own(_Logits(logits), labels, 7, **each), own(logits, labels, 7, **each))
        for each in choices
    )
