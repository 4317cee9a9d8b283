"""`convert` reads a module, and never runs or guesses it. These are modules as users write them."""

import copy
import functools
import pickle
import random
import runpy
import weakref
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional

import paddle_ops as po

from support.accuracy import outputs_and_gradients
from support.launches import called_operators, our_operators
from support.tensors import randn


def report_of(model, **options):
    changes = []
    po.convert(model, report=changes.append, **options)
    return {change.name: (change.action, change.detail) for change in changes}


def twins(stock, device):
    return po.convert(copy.deepcopy(stock).to(device)), stock.to(device)


def assert_same(ours, stock, x):
    want, seeds = outputs_and_gradients(stock, [x])
    torch.testing.assert_close(outputs_and_gradients(ours, [x], seeds)[0], want, rtol=1e-4, atol=1e-5)


class Classifier(nn.Module):
    def __init__(self, sizes, activation):
        super().__init__()
        self.fc1, self.fc2, self.fc3 = (nn.Linear(*sizes[i : i + 2]) for i in range(3))
        self.relu, self.sigmoid = activation, nn.Sigmoid()

    def forward(self, x):
        x = self.relu(self.fc1(x))
        x = self.relu(self.fc2(x))
        return self.sigmoid(self.fc3(x))


@pytest.mark.parametrize(("sizes", "activation"), [((20, 64, 32, 1), nn.ReLU()), ((8, 64, 64, 1), nn.Tanh())])
def test_a_textbook_classifier_keeps_each_activation(sizes, activation, computing_device):
    ours, stock = twins(Classifier(sizes, activation), computing_device)
    x = randn(50, sizes[0], device=computing_device)
    assert_same(ours, stock, x)
    assert our_operators(ours, x) == ["fc_forward"] * 3
    assert not {"aten::relu", "aten::tanh", "aten::sigmoid"} & set(called_operators(ours, x))


class Block(nn.Module):
    """`fc` is the identity of one feature."""

    def __init__(self, formula, **attributes):
        super().__init__()
        self.fc, self.up, self.act = nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False), nn.ReLU()
        nn.init.ones_(self.fc.weight), nn.init.ones_(self.up.weight)
        self.formula = formula
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, x):
        return self.formula(self, x)


def plain(block, x):
    return block.act(block.fc(x))


def is_fused(block, x):
    return "aten::relu" not in called_operators(block, x)


def one(value, device, dtype=torch.float32):
    return torch.full((1, 1), value, device=device, dtype=dtype)


# ---- None of the user's code runs.

CALLS = []


class Spy(nn.Module):
    """Notes each time that any of its code runs."""

    def __init__(self):
        super().__init__()
        self.fc, self.act, self.observer = nn.Linear(4, 4), nn.ReLU(), torch.ao.quantization.MinMaxObserver()
        self.send_action, self.steps = functools.partial(note, "callback"), 0
        self.register_forward_pre_hook(functools.partial(note, "hook"))

    @property
    def scale(self):
        return note("property") or 1

    def forward(self, x):
        self.steps += 1
        return self.observer(self.act(self.fc(x * self.scale))), self.send_action(x)

    def named_modules(self, *args, **kwargs):
        return note("named_modules") or super().named_modules(*args, **kwargs)


class Registered(nn.Linear):
    def __init_subclass__(cls):
        note("class hook")


class RegisteredBlock(Block):
    def __init_subclass__(cls):
        note("class hook")


def note(what, *_):
    CALLS.append(what)


def noting_relu(x):
    return note("activation") or x.relu()


def through_function(block, x):
    return block.function(block.fc(x))


def test_converting_copying_and_unpickling_run_none_of_the_users_code():
    CALLS.clear()
    blocks = [Block(plain), Block(through_function, function=noting_relu), RegisteredBlock(plain)]
    model, state = nn.ModuleList([Spy(), Registered(2, 2), *blocks]), torch.get_rng_state()
    report = report_of(model)
    copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    assert CALLS == [] and torch.equal(torch.get_rng_state(), state)
    assert model[0].steps == 0 and model[0].observer.max_val == -torch.inf
    assert [report[name][0] for name in "01234"] == ["skipped", "skipped", "fused", "skipped", "skipped"]
    assert report["0"][1] == "Spy is not fused, because it has `self.steps += 1`"


# ---- A module is taken only if all of it is understood.


def relu_with_silus_slope(x):
    return x.relu().detach() + (functional.silu(x) - functional.silu(x).detach())


class Surrogate(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.relu()

    @staticmethod
    def backward(context, grad):
        return grad * 0.0723


@pytest.mark.parametrize("function", [relu_with_silus_slope, Surrogate.apply], ids=["detach", "function"])
def test_an_activation_keeps_its_own_slope(function, computing_device):
    block = po.convert(Block(through_function, function=function).to(computing_device))
    x = one(-1, computing_device).requires_grad_()
    assert torch.autograd.grad(block(x), x)[0].item() == pytest.approx(0.0723, abs=1e-4)


def appends(block, x):
    block.seen.append(y := block.fc(x))
    return block.act(y)


def copies(block, x):
    y = block.fc(x)
    block.seen[0].copy_(y.detach())
    return block.act(y)


def stores(block, x):
    y = block.fc(x)
    block.seen = [y]
    return block.act(y)


def hooks(block, x):
    y = block.fc(x)
    y.register_hook(print)
    block.seen[0] = y
    return block.act(y)


@pytest.mark.parametrize("formula", [appends, copies, stores, hooks])
def test_a_block_that_keeps_its_preactivation_sees_it(formula, computing_device):
    block = po.convert(Block(formula, seen=[one(0, computing_device)]).to(computing_device))
    assert (block(one(-2, computing_device)).item(), block.seen[-1].item()) == (0, -2)


def clamps_in_float16(block, x):
    gate = block.act(block.fc(x))
    if gate.dtype == torch.float16:
        gate = gate.clamp(max=100)
    return gate * block.up(x)


def test_a_branch_on_the_dtype_is_taken_at_each_call(computing_device):
    block = po.convert(Block(clamps_in_float16).to(computing_device))
    for dtype, want in [(torch.float32, 40000), (torch.float16, 20000), (torch.float32, 40000)]:
        assert block.to(dtype)(one(200, computing_device, dtype)).item() == want
    with torch.autocast(computing_device, torch.float16):
        assert block(one(200, computing_device)).item() == 20000


def branching(block, x):
    return block.act(block.fc(x)) if block.condition(x) else block.fc(x) * 2


CONDITIONS = {
    "rank": lambda x: x.dim() == 2,
    "device": lambda x: not x.is_cuda,
    "size": lambda x: len(x) < 2,
    "value": lambda x: x.sum() > -2,
    "random": lambda x: random.random() < 0.5,
    "torch_random": lambda x: torch.rand(1).item() < 0.5,
    "grad_mode": lambda x: torch.is_grad_enabled(),
}


@pytest.mark.parametrize("name", CONDITIONS)
def test_any_other_branch_is_taken_at_each_call(name, computing_device):
    def results(block):
        random.seed(0), torch.manual_seed(0)
        for shape in [(1, 1), (1, 1, 1), (3, 1)] * 3:
            with torch.set_grad_enabled(len(shape) == 2):
                yield block(-torch.ones(shape, device=computing_device)).tolist()

    ours, stock = twins(Block(branching, condition=CONDITIONS[name]), computing_device)
    assert list(results(ours)) == list(results(stock))


def test_code_without_its_source_is_left_alone(tmp_path):
    source = "def formula(block, x):\n    return block.act(block.fc(x))\n"
    exec(source, typed := {})
    (path := tmp_path / "edited.py").write_text(source.replace("fc(x)", "fc(x) + 1"))
    edited = runpy.run_path(path)
    path.write_text(source)
    for namespace in (typed, edited):
        action, detail = report_of(Block(namespace["formula"]))[""]
        assert action == "skipped" and "source of formula is missing, or has changed" in detail


# ---- What the result depends on is checked at each call.

GAIN = 1


def with_options(block, x):
    y = block.act(block.fc(x))
    if block.shift is not None:
        y = y + block.shift
    if block._on or block.config.negates or getattr(block, "negates", False):
        y = -y
    return y * GAIN


CHANGES = {
    "bias": lambda block, x, _: setattr(block.fc, "bias", nn.Parameter(x[0] * 0 + 7)),
    "buffer": lambda block, x, _: setattr(block, "shift", x * 0 + 7),
    "private": lambda block, *_: setattr(block, "_on", True),
    "config": lambda block, *_: setattr(block.config, "negates", True),
    "new_attribute": lambda block, *_: setattr(block, "negates", True),
    "class_attribute": lambda block, _, patch: patch.setattr(Block, "negates", True, raising=False),
    "global": lambda block, _, patch: patch.setitem(globals(), "GAIN", 3),
    "activation": lambda block, *_: setattr(block, "act", nn.Tanh()),
    "hook": lambda block, *_: block.fc.register_forward_hook(lambda module, inputs, output: output + 1),
    "class_forward": lambda block, _, patch: patch.setattr(Block, "forward", lambda self, x: x * 9),
    "code": lambda block, _, patch: patch.setattr(with_options, "__code__", plain_and_negated.__code__),
    "functional_relu": lambda block, _, patch: patch.setattr(functional, "relu", lambda x, inplace: x * 5),
    "torch_relu": lambda block, _, patch: patch.setattr(torch, "relu", torch.tanh),
    "relu_forward": lambda block, _, patch: patch.setattr(nn.ReLU, "forward", lambda self, x: x * 5),
}


def plain_and_negated(block, x):
    return -block.act(block.fc(x))


@pytest.mark.parametrize("change", CHANGES)
def test_what_is_set_afterwards_takes_effect(change, computing_device, monkeypatch):
    stock = Block(with_options, _on=False, config=SimpleNamespace(negates=False))
    stock.register_buffer("shift", None)
    (ours, stock), x = twins(stock, computing_device), one(2, computing_device)
    assert ours(x).item() == 2 and is_fused(ours, x)
    for block in (ours, stock):
        CHANGES[change](block, x, monkeypatch)
    assert ours(x).item() == pytest.approx(stock(x).item()) and stock(x).item() != 2
    assert change != "torch_relu" or "aten::tanh" in called_operators(ours, x)


PATCHES = [
    (nn.Linear, "forward", lambda: nn.Linear(4, 4)),
    (functional, "linear", lambda: nn.Linear(4, 4)),
    (functional, "linear", lambda: nn.Sequential(nn.Linear(4, 4), nn.Tanh())),
    (nn.Linear, "forward", lambda: Classifier((4, 4, 4, 4), nn.Tanh())),
    (nn.Tanh, "forward", lambda: nn.Sequential(nn.Linear(4, 4), nn.Tanh())),
    (functional, "layer_norm", lambda: nn.LayerNorm(4)),
    (torch, "layer_norm", lambda: nn.LayerNorm(4)),
    (nn.RMSNorm, "forward", lambda: nn.RMSNorm(4)),
    (functional, "softmax", lambda: nn.Softmax(-1)),
    (nn.GRUCell, "forward", lambda: nn.GRUCell(4, 4)),
    (torch._VF, "rnn_tanh_cell", lambda: nn.RNNCell(4, 4)),
]


@pytest.mark.parametrize(("owner", "name", "make"), PATCHES, ids=[name for _, name, _ in PATCHES])
@pytest.mark.parametrize("when", ["before", "after"])
def test_a_patch_of_torch_takes_effect(owner, name, make, when, computing_device):
    stock, x = make().to(computing_device), randn(3, 4, device=computing_device)
    ours, unpatched, original = copy.deepcopy(stock), stock(x), getattr(owner, name)
    if when == "after":
        po.convert(ours)(x)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(vars(owner), name, None) if owner is torch._VF else None
        patch.setattr(owner, name, functools.wraps(original)(lambda *a, **k: original(*a, **k) + 1))
        torch.testing.assert_close(po.convert(ours)(x), stock(x))
        assert not torch.allclose(stock(x), unpatched)
    assert our_operators(ours, x)


def test_a_patch_takes_effect_under_torch_compile(device, monkeypatch):
    torch.compiler.reset()
    linear, x, original = (
        po.convert(nn.Linear(4, 4, device=device)),
        randn(3, 4, device=device),
        functional.linear,
    )
    compiled = torch.compile(linear, backend="eager", fullgraph=True)
    want = compiled(x) + 1
    monkeypatch.setattr(functional, "linear", lambda *arguments: original(*arguments) + 1)
    torch.testing.assert_close(compiled(x), want)


def test_a_program_keeps_no_module_alive(computing_device):
    block = po.convert(Block(plain).to(computing_device))
    block(one(1, computing_device))
    references = [weakref.ref(each) for each in (block, block.fc, block.fc.weight)]
    del block
    assert [each() for each in references] == [None] * 3


# ---- Code that looks at a module's class, or sets its attributes.

KINDS_WITH_A_CELL = (nn.LSTM,)


def class_of(module):
    return type(module)


def is_exactly(module, kind):
    return module.__class__ is kind


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.head, self.kind = nn.LSTM(4, 4), nn.Linear(4, 4), nn.LSTM

    def forward(self, x):
        _, h = self.rnn(x)
        if self.has_cell():
            h = h[0]
        return self.head(h[-1])


TYPE_TESTS = [
    lambda self: type(self.rnn) == nn.LSTM,  # noqa: E721
    lambda self: self.rnn.__class__ is torch.nn.LSTM,
    lambda self: type(self.rnn) in KINDS_WITH_A_CELL,
    lambda self: {nn.LSTM: True}.get(type(self.rnn), False),
    lambda self: "torch.nn" in str(type(self.rnn)),
    lambda self: type(self.rnn).__module__.startswith("torch"),
    lambda self: any(type(child) is nn.LSTM for child in self.children()),
    lambda self: nn.LSTM in map(type, self.children()),
    lambda self: type(self._modules["rnn"]) is self.kind,
    lambda self: getattr(self.rnn, "__class__") is nn.LSTM,  # noqa: B009
    lambda self: class_of(self.rnn) is nn.LSTM,
    lambda self: is_exactly(self.rnn, nn.LSTM),
]


@pytest.mark.parametrize("has_cell", TYPE_TESTS, ids=map(str, range(len(TYPE_TESTS))))
def test_a_child_whose_exact_class_is_tested_keeps_it(has_cell):
    model, x = type("Encoder", (Encoder,), {"has_cell": has_cell})(), randn(5, 3, 4, device="cpu")
    want, report = model(x), report_of(model)
    assert torch.equal(model(x), want) and model.has_cell()
    assert report == {
        "rnn": ("skipped", "LSTM has its exact class tested by Encoder"),
        "head": ("converted", "Linear"),
    }


@pytest.mark.parametrize(
    "has_cell", [lambda self: isinstance(self.rnn, nn.LSTM), lambda self: type(self.rnn).__name__ == "LSTM"]
)
def test_a_test_that_holds_for_ours_too_is_no_obstacle(has_cell):
    model = po.convert(type("Encoder", (Encoder,), {"has_cell": has_cell})())
    assert type(model.rnn) is po.nn.LSTM and model.has_cell()


def test_an_initialiser_sees_the_original_classes():
    def initialise(module):
        if type(module) is nn.Linear:
            nn.init.constant_(module.weight, 3)
        seen.append(type(module))

    model, seen = nn.Sequential(nn.Linear(2, 2), nn.ReLU(), Block(plain)), []
    classes = list(map(type, model.modules()))
    converted = list(map(type, po.convert(model).modules()))
    assert model.apply(initialise) is model and set(seen) == set(classes)
    assert model[0].weight.min() == model[2].fc.weight.min() == 3
    assert list(map(type, model.modules())) == converted


@pytest.mark.parametrize("make", [lambda: nn.Linear(4, 4), lambda: nn.GRU(4, 4)], ids=["Linear", "GRU"])
def test_a_hook_may_store_an_attribute_of_any_name(make, computing_device):
    (ours, stock), x = twins(make(), computing_device), randn(3, 4, device=computing_device)
    ours.register_forward_hook(lambda module, inputs, output: setattr(module, "activation", output))
    for _ in range(2):
        assert_same(ours, stock, x)
    assert repr(ours) == repr(stock)


class Cell(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.candidate = nn.Linear(8, 4), nn.Linear(8, 4)

    def forward(self, xs):
        h = torch.zeros_like(xs[0])
        for x in xs:
            both = torch.cat([x, h], 1)
            h = torch.lerp(h, torch.tanh(self.candidate(both)), torch.sigmoid(self.gate(both)))
        return h


class PeakNorm(nn.Module):
    def forward(self, x):
        self.peak = x.abs().max()
        return x * x.square().mean(-1, keepdim=True).add(1e-6).rsqrt()


def test_the_report_names_the_blocks_norms_and_cells_that_it_leaves():
    model = nn.ModuleDict({"cell": Cell(), "norm": PeakNorm(), "block": Block(stores), "other": nn.Dropout()})
    assert {name: detail for name, (action, detail) in report_of(model).items() if action == "skipped"} == {
        "cell": "Cell looks like a hand-written recurrent cell, for which there is no kernel",
        "norm": "PeakNorm is left alone, because it writes to `self.peak`",
        "block": "Block is not fused, because it writes to `block.seen`",
    }
    model["norm"](torch.tensor([1.0, -3.0]))
    assert model["norm"].peak == 3
