"""A fused Linear and its activation keep their meanings, whatever happens to them after `convert`."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook
from torch.nn.utils import parametrizations, prune

import paddle_ops as po

from support.accuracy import outputs_and_gradients
from support.launches import kernels
from support.tensors import randn


def twins(device, *activations):
    layers = [layer for each in activations or [nn.ReLU(), nn.Tanh()] for layer in (nn.Linear(8, 8), each)]
    stock = nn.Sequential(*layers).to(device)
    return po.convert(copy.deepcopy(stock)), stock


def assert_same(ours, stock, device):
    x = randn(5, 8, device=device)
    want, seeds = outputs_and_gradients(stock, [x])
    torch.testing.assert_close(outputs_and_gradients(ours, [x], seeds)[0], want)


def activations_in_linears(model, x):
    """As a compiler sees them, which is how the kernels are called too."""
    found = []

    def backend(graph, _):
        found.extend(node.args[3] for node in graph.graph.nodes if node.target is torch.ops.paddle_ops.linear)
        return graph

    torch.compiler.reset()
    torch.compile(lambda x: model(x), backend=backend, fullgraph=True)(x)
    return found


@pytest.mark.parametrize(
    ("activation", "name"),
    [
        (nn.ReLU(inplace=True), "relu"),
        (nn.GELU(), "gelu"),
        (nn.GELU("tanh"), "gelu_tanh"),
        (nn.SiLU(), "silu"),
        (nn.Sigmoid(), "sigmoid"),
        (nn.Tanh(), "tanh"),
    ],
    ids=str,
)
def test_each_activation_fuses_and_stays(activation, name, device):
    (ours, stock), x = twins(device, activation, activation), randn(5, 8, device=device)
    assert repr(ours) == repr(stock)
    assert_same(ours, stock, device)
    assert activations_in_linears(ours, x) == [name, name]
    if device == "cuda":
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            assert kernels(ours, x)
        called = [event.name for event in profile.events()]
        assert not any(each.startswith(f"aten::{name.split('_')[0]}") for each in called)


class Shifted(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(x) - 1


def wrap_forward(module):
    inner = module.forward
    module.forward = lambda x: inner(x) - 1


def subclass(module):
    class Called(type(module)):
        def __call__(self, x):
            return super().__call__(x) - 1

    module.__class__ = Called


CHANGES = {
    "wrapped": lambda model, i: model.__setitem__(i, Shifted(model[i])),
    "replaced": lambda model, i: model.__setitem__(i, nn.Softplus()),
    "other_activation": lambda model, i: model.__setitem__(i, nn.Sigmoid()),
    "deleted": lambda model, i: model.__delitem__(i),
    "inserted": lambda model, i: model.insert(i, nn.Softsign()),
    "forward": lambda model, i: wrap_forward(model[i]),
    "call": lambda model, i: subclass(model[i]),
    "hook": lambda model, i: model[i].register_forward_hook(lambda module, inputs, output: output - 1),
    "pre_hook": lambda model, i: model[i].register_forward_pre_hook(lambda module, inputs: inputs[0] - 1),
    "backward_hook": lambda model, i: model[i].register_full_backward_hook(
        lambda module, grads, _: (grads[0] + 1,)
    ),
    "backward_pre_hook": lambda model, i: model[i].register_full_backward_pre_hook(
        lambda module, grads: (grads[0] + 1,)
    ),
    "pruned": lambda model, i: prune.l1_unstructured(model[2 * i], "weight", 0.5),
    "parametrized": lambda model, i: parametrizations.weight_norm(model[2 * i]),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("index", [0, 1], ids=["linear", "activation"])
def test_later_changes(change, index, device):
    ours, stock = twins(device)
    assert_same(ours, stock, device)
    for model in (ours, stock):
        CHANGES[change](model, index)
    assert_same(ours, stock, device)
    if device == "cpu" and "backward" not in change:  # eager calls fuse only on a GPU
        torch.compiler.reset()
        assert_same(torch.compile(ours, backend="eager"), stock, device)


def test_parts_and_slices(device):
    ours, stock = twins(device)
    for part in [0, 1, slice(1), slice(1, None), slice(3), slice(None, None, 2), slice(None, None, -1)]:
        assert_same(ours[part], stock[part], device)
    assert_same(nn.Sequential(*ours.children()), stock, device)
    assert_same(ours + ours, stock + stock, device)


def test_a_linear_that_is_used_elsewhere_too(device):
    linear = nn.Linear(8, 8, device=device)
    stock = nn.Sequential(linear, nn.Tanh(), linear, nn.Sequential(linear, nn.ReLU()))
    assert_same(po.convert(copy.deepcopy(stock)), stock, device)


def test_a_global_hook_sees_every_module(kernel_device):
    (ours, _), seen = twins(kernel_device), []
    with register_module_forward_hook(lambda module, inputs, output: seen.append(module)):
        ours(randn(5, 8, device=kernel_device))
    assert seen == [*ours, ours]


def test_a_lora_adds_before_the_activation(device):
    peft = pytest.importorskip("peft")
    model = po.convert(nn.Sequential(nn.Linear(1, 1, bias=False), nn.ReLU()))
    nn.init.ones_(model[0].weight)
    tuned = peft.get_peft_model(model, peft.LoraConfig(r=1, lora_alpha=1, target_modules=["0"])).to(device)
    nn.init.constant_(model[0].lora_A["default"].weight, 1)
    nn.init.constant_(model[0].lora_B["default"].weight, -3)
    x = torch.tensor([[1.0], [-1.0]], device=device)
    assert tuned(x).flatten().tolist() == [0, 2]
    assert tuned.merge_and_unload()(x).flatten().tolist() == [0, 2]


class Residual(nn.Sequential):
    def forward(self, x):
        return self[0](x) + self[1](x)


class Block(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(8, 8), nn.Tanh())


def test_subclasses_fuse_only_with_the_stock_loop():
    x = randn(5, 8, device="cpu")
    for stock, fused in [(Block(), ["tanh"]), (Residual(nn.Linear(8, 8), nn.Tanh()), [None])]:
        ours = po.convert(copy.deepcopy(stock))
        assert activations_in_linears(ours, x) == fused
        assert_same(ours, stock, "cpu")


@pytest.mark.parametrize(
    "options", [{"fuse": False}, {"skip": lambda name, _: name == "1"}, {"skip": lambda name, _: name == ""}]
)
def test_fusing_can_be_turned_off(options):
    model = po.convert(nn.Sequential(nn.Linear(8, 8), nn.ReLU()), **options)
    assert type(model) is nn.Sequential and type(model[0]) is po.nn.Linear


def test_an_activation_asked_for_by_name_stays(device):
    model, x = (
        po.convert(nn.Sequential(po.nn.Linear(8, 8, activation="relu"), nn.Tanh()).to(device)),
        randn(5, 8, device=device),
    )
    want = nn.functional.linear(x, *model.parameters()).relu().tanh()
    torch.testing.assert_close([model(x), po.revert(model)(x)], [want, want])
