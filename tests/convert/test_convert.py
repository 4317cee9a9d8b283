import copy
import io

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize

import paddle_ops as po

from support.accuracy import outputs_and_gradients
from support.launches import kernels, our_operators
from support.modules import Model, NamedGRU
from support.tensors import randn


class Bypassing(nn.Linear):
    def forward(self, x):
        return x @ self.weight.T


def changes_of(model, **options):
    changes = []
    assert po.convert(model, report=changes.append, **options) is model
    return {change.name: change for change in changes}


def test_converted_model_trains_as_the_stock_one(device):
    stock, x = Model().to(device), randn(5, 3, 6, device=device)
    models = [stock, copy.deepcopy(stock)]
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.5) for model in models]
    untrained = copy.deepcopy(stock.state_dict())
    po.convert(models[1])
    for model, optimizer in zip(models, optimizers, strict=True):
        for _ in range(3):
            optimizer.zero_grad()
            model(x)[0].sum().backward()
            optimizer.step()
    torch.testing.assert_close(models[1].state_dict(), stock.state_dict(), rtol=1e-4, atol=1e-5)
    assert not torch.equal(stock.mlp[0].weight, untrained["mlp.0.weight"])
    assert models[1].second.weight is models[1].first.weight
    if device == "cuda":
        assert {name.split("_")[0] for name in kernels(models[1], x)} >= {"fc", "gru", "layer", "softmax"}


def test_report_and_a_second_call():
    model = Model()
    model.bypassing = Bypassing(2, 2)
    changes = changes_of(model)
    assert [name for name, change in changes.items() if change.action == "fused"] == ["mlp.1", "mlp.3"]
    assert str(changes["bypassing"]) == "skipped bypassing: Bypassing has its own forward"
    assert sum(change.action == "converted" for change in changes.values()) == 11
    assert type(model.norm) is po.nn.LayerNorm
    assert isinstance(model.gru, NamedGRU) and isinstance(model.gru, po.nn.GRU)
    assert list(changes_of(model)) == ["bypassing"]


def test_pickle_and_deep_copy():
    model, x = po.convert(Model()), randn(5, 3, 6, device="cpu")
    file = io.BytesIO()
    torch.save(model, file)
    for other in (copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert list(map(type, other.modules())) == list(map(type, model.modules()))
        assert torch.equal(other(x), model(x))


def test_the_model_itself_is_converted_and_keeps_its_hooks():
    linear, seen = nn.Linear(3, 2), []
    handle = linear.register_forward_hook(lambda module, inputs, output: seen.append(output))
    assert type(po.convert(linear)) is po.nn.Linear
    assert linear(torch.ones(3)) is seen[0]
    handle.remove()
    linear(torch.ones(3))
    assert len(seen) == 1


def test_modules_that_must_keep_their_class():
    patched, checking = nn.Linear(2, 2), nn.GRU(2, 2)
    patched.forward, checking.check_input = torch.neg, print
    model = nn.ModuleList([patched, checking, Bypassing(2, 2), nn.LazyLinear(2), nn.MultiheadAttention(2, 1)])
    classes = list(map(type, model.modules()))
    assert [change.action for change in changes_of(model).values()] == ["skipped"] * 5
    assert list(map(type, model.modules())) == classes


def test_the_report_says_what_has_no_kernel(capsys):
    model = nn.ModuleList([nn.LSTM(2, 2), nn.RNNCell(2, 2), nn.Softmin(2), nn.Dropout()])
    po.convert(model, report=print)
    assert capsys.readouterr().out.splitlines() == [
        "converted 0: LSTM",
        "converted 1: RNNCell",
        "skipped 2: Softmin has no kernel",
    ]


def test_skip_leaves_a_module_alone_under_any_of_its_names():
    model = Model()
    model.alias = model.norm
    changes = changes_of(model, skip=lambda name, module: name in ("alias", "mlp.0") or module is model.gru)
    assert [type(module) for module in (model.norm, model.mlp[0], model.gru)] == [
        nn.LayerNorm,
        nn.Linear,
        NamedGRU,
    ]
    assert str(changes["norm"]) == "skipped norm: LayerNorm was named by skip"
    assert type(model.first) is po.nn.Linear
    assert [name for name, change in changes.items() if change.action == "fused"] == ["mlp.3"]


def describe(model):
    return [(type(module), sorted(vars(module))) for module in model.modules()]


@pytest.mark.filterwarnings("error")
def test_revert_gives_the_stock_model_back(device):
    model, x = Model(), randn(5, 3, 6, device=device)
    model.by_name = nn.ModuleList([po.nn.LayerNorm(2), po.nn.GRU(2, 2)])
    stock = copy.deepcopy(model).to(device)
    before, parameters = describe(model), list(model.parameters())
    assert po.revert(po.convert(model).to(device)) is model
    assert describe(model) == before
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    assert not kernels(model, x)
    assert torch.equal(model(x), stock(x))
    assert describe(po.revert(copy.deepcopy(po.convert(model)))) == describe(copy.deepcopy(stock))


def test_revert_leaves_what_would_change_its_meaning():
    model, x = po.convert(nn.Linear(4, 4)), randn(3, 4, device="cpu")
    inner = model.forward
    model.forward = lambda x: 2 * inner(x)
    want = model(x)
    assert torch.equal(po.revert(model)(x), want)


class Last(nn.GRU):
    def forward(self, x):
        self.flatten_parameters()
        return super().forward(x)[0][-1]


def offloaded(module):
    hooks = pytest.importorskip("accelerate.hooks")
    device = next(module.parameters()).device
    return hooks.add_hook_to_module(module, hooks.AlignDevicesHook(device, offload=True))


INDIRECT = {
    "offloaded": lambda device: offloaded(nn.Linear(8, 8, device=device)),
    "weight_norm": lambda device: parametrizations.weight_norm(nn.Linear(8, 8, device=device)),
    "spectral_norm": lambda device: parametrizations.spectral_norm(nn.Linear(8, 8, device=device)),
    "normed_gru": lambda device: parametrizations.weight_norm(Last(8, 8, device=device), "weight_hh_l0"),
    "super": lambda device: Last(8, 8, device=device),
}


@pytest.mark.parametrize("name", INDIRECT)
def test_modules_that_reach_forward_indirectly(name, device):
    x, models = randn(5, 3, 8, device=device), []
    for _ in range(2):
        torch.manual_seed(1)
        models.append(INDIRECT[name](device))
    ours, stock = po.convert(models[0]), models[1]
    for _ in range(3):  # spectral_norm takes a step at each call
        torch.testing.assert_close(ours(x), stock(x))
    assert bool(kernels(ours, x)) == (device == "cuda")
    assert not kernels(po.revert(ours), x)
    assert not isinstance(ours, (po.nn.Linear, po.nn.GRU))


@pytest.mark.parametrize("name", ["weight_norm", "normed_gru", "super"])
def test_those_take_the_kernels_route(name):
    assert our_operators(po.convert(INDIRECT[name]("cpu").to("meta")), randn(5, 3, 8, device="meta"))


def test_whatever_stands_in_front_of_a_parameter_is_used():
    class Negated(nn.Linear):
        def __getattr__(self, name):
            return -super().__getattr__(name) if name == "bias" else super().__getattr__(name)

    model, x = nn.Sequential(Negated(4, 4), nn.LayerNorm(4)), randn(3, 4, device="cpu")
    for parameter in model.parameters():  # the constructor filled a negated copy of the bias
        nn.init.normal_(parameter)
    vars(model[1])["weight"] = torch.full((4,), 3.0)
    want = model(x)
    assert torch.equal(po.convert(model)(x), want)


def test_a_parametrization_can_be_removed_on_either_side():
    early, late = (parametrizations.weight_norm(nn.Linear(8, 8)) for _ in range(2))
    assert type(parametrize.remove_parametrizations(po.convert(early), "weight")) is po.nn.Linear
    assert type(parametrize.remove_parametrizations(po.revert(po.convert(late)), "weight")) is nn.Linear


def test_only_modules_convert():
    for function in (po.convert, po.revert):
        with pytest.raises(TypeError, match="model must be"):
            function(torch.ones(1))


@pytest.mark.parametrize("options", [{"report": True}, {"skip": ["0"]}], ids=str)
def test_an_option_that_is_no_function_is_refused_before_any_change(options):
    model = torch.nn.Sequential(torch.nn.Linear(3, 3))
    with pytest.raises(TypeError, match=f"{next(iter(options))} must be a function"):
        po.convert(model, **options)
    assert type(model[0]) is torch.nn.Linear


def test_converted_model_compiles_to_one_graph(device):
    torch.compiler.reset()
    model, x = po.convert(Model().to(device)), randn(5, 3, 6, device=device)
    want, seeds = outputs_and_gradients(model, [x])
    got, _ = outputs_and_gradients(torch.compile(model, fullgraph=True, backend="aot_eager"), [x], seeds)
    torch.testing.assert_close(got, want)
