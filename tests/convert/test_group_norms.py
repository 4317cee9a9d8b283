"""torch's GroupNorm, other libraries' and hand-written ones, each beside its stock twin."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional

import paddle_ops as po

from support.accuracy import outputs_and_gradients
from support.launches import called_operators, kernels, our_operators
from support.tensors import randn

LAYOUTS = {
    "contiguous": lambda x: x,
    "channels_last": lambda x: x.movedim(1, -1).contiguous().movedim(-1, 1),
    "transposed": lambda x: x.transpose(0, -1).contiguous().transpose(0, -1),
    "with_gaps": lambda x: torch.cat([x, x], -1)[..., ::2],
}
layouts = pytest.mark.parametrize("layout", LAYOUTS)


def twins(stock, device):
    for parameter in stock.to(device).parameters():
        nn.init.normal_(parameter)
    return po.convert(copy.deepcopy(stock)), stock


def assert_same(ours, stock, x):
    x = x.detach().requires_grad_()
    outputs = [model(x) for model in (ours, stock)]
    seed = torch.randn_like(outputs[0])
    got, want = (
        [output, *torch.autograd.grad(output, [x, *model.parameters()], seed)]
        for output, model in zip(outputs, (ours, stock), strict=True)
    )
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)
    assert got[0].stride() == want[0].stride()


class InFloat32(nn.GroupNorm):
    """As in diffusion models."""

    def forward(self, x):
        return super().forward(x.float()).type(x.dtype)


class Functional(nn.GroupNorm):
    def forward(self, x):
        return functional.group_norm(x, self.num_groups, bias=self.bias, weight=self.weight, eps=0.1) * 2


@layouts
@pytest.mark.parametrize("shape", [(3, 6), (3, 6, 5), (2, 6, 5, 4), (2, 6, 3, 5, 4)], ids=str)
@pytest.mark.parametrize("kind", [nn.GroupNorm, InFloat32, Functional])
def test_a_converted_group_norm_has_torchs_values_and_strides(kind, shape, layout, computing_device):
    ours, stock = twins(kind(2, 6), computing_device)
    x = LAYOUTS[layout](randn(*shape, device=computing_device))
    assert_same(ours, stock, x)
    assert our_operators(ours, x)[-1] == "group_norm_forward"
    assert type(po.revert(pickle.loads(pickle.dumps(ours)))) is kind


def test_a_module_built_from_ours_keeps_channels_last(computing_device):
    x = LAYOUTS["channels_last"](randn(2, 6, 5, 4, device=computing_device))
    assert po.nn.GroupNorm(2, 6, device=computing_device)(x).stride() == x.stride()


@layouts
@pytest.mark.parametrize("activation", [nn.SiLU(), nn.ReLU(inplace=True), nn.GELU("tanh")], ids=str)
def test_the_activation_after_it_is_fused_until_either_is_hooked(activation, layout, computing_device):
    ours, stock = twins(nn.Sequential(nn.GroupNorm(2, 6), activation, nn.GroupNorm(3, 6)), computing_device)
    x = LAYOUTS[layout](randn(2, 6, 5, 4, device=computing_device))

    def runs_activation():
        return not {"aten::silu", "aten::relu_", "aten::gelu"}.isdisjoint(called_operators(ours, x))

    assert_same(ours, stock, x)
    assert not runs_activation()
    for model in (ours, stock):
        model[0].register_forward_hook(lambda module, args, output: -output)
    assert_same(ours, stock, x)
    assert runs_activation()


def test_a_patch_of_torchs_function_takes_effect(computing_device, monkeypatch):
    ours, _ = twins(nn.Sequential(nn.GroupNorm(2, 6), nn.ReLU()), computing_device)
    x = randn(2, 6, 5, device=computing_device)
    monkeypatch.setattr(functional, "group_norm", lambda x, *_: -x)
    assert torch.equal(ours(x), (-x).relu())


class HandWritten(nn.Module):
    def __init__(self, formula, shape=(1, 6, 1)):
        super().__init__()
        self.formula, self.gamma, self.beta = (
            formula,
            nn.Parameter(torch.ones(shape)),
            nn.Parameter(torch.ones(shape)),
        )

    def forward(self, x):
        return self.gamma * self.formula(x) + self.beta


def at_once(x):
    mean = x.mean((1, 2), keepdim=True)
    return (x - mean) / torch.sqrt(x.var((-1, -2), unbiased=False, keepdim=True) + 1e-8)


def axis_by_axis(x):
    mean = x.mean(dim=1, keepdim=True).mean(dim=2, keepdim=True)
    variance = torch.pow(x - mean, 2).mean(dim=2, keepdim=True).mean(dim=1, keepdim=True)
    return (x - mean) / torch.pow(variance + 1e-8, 0.5)


def over_the_batch_too(x):
    mean = x.mean((0, 1, 2), keepdim=True)
    return (x - mean) * (((x - mean) ** 2).mean((0, 1, 2), keepdim=True) + 1e-8).rsqrt()


def centred_by_channel(x):
    centred = x - x.mean(2, keepdim=True)
    return centred * ((centred**2).mean((1, 2), keepdim=True) + 1e-8).rsqrt()


def mean_of_variances(x):
    variance = x.var(2, unbiased=False, keepdim=True).mean(1, keepdim=True)
    return (x - x.mean((1, 2), keepdim=True)) * (variance + 1e-8).rsqrt()


def variance_of_means(x):
    variance = x.mean(2, keepdim=True).var(1, unbiased=False, keepdim=True)
    return (x - x.mean((1, 2), keepdim=True)) * (variance + 1e-8).rsqrt()


def unbiased(x):
    return (x - x.mean((1, 2), keepdim=True)) * (x.var((1, 2), keepdim=True) + 1e-8).rsqrt()


def not_centred(x):
    return x * (x.square().mean((1, 2), keepdim=True) + 1e-8).rsqrt()


TAKEN = [at_once, axis_by_axis]
LEFT = [over_the_batch_too, centred_by_channel, mean_of_variances, variance_of_means, unbiased, not_centred]


@layouts
@pytest.mark.parametrize("formula", TAKEN + LEFT)
def test_a_norm_over_all_of_a_sample(formula, layout, computing_device):
    ours, stock = twins(HandWritten(formula), computing_device)
    x = LAYOUTS[layout](randn(3, 6, 6, device=computing_device))
    assert_same(ours, stock, x)
    is_taken = formula in TAKEN and layout != "transposed"
    assert is_taken == ("group_norm_forward" in our_operators(ours, x))


@pytest.mark.parametrize(
    ("shape", "x_shape"),
    [((1, 1, 6), (3, 6, 6)), ((6, 1), (3, 6, 6, 6)), ((6, 1), (6, 6, 1)), ((6, 1), (0, 6, 5))],
)
def test_parameters_along_another_axis_and_inputs_of_another_rank(shape, x_shape, computing_device):
    ours, stock = twins(HandWritten(at_once, shape), computing_device)
    assert_same(ours, stock, randn(*x_shape, device=computing_device))


def test_a_hand_written_norm_keeps_its_dtype_and_lets_its_input_be_written(computing_device):
    ours, stock = twins(HandWritten(axis_by_axis), computing_device)

    def run(model, x):
        x = x * 1
        return model(x) + x.add_(1)

    x = randn(3, 6, 50, dtype=torch.bfloat16, device=computing_device)
    want, seeds = outputs_and_gradients(lambda x: run(stock, x), [x])
    torch.testing.assert_close(
        outputs_and_gradients(lambda x: run(ours, x), [x], seeds)[0], want, rtol=0.05, atol=0.05
    )
    assert "group_norm_forward" in our_operators(ours, x)


@pytest.mark.parametrize("name", ["ConvTasNet", "timm"])
def test_models_of_other_libraries_train_as_before(name, computing_device):
    if name == "timm":
        model = pytest.importorskip("timm").create_model("poolformer_s12", num_classes=3)
        x = randn(2, 3, 32, 32, device=computing_device)
    else:
        models = pytest.importorskip("torchaudio.models")
        model = models.ConvTasNet(
            enc_num_feats=16, msk_num_feats=8, msk_num_hidden_feats=16, msk_num_layers=2
        )
        x = randn(2, 1, 800, device=computing_device)
    stock = model.to(computing_device)
    ours = po.convert(copy.deepcopy(stock))

    goal = torch.randn_like(stock(x))

    def train(model):
        optimizer = torch.optim.SGD(model.parameters(), 0.0001)
        for _ in range(10):
            loss = (model(x) - goal).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            yield loss.item()

    assert list(train(ours)) == pytest.approx(list(train(stock)), rel=1e-3)
    norms = sum(isinstance(each, nn.GroupNorm) for each in stock.modules())
    assert our_operators(ours, x).count("group_norm_forward") == norms > 10


@pytest.mark.gpu
@layouts
@pytest.mark.parametrize("context", [torch.enable_grad, torch.inference_mode, lambda: torch.autocast("cuda")])
def test_override_and_autocast(context, layout):
    ours, stock = twins(nn.GroupNorm(2, 6, dtype=torch.float16), "cuda")
    x = LAYOUTS[layout](randn(2, 6, 5, 4, dtype=torch.float16))
    with context():
        want, converted = stock(x), ours(x)
        with po.override():
            assert kernels(stock, x)[-1].startswith("group_norm")
            overridden = stock(x)
            with pytest.raises(RuntimeError, match="divisible by num_groups"):
                functional.group_norm(x, 4)
    torch.testing.assert_close([converted, overridden], [want, want], rtol=5e-3, atol=5e-3, check_stride=True)
