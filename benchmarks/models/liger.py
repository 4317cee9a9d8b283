import copy
import importlib
import sys
from typing import Any

from torch import nn


def with_liger(model: Any, family: str, fuses_head: bool) -> nn.Module:
    """A copy with Liger's kernels. Fusing the last Linear into the loss saves memory, and costs time."""
    model = copy.deepcopy(model)
    patch = getattr(importlib.import_module("liger_kernel.transformers"), f"apply_liger_kernel_to_{family}")
    # Liger also patches the library itself, so its copy must take those patches with it.
    patched = [vars(sys.modules[type(model.model).__module__]), vars(nn.functional)]
    stock = [dict(names) for names in patched]
    patch(model=model.model, fused_linear_cross_entropy=fuses_head, cross_entropy=not fuses_head)
    ligers = [dict(names) for names in patched]

    def install(versions: list[dict[str, Any]]) -> None:
        for names, version in zip(patched, versions, strict=True):
            names.update(version)

    install(stock)
    # A checkpoint calls a layer again, outside the model.
    running: list[nn.Module] = []

    def enter(module: nn.Module, *_: object) -> None:
        if not running:
            install(ligers)
        running.append(module)

    def leave(*_: object) -> None:
        running.pop()
        if not running:
            install(stock)

    for module in (model, *model.model.model.layers):
        module.register_forward_pre_hook(enter)
        module.register_forward_hook(leave, always_call=True)
    return model
