"""What a step closes over takes effect, and a step that the kernels cannot run is the loop."""

import random

import pytest
import torch
from torch import nn

import paddle_ops as po

from support.steps import fused, loop


class Layer(nn.Module):
    scale = 0.5

    def __init__(self):
        super().__init__()
        self.u, self.activation, self.dropout = nn.Linear(8, 8), nn.Tanh(), nn.Dropout(0)
        self.register_buffer("mask", torch.ones(8))

    def step(self, h, x):
        h = self.dropout(self.activation(self.u(h) * self.scale + x)) * self.mask
        return h, (h if self.training else -h)


@pytest.fixture
def operands(computing_device):
    torch.compiler.reset()
    options = {"dtype": torch.float64, "device": computing_device}
    return Layer().to(**options), torch.randn(3, 8, **options), torch.randn(5, 3, 8, **options)


def hook(layer):
    layer.u.register_forward_hook(lambda _, __, output: 2 * output)


CHANGES = {
    "float": lambda layer: setattr(layer, "scale", 0.25),
    "values": lambda layer: layer.u.weight.data.mul_(2),
    "parameter": lambda layer: setattr(layer.u, "bias", nn.Parameter(layer.u.bias + 1)),
    "no_bias": lambda layer: setattr(layer.u, "bias", None),
    "buffer": lambda layer: setattr(layer, "mask", layer.mask * 0.5),
    "module": lambda layer: setattr(layer, "activation", nn.Sigmoid()),
    "mode": lambda layer: layer.eval(),
    "hook": hook,
    "weight_norm": lambda layer: nn.utils.parametrizations.weight_norm(
        layer.u
    ).parametrizations.weight.original0.data.mul_(2),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_takes_effect(operands, change):
    layer, *others = operands
    before = fused(layer.step, *others)
    change(layer)
    after = fused(layer.step, *others)
    assert not torch.allclose(before[1], after[1])
    torch.testing.assert_close(after, loop(layer.step, *others))


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, grad):
        return -grad


def without_gradient(h, log):
    with torch.no_grad():
        half = h / 2
    return h + half


OBSTACLES = {
    "random numbers": lambda h, log: nn.functional.dropout(h, 0.5),
    "random": lambda h, log: h * random.random(),
    "traced": lambda h, log: (log.append(1), h)[1],
    "changes a tensor": lambda h, log: h + log[0].add_(1),
    "cumsum": lambda h, log: h.cumsum(1),
    "batch": lambda h, log: h - h.mean(0),
    "transposes": lambda h, log: h.view(-1, 2, 4).transpose(1, 2).reshape(-1, 8),
    "custom autograd": lambda h, log: Reversed.apply(h),
    "autograd records": without_gradient,
    "cannot be traced": lambda h, log: h if h.sum() > 0 else -h,
}


@pytest.mark.parametrize("reason", OBSTACLES)
def test_any_other_step_is_the_loop_and_says_why_once(operands, reason, recwarn):
    layer, init, xs = operands
    obstacle = OBSTACLES[reason]

    def results(run):
        torch.manual_seed(1), random.seed(1)
        log = [torch.zeros_like(init)]

        def step(h, x):
            return layer.step(obstacle(h, log), x)

        step.__code__ = code.setdefault("step", step.__code__.replace(co_name=name))
        outputs = run(step, init, xs)
        return outputs, log, torch.autograd.grad(outputs[1].sum(), layer.u.weight)

    # A step warns once in a process, under its name.
    code, name = {}, f"step_{list(OBSTACLES).index(reason)}_on_{init.device.type}"
    for _ in range(2):
        torch.testing.assert_close(results(po.scan), results(loop))
    [warning] = [str(each.message) for each in recwarn if "scan runs" in str(each.message)]
    assert reason in warning


def test_a_cpu_runs_the_loop_in_silence(recwarn):
    layer, init, xs = Layer(), torch.randn(3, 8), torch.randn(5, 3, 8)
    torch.testing.assert_close(po.scan(layer.step, init, xs), loop(layer.step, init, xs), rtol=0, atol=0)
    assert not recwarn


def test_no_name_of_the_users_enters_the_source(operands):
    _, init, xs = operands

    def secret_step(secret_state, secret_input):
        return {"secret": (secret_state["secret"] + secret_input).tanh()}, None

    [source] = po.debug.scan_sources(po.scan, secret_step, {"secret": init}, xs)
    assert "tanh" in source
    assert "secret" not in source


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"step": lambda h, x: h}, TypeError, "must return a pair"),
        ({"step": lambda h, x: ((h,), h)}, ValueError, "structure of init"),
        ({"step": lambda h, x: (h @ x, h)}, RuntimeError, "shapes cannot be multiplied"),
        ({"init": 0}, TypeError, "init must hold"),
        ({"xs": torch.empty(0, 3, 8)}, ValueError, "at least one"),
        ({"dim": 3}, IndexError, "dim is 3"),
        ({"lengths": [1, 2]}, ValueError, "2 lengths"),
    ],
)
def test_bad_input_gets_a_clear_error(operands, change, error, message):
    layer, init, xs = operands
    with pytest.raises(error, match=message):
        po.scan(**{"step": layer.step, "init": init, "xs": xs} | change)


@pytest.mark.parametrize("converts", [False, True])
def test_torchs_cell_module_is_fused_converted_or_not(operands, converts):
    _, init, xs = operands
    cell = nn.LSTMCell(8, 8).to(xs)
    cell = po.convert(cell) if converts else cell

    def step(state, x):
        return (cell(x, state),) * 2

    torch.testing.assert_close(fused(step, (init, init), xs), loop(step, (init, init), xs))


def test_under_distributed_data_parallel(operands, process_group):
    layer, init, xs = operands
    layer.forward = lambda xs: fused(layer.step, init, xs)[1]
    want = torch.autograd.grad(loop(layer.step, init, xs)[1].sum(), list(layer.parameters()))
    parallel = nn.parallel.DistributedDataParallel(layer)
    for _ in range(3):
        parallel.zero_grad()
        parallel(xs).sum().backward()
    torch.testing.assert_close([each.grad for each in layer.parameters()], want)
