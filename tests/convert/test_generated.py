"""Generated modules, converted beside stock: the same values, gradients, dtypes, strides and state.

Each seed writes a small class. Most are near a block or a norm that has a kernel, and many have a twist
that samples of their results would not show.
"""

import copy
import random
import runpy

import pytest
import torch

import paddle_ops as po
from paddle_ops._convert import blocks, norm_calls
from paddle_ops._convert.program import ancestors

from support.accuracy import relative_error
from support.launches import our_operators

WIDTH, SEEDS_PER_TEST = 8, 40
CLASS = """
import math
import torch
from torch import nn
from torch.nn import functional as F

class Generated(nn.Module):
    def __init__(self):
        super().__init__()
        {children}
        self.register_buffer("seen", torch.zeros(()))
        self.log, self.calls, self.flag, self.eps = [], 0, True, 0.1

    def forward(self, x):
        {body}
"""
BLOCK_CHILDREN = "self.a, self.b, self.c = (nn.Linear(8, 8) for _ in range(3)); self.act = {}"
NORM_CHILDREN = "self.weight, self.bias = (nn.Parameter(torch.randn(8)) for _ in range(2))"
ACTIVATION_MODULES = ["nn.ReLU()", "nn.ReLU(True)", "nn.GELU()", "nn.SiLU()", "nn.Tanh()", "nn.LeakyReLU()"]
ACTIVATIONS = ["self.act({0})"] * 6 + [
    "F.relu({0})",
    "torch.tanh({0})",
    "{0}.sigmoid()",
    "F.gelu({0}, approximate='tanh')",
    "{0} * torch.sigmoid({0})",
    "0.5 * {0} * (1 + torch.erf({0} / math.sqrt(2)))",
    "0.5 * {0} * (1 + torch.tanh(0.7978845608 * ({0} + 0.044715 * {0} ** 3)))",
    "{0} * torch.sigmoid(1.702 * {0})",
    "{0} * torch.sigmoid({0}).detach()",
    "F.relu({0}).detach() + F.silu({0}) - F.silu({0}).detach()",
]
CONDITIONS = ["self.flag", "self.training", "x.dim() == 2", "x.dtype == torch.bfloat16", "x.is_cuda"]
CONDITIONS += ["x.shape[0] > 2", "x.flatten()[0] > 0", "torch.rand(()) < 0.5", "torch.is_grad_enabled()"]
TWISTS = [
    "{0} = {0}.detach()",
    "{0} = {0}.clamp(max=0.3)",
    "{0} = {0} + 0.25",
    "{0} = F.dropout({0}, 0.5, self.training)",
    "{0} = {0}.double().to({0}.dtype)",
    "self.log.append({0}.detach().float().abs().sum())",
    "self.seen.copy_({0}.detach().abs().mean())",
    "self.calls += 1",
]


def with_twists(generator, lines):
    """Puts a twist, perhaps under a condition, after some of the assignments."""
    for line in lines:
        yield line
        if " = " in line and generator.random() < 0.7 / len(lines):
            twist = generator.choice(TWISTS).format(line.split()[0])
            yield generator.choice([twist, f"if {generator.choice(CONDITIONS)}: {twist}"])


def block_source(generator):
    choose, lines, names = generator.choice, [], ["x"]
    for n in range(generator.randint(1, 3)):
        source = choose([names[-1], names[-1], choose(names)])
        lines += [f"p{n} = self.{choose('abc')}({source})", f"h{n} = {choose(ACTIVATIONS).format(f'p{n}')}"]
        if generator.random() < 0.5:
            lines += [f"u{n} = self.{choose('abc')}({choose([source, source, source, choose(names)])})"]
            lines += [f"h{n} = " + choose(["h{0} * u{0}", "u{0} * h{0}", "h{0} + u{0}"]).format(n)]
        names += [f"p{n}", f"h{n}"]
    result = choose([names[-1], f"self.c({names[-1]})", f"{names[-1]} + {choose(names)}"])
    return BLOCK_CHILDREN.format(choose(ACTIVATION_MODULES)), [
        *with_twists(generator, lines),
        f"return {result}",
    ]


def norm_source(generator):
    choose = generator.choice
    dim, shaped = choose([(-1, "{}"), (-1, "{}"), (1, "{}[:, None]"), (1, "{}.view(1, -1, 1)")])
    mean = f"mean({dim}, keepdim=True)"
    lines = [choose(["h = x", "h = x.float()", "h = x.to(torch.float32)"])]
    lines += choose([[], [f"m = h.{mean}", "h = h - m"]])
    lines += [
        "v = " + choose([f"h.pow(2).{mean}", f"(h * h).{mean}", f"h.square().{mean}", f"h.abs().{mean}"])
    ]
    scalings = ["h * torch.rsqrt(v + self.eps)", "h / (v + self.eps).sqrt()", "h * (0.2 + v) ** -0.5"]
    lines += ["h = " + choose([*scalings, *scalings, "h / (v.sqrt() + self.eps)"])]
    lines += choose([[], ["h = h.to(x.dtype)"]])
    weight = choose(
        ["self.weight", "(1 + self.weight)", "(1.0 + self.weight.float())", "self.weight.detach()"]
    )
    lines += choose([[], *[[f"h = h * {shaped.format(weight)}"]] * 3])
    lines += choose([[], [f"h = h + {shaped.format('self.bias')}"]])
    return NORM_CHILDREN, [*with_twists(generator, lines), choose(["return h", "return h.type_as(x)"])]


def observe(module, x, autocast):
    """All that a caller could see of a call and of its backward pass."""
    torch.manual_seed(1)
    x = x.detach().requires_grad_()
    with torch.autocast(x.device.type, torch.bfloat16, enabled=autocast):
        output = module(x)
    seed = torch.randn(output.shape, device=x.device).to(output.dtype)
    leaves = [x, *module.parameters()]
    grads = torch.autograd.grad(output, leaves, seed, allow_unused=True) if output.requires_grad else []
    facts = output.stride(), module.calls, torch.rand(()).item()
    return facts, [output.detach(), *grads, module.seen.clone(), *module.log]


def assert_same_call(ours, stock, x, autocast):
    try:
        want_facts, want = observe(stock, x, autocast)
    except RuntimeError:  # as when a ReLU in place has overwritten what autograd saved
        return ours.__dict__.update(copy.deepcopy({"log": stock.log, "calls": stock.calls}))
    got_facts, got = observe(ours, x, autocast)
    assert got_facts == want_facts
    assert [each is not None and each.dtype for each in got] == [
        each is not None and each.dtype for each in want
    ]
    if not autocast and x.dtype == torch.float32:
        torch.testing.assert_close(got, want, rtol=1e-3, atol=1e-4, equal_nan=True)
    else:  # here gradients may differ by a ReLU's step, where rounding changes a sign
        assert relative_error(got[0], want[0].double()) < 0.05


def check_seed(write, seed, device, folder):
    """Returns whether the module ran a kernel that only reading can give it."""
    children, lines = write(random.Random(seed))
    path = folder / f"{write.__name__}_{seed}.py"
    path.write_text(CLASS.format(children=children, body="\n        ".join(lines)))
    torch.manual_seed(seed)
    stock = runpy.run_path(path)["Generated"]().to(device)
    ours = po.convert(copy.deepcopy(stock))
    assert (ours.log, ours.calls, ours.seen.item()) == ([], 0, 0)

    cube = torch.randn(3, WIDTH, WIDTH, device=device)
    changes = [
        lambda m: m,
        lambda m: m.eval(),
        lambda m: vars(m).update(flag=False, eps=0.5),
        lambda m: m.bfloat16(),
    ]
    for change in changes:
        change(ours), change(stock)
        dtype = next(stock.parameters()).dtype
        inputs = [cube, -cube[:2], cube.transpose(1, 2)] + [cube[0]] * (write is block_source)
        for x, autocast in [*((x.to(dtype), False) for x in inputs), (cube, True)][
            : 5 - (dtype != cube.dtype)
        ]:
            try:
                assert_same_call(ours, stock, x, autocast)
            except AssertionError as error:
                raise AssertionError(
                    "\n".join([children, *lines, f"{x.dtype} {x.stride()} {error}"])
                ) from None
    return type(ours) is not type(stock) and bool(our_operators(ours, cube.bfloat16()))


@pytest.mark.parametrize("write", [block_source, norm_source])
@pytest.mark.parametrize("first", range(0, 3 * SEEDS_PER_TEST, SEEDS_PER_TEST))
def test_a_converted_module_is_the_stock_one(write, first, computing_device, tmp_path):
    taken = [
        check_seed(write, seed, computing_device, tmp_path) for seed in range(first, first + SEEDS_PER_TEST)
    ]
    assert 0.2 < sum(taken) / len(taken) < 0.9


def swap_gate_and_up(monkeypatch):
    run = blocks._run_gate
    monkeypatch.setattr(blocks, "_run_gate", lambda gate, up, *others: run(up, gate, *others))


def drop_what_is_added_to_a_weight(monkeypatch):
    def parameter(norm, operand, steps):
        return next(each for each in ancestors([operand]) if each.is_tensor and not each.is_step)

    monkeypatch.setattr(norm_calls.Norm, "_as_vector", parameter)


@pytest.mark.parametrize(
    ("write", "plant"), [(block_source, swap_gate_and_up), (norm_source, drop_what_is_added_to_a_weight)]
)
def test_a_planted_fault_fails(write, plant, computing_device, tmp_path, monkeypatch):
    plant(monkeypatch)
    with pytest.raises(AssertionError, match=r"not close|diff"):
        for seed in range(SEEDS_PER_TEST):
            check_seed(write, seed, computing_device, tmp_path)
