import copy
import io

import pytest
import torch
from support import kernels, outputs_and_gradients, randn
from torch import nn

import paddle_ops as po


class ZeroBias(nn.Linear):
    def reset_parameters(self):
        super().reset_parameters()
        nn.init.zeros_(self.bias)


class NamedGRU(nn.GRU):
    label = "encoder"


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp = nn.Sequential(
            nn.Linear(6, 16), nn.GELU(), ZeroBias(16, 16), nn.ReLU(inplace=True), nn.Linear(16, 8)
        )
        self.gru, self.cell = NamedGRU(8, 8, 2), nn.GRUCell(8, 8)
        self.norm, self.doubled = nn.LayerNorm(8), Doubled(8, 8)
        self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 8)
        self.second.weight = self.first.weight
        self.softmax, self.log_softmax = nn.Softmax(-1), nn.LogSoftmax(0)

    def forward(self, x):
        states, last = self.gru(self.mlp(x))
        state = self.doubled(self.norm(self.cell(states[-1], last[0])))
        return self.log_softmax(self.second(self.softmax(self.first(state))))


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
    changes = changes_of(model)
    assert [name for name, change in changes.items() if change.action == "fused"] == ["mlp.1", "mlp.3"]
    assert str(changes["doubled"]) == "skipped doubled: Doubled has its own forward"
    assert sum(change.action == "converted" for change in changes.values()) == 10
    assert type(model.norm) is po.nn.LayerNorm
    assert isinstance(model.gru, NamedGRU) and isinstance(model.gru, po.nn.GRU)
    assert list(changes_of(model)) == ["doubled"]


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


@pytest.mark.parametrize(
    "activation", [nn.ReLU(), nn.GELU(), nn.GELU("tanh"), nn.SiLU(), nn.Sigmoid(), nn.Tanh()], ids=repr
)
def test_each_activation_fuses(activation):
    stock, x = (
        nn.Sequential(nn.Linear(4, 4), activation, nn.Linear(4, 4), activation, activation).double(),
        randn(9, 4, dtype=torch.float64, device="cpu"),
    )
    want, seeds = outputs_and_gradients(stock, [x])
    assert [type(module) for module in po.convert(stock)[1::2]] == [nn.Identity] * 2
    torch.testing.assert_close(outputs_and_gradients(stock, [x], seeds)[0], want)


class Residual(nn.Sequential):
    def forward(self, x):
        return self[0](x) + self[1](x)


def hooked(module):
    module.register_forward_hook(lambda module, inputs, output: output + 1)
    return module


@pytest.mark.parametrize(
    "build",
    [
        lambda linear: nn.Sequential(linear, nn.Tanh(), linear),
        lambda linear: nn.Sequential(nn.Sequential(linear), nn.Sequential(linear, nn.Tanh())),
        lambda linear: nn.Sequential(hooked(linear), nn.Tanh()),
        lambda linear: nn.Sequential(linear, hooked(nn.Tanh())),
        lambda linear: Residual(linear, nn.Tanh()),
    ],
    ids=["repeated", "shared", "hooked_linear", "hooked_activation", "own_forward"],
)
def test_unsafe_pairs_are_not_fused(build):
    linear, x = nn.Linear(4, 4), randn(3, 4, device="cpu")
    model = build(linear)
    want = model(x)
    torch.testing.assert_close(po.convert(model)(x), want)
    assert linear.activation is None


def test_fusing_can_be_turned_off():
    assert type(po.convert(nn.Sequential(nn.Linear(2, 2), nn.ReLU()), fuse=False)[1]) is nn.ReLU


def test_modules_that_must_keep_their_class():
    patched, named = nn.Linear(2, 2), nn.Linear(2, 2)
    patched.forward, named.activation = torch.neg, "relu"
    parametrized = nn.utils.parametrizations.weight_norm(nn.Linear(2, 2))
    model = nn.ModuleList([patched, named, parametrized, nn.LazyLinear(2), nn.MultiheadAttention(2, 1)])
    classes = list(map(type, model.modules()))
    assert [change.action for change in changes_of(model).values()] == ["skipped"] * 5
    assert list(map(type, model.modules())) == classes


def test_only_modules_convert():
    with pytest.raises(TypeError, match="model must be"):
        po.convert(torch.ones(1))


def test_converted_model_compiles_to_one_graph(device):
    torch.compiler.reset()
    model, x = po.convert(Model().to(device)), randn(5, 3, 6, device=device)
    want, seeds = outputs_and_gradients(model, [x])
    got, _ = outputs_and_gradients(torch.compile(model, fullgraph=True, backend="aot_eager"), [x], seeds)
    torch.testing.assert_close(got, want)


def test_onnx_export(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    model, x = po.convert(Model()).eval(), randn(5, 3, 6, device="cpu")
    torch.onnx.export(model, (x,), tmp_path / "model.onnx", dynamic_shapes=[{1: torch.export.Dim.DYNAMIC}])
    x = randn(5, 7, 6, device="cpu")
    [got] = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"x": x.numpy()})
    torch.testing.assert_close(torch.from_numpy(got), model(x).detach())
