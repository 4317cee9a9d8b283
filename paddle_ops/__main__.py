"""`python -m paddle_ops`: says what is installed, checks each op against torch in float64, and times it."""

import platform
import sys
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.benchmark import Timer

import paddle_ops as po
from paddle_ops._loading import build

# Relative to the whole result. Rounding to float16 alone gives up to 0.001.
_LARGEST_ERROR = 0.005


class _Case(NamedTuple):
    name: str
    shapes: list[tuple[int, ...]]
    ours: Callable[..., Tensor]
    stock: Callable[..., Tensor]  # of the same operands, in any type and on any device
    timed: Callable[..., Tensor] | None = None  # what users of torch would call, if that is faster


def _stock_gru(x: Tensor, *parameters: Tensor) -> Tensor:
    hx = x.new_zeros(1, x.shape[1], parameters[1].shape[1])
    return torch.gru(x, hx, parameters, True, 1, 0.0, False, False, False)[0]


def _cases(scale: int, device: str) -> list[_Case]:
    steps, rows, hidden = 4 * scale, 64 * scale, 256
    module = torch.nn.GRU(hidden, hidden, device=device, dtype=torch.float16)
    return [
        _Case(
            "gru",
            [(steps, 8, hidden), *(tuple(parameter.shape) for parameter in module.parameters())],
            lambda x, *parameters: po.gru(x, None, *parameters)[0],
            _stock_gru,
            lambda x, *_: module(x)[0],
        ),
        _Case("softmax", [(scale, 32000)], po.softmax, lambda x: x.softmax(-1)),
        _Case(
            "layer_norm",
            [(rows, 4096), (4096,), (4096,)],
            lambda x, *parameters: po.layer_norm(x, 4096, *parameters),
            lambda x, *parameters: functional.layer_norm(x, (4096,), *parameters),
        ),
        _Case("cast", [(rows, 4096)], lambda x: po.cast(x, torch.float32), Tensor.float),
        _Case(
            "fc",
            [(rows, 768), (3072, 768), (3072,)],
            lambda x, weight, bias: po.linear(x, weight, bias, "gelu"),
            lambda *operands: functional.gelu(functional.linear(*operands)),
        ),
    ]


def _operands(case: _Case, device: str) -> list[Tensor]:
    input, *parameters = (torch.randn(shape, device=device) for shape in case.shapes)
    return [input.half(), *((parameter / 16).half() for parameter in parameters)]


def _error(case: _Case, device: str) -> float:
    """The largest in the output and the gradients."""
    operands = [operand.requires_grad_() for operand in _operands(case, device)]
    wide = [operand.detach().to("cpu", torch.float64).requires_grad_() for operand in operands]
    output, exact = case.ours(*operands), case.stock(*wide)
    seed = torch.randn_like(output)
    got = [output, *torch.autograd.grad(output, operands, seed)]
    want = [exact, *torch.autograd.grad(exact, wide, seed.to(exact))]
    return torch.stack([(a.to(b) - b).norm() / b.norm() for a, b in zip(got, want, strict=True)]).max().item()


@torch.no_grad()
def _speed(case: _Case) -> str:
    operands = _operands(case, "cuda")
    ours, stock = (
        1e6
        * Timer("call(*operands)", globals={"call": call, "operands": operands}).blocked_autorange().median
        for call in (case.ours, case.timed or case.stock)
    )
    return f"{'x'.join(map(str, case.shapes[0])):>12} {ours:9.0f} {stock:9.0f} {stock / ours:8.1f}x"


def _main() -> int:
    has_gpu = torch.cuda.is_available()
    device = "cuda" if has_gpu else "cpu"
    versions = f"torch {torch.__version__}, CUDA {torch.version.cuda}, Python {platform.python_version()}"
    print(f"paddle_ops {po.__version__}, {versions}")
    print("Built for:", ", ".join(build["architectures"]) or "the CPU only")
    if has_gpu:
        major, minor = torch.cuda.get_device_capability()
        print(f"Card: {torch.cuda.get_device_name()}, capability {major}.{minor}")
        print("Errors are of both passes in float16, and times of an eager forward pass.\n")
    else:
        print("No GPU: the ops run in torch, so no kernel is checked, and nothing is timed.\n")

    torch.manual_seed(0)
    print(
        f"{'op':11}{'check':7}{'error':>7}",
        f"{'input':>12} {'ours, us':>9} {'torch, us':>9} {'speed-up':>9}" * has_gpu,
    )
    passed = []
    for small, large in zip(_cases(2, device), _cases(128, device), strict=True):
        error = _error(small, device)
        passed.append(error < _LARGEST_ERROR)
        print(
            f"{small.name:11}{'ok' if passed[-1] else 'WRONG':7}{error:7.4f}",
            _speed(large) if has_gpu else "",
        )
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(_main())
