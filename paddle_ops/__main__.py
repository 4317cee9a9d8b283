"""`python -m paddle_ops`: says what is installed, checks each op against torch in float64, and times it."""

import platform
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.benchmark import Timer

import paddle_ops as po
from paddle_ops._loading import build
from paddle_ops._scan import loop

# Relative to the whole result. Rounding to float16 alone gives up to 0.001.
_LARGEST_ERROR = 0.005


class _Case(NamedTuple):
    shapes: list[tuple[int, ...]]
    ours: Callable[..., Any]
    stock: Callable[..., Tensor]  # takes the same operands, in any type and on any device
    is_torchs: bool = True  # and so worth timing


def _recurrent(kind: type[torch.nn.GRU | torch.nn.LSTM], name: str, steps: int, device: str) -> _Case:
    module = kind(256, 256, device=device, dtype=torch.float16)
    names, shapes = zip(*((name, tuple(each.shape)) for name, each in module.named_parameters()), strict=True)

    def stock(x: Tensor, *parameters: Tensor) -> Tensor:
        if x.is_cuda:  # only timed, and cuDNN is fastest on its module's own weights
            return module(x)[0]
        return torch.func.functional_call(module, dict(zip(names, parameters, strict=True)), x)[0]

    return _Case([(steps, 8, 256), *shapes], lambda x, *own: getattr(po, name)(x, None, *own)[0], stock)


def _elman_step(weight: Tensor) -> Callable[[Tensor, Tensor], Any]:
    return lambda h, x: ((x + h @ weight).tanh(),) * 2


def _cases(scale: int, device: str) -> dict[str, _Case]:
    width, lengths = [4096], [4 * scale] * 8
    rows, vector, logits = (64 * scale, 4096), (4096,), (scale, 32000)
    tokens, weight = (64 * scale, 768), (3072, 768)

    def labels(x: Tensor) -> Tensor:
        return torch.arange(len(x), device=x.device)

    def norm_grad(x: Tensor, grad: Tensor) -> Tensor:
        statistics = torch.native_layer_norm(x, width, None, None, 1e-5)[1:]
        return torch.ops.aten.native_layer_norm_backward(grad, x, width, *statistics, None, None, [1, 0, 0])[
            0
        ]

    return {
        "gru": _recurrent(torch.nn.GRU, "gru", 4 * scale, device),
        "lstm": _recurrent(torch.nn.LSTM, "lstm", 4 * scale, device),
        "dynamic_gru": _Case(
            [(sum(lengths), 768), (256, 768)],
            lambda x, w: po.dynamic_gru(x, lengths, w),
            lambda x, w: torch.ops.paddle_ops.dynamic_gru(x, torch.tensor(lengths), w),
            is_torchs=False,
        ),
        "scan": _Case(
            [(4 * scale, 8, 256), (256, 256)],
            lambda x, w: po.scan(_elman_step(w), torch.zeros_like(x[0]), x)[1],
            lambda x, w: loop.run(_elman_step(w), torch.zeros_like(x[0]), x, False, None)[1],
        ),
        "softmax": _Case([logits], po.softmax, lambda x: x.softmax(-1)),
        "log_softmax": _Case([logits], po.log_softmax, lambda x: x.log_softmax(-1)),
        "cross_entropy": _Case(
            [logits], lambda x: po.cross_entropy(x, labels(x)), lambda x: F.cross_entropy(x, labels(x))
        ),
        "linear_cross_entropy": _Case(
            [tokens, (8000, 768)],
            lambda x, w: po.linear_cross_entropy(x, w, labels(x) % 8000),
            lambda x, w: F.cross_entropy(F.linear(x, w), labels(x) % 8000),
        ),
        "group_norm": _Case(
            [(scale, 64, 32, 32), (64,)],
            lambda x, w: po.group_norm(x, 8, w, activation="silu"),
            lambda x, w: F.silu(F.group_norm(x, 8, w)),
        ),
        "layer_norm": _Case(
            [rows, vector], lambda x, w: po.layer_norm(x, width, w), lambda x, w: F.layer_norm(x, width, w)
        ),
        "rms_norm": _Case(
            [rows, vector], lambda x, w: po.rms_norm(x, width, w), lambda x, w: F.rms_norm(x, width, w)
        ),
        "add_layer_norm": _Case(
            [rows, rows],
            lambda x, y: po.add_layer_norm(x, y, width)[0],
            lambda x, y: F.layer_norm(x + y, width),
        ),
        "add_rms_norm": _Case(
            [rows, rows], lambda x, y: po.add_rms_norm(x, y, width)[0], lambda x, y: F.rms_norm(x + y, width)
        ),
        "layer_norm_forward": _Case(
            [rows], lambda x: po.layer_norm_forward(x)[0], lambda x: F.layer_norm(x, width)
        ),
        "layer_norm_grad": _Case(
            [rows, rows],
            lambda x, grad: po.layer_norm_grad(grad, x, *po.layer_norm_forward(x)[1:])[0],
            norm_grad,
        ),
        "linear": _Case(
            [tokens, weight], lambda x, w: po.linear(x, w, None, "gelu"), lambda x, w: F.gelu(F.linear(x, w))
        ),
        "gated_linear": _Case(
            [tokens, weight, weight],
            po.gated_linear,
            lambda x, gate, up: F.silu(F.linear(x, gate)) * F.linear(x, up),
        ),
        "fc": _Case(
            [tokens, weight[::-1]], lambda x, w: po.fc(x, w, None, "tanh"), lambda x, w: (x @ w).tanh()
        ),
        "cast": _Case([rows], lambda x: po.cast(x, torch.float32), Tensor.float),
    }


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

    def microseconds(call: Callable[..., Tensor]) -> float:
        timer = Timer("call(*operands)", globals={"call": call, "operands": operands})
        return 1e6 * timer.blocked_autorange().median

    ours, stock = microseconds(case.ours), case.is_torchs and microseconds(case.stock)
    own = f"{'x'.join(map(str, case.shapes[0])):>12} {ours:9.0f}"
    return f"{own} {stock:9.0f} {stock / ours:8.1f}x" if stock else own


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
        f"{'op':22}{'check':7}{'error':>7}",
        f"{'input':>12} {'ours, us':>9} {'torch, us':>9} {'speed-up':>9}" * has_gpu,
    )
    passed = []
    for (name, small), large in zip(_cases(2, device).items(), _cases(128, device).values(), strict=True):
        error = _error(small, device)
        passed.append(error < _LARGEST_ERROR)
        print(
            f"{name:22}{'ok' if passed[-1] else 'WRONG':7}{error:7.4f}",
            _speed(large) if has_gpu else "",
        )
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(_main())
