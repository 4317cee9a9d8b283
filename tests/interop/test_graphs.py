"""Models under torch.fx, torch.compile, AOTInductor and quantisation, against the stock model."""

import copy

import pytest
import torch
from torch import nn

import paddle_ops as po
from paddle_ops._ops.recurrence import Options

from support.accuracy import outputs_and_gradients
from support.deployed import (
    Functions,
    Others,
    Packer,
    Stepper,
    Tagger,
    assert_close,
    inputs,
    masked_inputs,
    twins,
)
from support.launches import kernels
from support.tensors import randn

pytestmark = pytest.mark.filterwarnings(
    "ignore::torch.jit.TracerWarning", "ignore:.*(deprecated|contiguous chunk)"
)


def test_fx_gives_the_stock_graph_and_keeps_the_kernels(device):
    (ours, stock), [x] = twins(Stepper, device), inputs(device)
    traced = torch.fx.symbolic_trace(ours)
    assert traced.code == torch.fx.symbolic_trace(stock).code
    assert_close(traced(x), stock(x))
    assert any(name.startswith("gru") for name in kernels(traced, x)) == (device == "cuda")
    subclassed = nn.Sequential(type("Named", (nn.GRU,), {})(6, 8))
    for model in (Functions().to(device), po.convert(subclassed).to(device), twins(Others, device)[0]):
        assert_close(torch.fx.symbolic_trace(model)(x), model(x))


class Decoder(nn.Module):
    """At these sizes torch.compile would keep each of our operators."""

    def __init__(self):
        super().__init__()
        self.tagger, self.cell = Tagger(), nn.GRUCell(256, 256)
        self.wide = nn.Sequential(nn.Linear(256, 32768), nn.GELU(), nn.LayerNorm(32768), nn.Softmax(-1))

    def forward(self, x, token):
        return self.tagger(x), self.wide(self.cell(token)) * 32768


@pytest.mark.gpu
def test_aotinductor(tmp_path):
    (ours, stock), token = twins(Decoder, "cuda"), randn(2, 256)
    shapes = {"x": {1: torch.export.Dim.DYNAMIC}, "token": None}
    program = torch.export.export(ours, (*inputs("cuda"), token), dynamic_shapes=shapes)
    path = torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "m.pt2"))
    compiled, others = torch._inductor.aoti_load_package(path), (*inputs("cuda", steps=9), token)
    assert_close(compiled(*others), stock(*others))
    assert {name.split("_")[0] for name in kernels(compiled, *others)} >= {"gru", "fc"}


def test_no_private_operator_returns_an_undefined_tensor(kernel_device):
    """AOTInductor refuses one that does."""
    ours, x, weight = (
        torch.ops.paddle_ops,
        randn(2, 3, 4, device=kernel_device),
        randn(12, 4, device=kernel_device),
    )
    statistic = x[..., 0].abs()
    results = [
        *ours._fc_forward(x, weight, None, 0, False),
        *ours._fc_backward(x, None, None, None, 0, False, True),
        *ours._layer_norm_forward(x, None, None, 1e-5, 2, x.dtype, False),
        *ours._layer_norm_backward(x, x, statistic, statistic, None, 1e-5, 2, x.dtype, [True, False, False]),
        *ours._recurrence_forward(
            x, None, None, [weight, weight], None, None, None, None, 3, *Options(), False
        ),
    ]
    assert all(result.device == x.device for result in results)


def test_compiled_autograd_after_an_eager_forward(kernel_device):
    torch.compiler.reset()
    ours, [x] = twins(Stepper, kernel_device)[0].train(), inputs(kernel_device)
    stock = po.revert(copy.deepcopy(ours)) if kernel_device == "cuda" else copy.deepcopy(ours)
    for _ in range(2):
        losses = [sum(result.sin().sum() for result in model(x)) for model in (ours, stock)]
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager"), dynamic=False):
            losses[0].backward()
        losses[1].backward()
    assert_close(*([each.grad for each in model.parameters()] for model in (ours, stock)))


def test_torch_compile_around_a_packed_sequence(device):
    torch.compiler.reset()
    stock = Packer(nn.GRU(6, 8, 2)).to(device)
    compiled = torch.compile(po.convert(copy.deepcopy(stock)), backend="aot_eager")
    for steps in (5, 9):
        *tensors, lengths = masked_inputs(device, steps)
        want, seeds = outputs_and_gradients(lambda *args, lengths=lengths: stock(*args, lengths), tensors)
        assert_close(
            outputs_and_gradients(lambda *args, lengths=lengths: compiled(*args, lengths), tensors, seeds)[0],
            want,
        )


def test_dynamic_quantisation_after_revert():
    (ours, stock), [x] = twins(Tagger, "cpu"), inputs("cpu")
    ours, stock = (
        torch.ao.quantization.quantize_dynamic(model, {nn.Linear, nn.GRU})
        for model in (po.revert(ours), stock)
    )
    assert type(ours.gru) is torch.ao.nn.quantized.dynamic.GRU
    assert list(map(type, ours.modules())) == list(map(type, stock.modules()))
    assert_close(ours(x), stock(x))
