"""Each way out of Python, end to end against the stock model."""

import copy
import subprocess
import sys

import pytest
import torch
from support import kernels, needs_torchscript, outputs_and_gradients, randn
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils._pytree import tree_leaves

import paddle_ops as po

pytestmark = pytest.mark.filterwarnings(
    "ignore::torch.jit.TracerWarning", "ignore:.*(deprecated|contiguous chunk)"
)


class Projection(nn.Linear):
    pass


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(Projection(6, 8), nn.GELU(), nn.LayerNorm(8), nn.Linear(8, 8), nn.ReLU())
        self.gru = nn.GRU(8, 8, batch_first=True, bidirectional=True)
        self.head = nn.Sequential(nn.Linear(16, 5), nn.Softmax(-1), nn.LogSoftmax(-1))

    def forward(self, x):
        states, h_n = self.gru(self.encoder(x))
        return self.head(states), h_n


class Stepper(Tagger):
    def __init__(self):
        super().__init__()
        self.gru, self.cell = nn.GRU(8, 8, 2, batch_first=True, bidirectional=True), nn.GRUCell(16, 16)

    def forward(self, x):
        states, h_n = self.gru(self.encoder(x))
        return (
            self.head(self.cell(states[:, -1], self.cell(states[:, 0]))),
            h_n,
            self.gru(self.encoder(x[0]))[0],
        )


class Others(nn.Module):
    """The recurrent modules besides the GRU."""

    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(6, 8, 2, batch_first=True, bidirectional=True)
        self.rnn = nn.RNN(16, 8, nonlinearity="relu", batch_first=True)
        self.lstm_cell, self.rnn_cell = nn.LSTMCell(8, 8), nn.RNNCell(8, 8)

    def forward(self, x):
        output, (h_n, c_n) = self.lstm(x)
        output, last = self.rnn(self.lstm(x, (c_n, h_n))[0])
        h, c = self.lstm_cell(last[0], (h_n[0], c_n[0]))
        return output, self.rnn_cell(h, c)


class MaskedLstm(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.lstm = po.nn.LSTM(6, 8, **options)

    def forward(self, x, hx, lengths):
        h = hx[..., : self.lstm.proj_size] if self.lstm.proj_size > 0 else hx
        return self.lstm(x, (h, hx * 2), lengths=lengths)


class Packer(nn.Module):
    def __init__(self, gru):
        super().__init__()
        self.gru = gru

    def forward(self, x, hx, lengths):
        packed, h_n = self.gru(pack_padded_sequence(x, lengths, enforce_sorted=False), hx)
        return pad_packed_sequence(packed)[0], h_n


class Masked(Packer):
    def forward(self, x, hx, lengths):
        return self.gru(x, hx, lengths=lengths)


class Resetting(Packer):
    def forward(self, x, hx, lengths):
        return self.gru(x, hx, resets=x[..., 0] > 0.5)


class Functions(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.cell = po.nn.Linear(6, 6, activation="silu"), nn.GRUCell(6, 6)

    def forward(self, x: Tensor):
        cell = self.cell
        y = po.gru(self.linear(x), None, cell.weight_ih, cell.weight_hh, cell.bias_ih, reverse=True)[0]
        y = po.linear(po.layer_norm(y, [6]), self.linear.weight, None, "gelu_tanh")
        return po.cast(po.log_softmax(po.softmax(y, 0)), torch.float64)


class Paddles(Functions):
    def forward(self, x):
        y = po.layer_norm_forward(po.fc(x, self.linear.weight, None, "relu", in_num_col_dims=2))[0]
        lengths = torch.ones_like(y[:, :, 0], dtype=torch.int64).sum(1)
        return po.dynamic_gru(y.flatten(0, 1), lengths, self.linear.weight[:2])


def twins(kind, device):
    stock = kind().eval()
    return po.convert(copy.deepcopy(stock).to(device)), stock.to(device)


def inputs(device, steps=5, batch=3):
    return (randn(batch, steps, 6, device=device),)


def masked_inputs(device, steps=5, batch=3, states=2, shortest=1):
    lengths = torch.linspace(shortest, steps, batch).long().roll(1)
    return randn(steps, batch, 6, device=device), randn(states, batch, 8, device=device), lengths


def assert_close(got, want):
    torch.testing.assert_close(tree_leaves(got), tree_leaves(want), rtol=1e-4, atol=1e-5, check_device=False)


LOAD_ALONE = """
import sys, torch
sys.modules["paddle_ops"] = None
torch.backends.cudnn.allow_tf32 = False
for name, (arguments, want) in torch.load("cases.pt").items():
    torch.testing.assert_close(torch.jit.load(f"{name}.pt")(*arguments), want, rtol=1e-4, atol=1e-5, msg=name)
"""


@needs_torchscript
@pytest.mark.parametrize("how", ["script", "trace"])
def test_torchscript_files_load_without_paddle_ops(how, device, tmp_path):
    """With grad mode on, and then at another length and batch."""
    before = {"reset_after": False, "activation": "relu", "bidirectional": True}
    stock_packer = Packer(nn.GRU(6, 8, 2)).to(device)
    models = {
        "stepper": (*twins(Stepper, device), inputs),
        "packer": (po.convert(copy.deepcopy(stock_packer)), stock_packer, masked_inputs),
        "masked": (Masked(po.nn.GRU(6, 8, 2)), None, masked_inputs),
        "resetting": (Resetting(po.nn.GRU(6, 8, **before)), None, masked_inputs),
        "others": (*twins(Others, device), inputs),
        "masked_lstm": (MaskedLstm(num_layers=2, proj_size=5), None, masked_inputs),
        "masked_rnn": (Masked(po.nn.RNN(6, 8, bidirectional=True)), None, masked_inputs),
        "functions": (po.convert(Functions()), None, inputs),
    }
    if how == "script":
        models["packed_before"] = (Packer(po.nn.GRU(6, 8, **before)), None, masked_inputs)
    else:
        models["paddles"] = (Paddles(), None, inputs)
    cases = {}
    for name, (ours, stock, make) in models.items():
        classes = list(map(type, ours.to(device).modules()))
        (torch.jit.script(ours) if how == "script" else torch.jit.trace(ours, make(device))).save(
            tmp_path / f"{name}.pt"
        )
        assert list(map(type, ours.modules())) == classes
        arguments = make(device, steps=9, batch=4)
        cases[name] = arguments, (stock or ours)(*arguments)
    torch.save(cases, tmp_path / "cases.pt")
    result = subprocess.run([sys.executable, "-c", LOAD_ALONE], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@needs_torchscript
def test_a_gru_with_a_hook_traces_and_a_scripted_one_reverts(device):
    (ours, stock), [x] = twins(Tagger, device), inputs(device)
    with ours.gru.register_forward_hook(lambda *_: None):
        assert_close(torch.jit.trace(ours, x)(x), stock(x))
    torch.jit.script(ours)
    assert_close(torch.jit.script(po.revert(ours))(x), stock(x))


def test_fx_gives_the_stock_graph_and_keeps_the_kernels(device):
    (ours, stock), [x] = twins(Stepper, device), inputs(device)
    traced = torch.fx.symbolic_trace(ours)
    assert traced.code == torch.fx.symbolic_trace(stock).code
    assert_close(traced(x), stock(x))
    assert any(name.startswith("gru") for name in kernels(traced, x)) == (device == "cuda")
    subclassed = nn.Sequential(type("Named", (nn.GRU,), {})(6, 8))
    for model in (Functions().to(device), po.convert(subclassed).to(device), twins(Others, device)[0]):
        assert_close(torch.fx.symbolic_trace(model)(x), model(x))


def through_onnx(model, example, others, axes, dynamo, path):
    """The nodes' types, and the results for other inputs."""
    onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    names = [f"input{index}" for index in range(len(example))]
    if dynamo:
        shapes = {"dynamic_shapes": [dict.fromkeys(own, torch.export.Dim.DYNAMIC) for own in axes]}
    else:
        shapes = {
            "dynamic_axes": {
                name: {axis: f"{name}_{axis}" for axis in own} for name, own in zip(names, axes, strict=True)
            }
        }
    torch.onnx.export(model.eval(), example, path, input_names=names, dynamo=dynamo, **shapes)
    session = onnxruntime.InferenceSession(path)
    feed = {each.name: others[names.index(each.name)].cpu().numpy() for each in session.get_inputs()}
    return [node.op_type for node in onnx.load(path).graph.node], list(
        map(torch.from_numpy, session.run(None, feed))
    )


both_exporters = pytest.mark.parametrize("dynamo", [False, True], ids=["torchscript", "dynamo"])


@both_exporters
def test_onnx_has_one_gru_node_for_any_length(dynamo, device, tmp_path):
    (ours, stock), others = twins(Tagger, device), inputs(device, steps=50, batch=7)
    nodes, got = through_onnx(ours, inputs(device, steps=32), others, [(0, 1)], dynamo, tmp_path / "m.onnx")
    assert nodes.count("GRU") == 1 and len(nodes) < 80
    assert_close(got, stock(*others))


@both_exporters
@pytest.mark.parametrize(
    "options",
    [
        {"bidirectional": True},
        {"num_layers": 2, "reset_after": False, "bias": False},
        {"bidirectional": True, "reset_after": False, "activation": "identity"},
        {"num_layers": 2, "activation": "relu", "gate_activation": "tanh"},
    ],
    ids=["lengths", "before", "identity", "relu"],
)
def test_onnx_takes_lengths_and_other_cells(options, dynamo, device, tmp_path):
    model, others = Masked(po.nn.GRU(6, 8, **options)).to(device), masked_inputs(device, 9, 4, shortest=0)
    axes = [(0, 1), (1,), (0,)]
    nodes, got = through_onnx(model, masked_inputs(device), others, axes, dynamo, tmp_path / "m.onnx")
    assert nodes.count("GRU") == model.gru.num_layers
    assert_close(got, model(*others))


@both_exporters
def test_onnx_takes_lstm_and_rnn(dynamo, device, tmp_path):
    others, axes = masked_inputs(device, 9, 4, shortest=0), [(0, 1), (1,), (0,)]
    for node, count, model in [
        ("LSTM", 1, MaskedLstm(bidirectional=True)),
        ("RNN", 2, Masked(po.nn.RNN(6, 8, 2, nonlinearity="relu"))),
    ]:
        nodes, got = through_onnx(
            model.to(device), masked_inputs(device), others, axes, dynamo, tmp_path / "m.onnx"
        )
        assert nodes.count(node) == count
        assert_close(got, model(*others))


@both_exporters
def test_onnx_has_a_node_for_each_layer_of_a_converted_lstm(dynamo, device, tmp_path):
    (ours, stock), others = twins(Others, device), inputs(device, steps=20, batch=7)
    if device == "cuda" and not dynamo:  # this exporter does not know torch's CUDA operator for the cell
        with pytest.raises(torch.onnx.errors.UnsupportedOperatorError, match="_thnn_fused_lstm_cell"):
            through_onnx(stock, inputs(device), others, [(0, 1)], dynamo, tmp_path / "m.onnx")
        for model in (ours, stock):
            del model.lstm_cell
            model.lstm_cell = lambda _, states: states
    nodes, got = through_onnx(ours, inputs(device), others, [(0, 1)], dynamo, tmp_path / "m.onnx")
    # An exporter may give a cell a node too.
    assert (nodes.count("LSTM"), nodes.count("RNN")) in [(4, 1), (5, 2)]
    assert_close(got, stock(*others))


@both_exporters
def test_onnx_takes_the_functions(dynamo, device, tmp_path):
    model, others = Functions().to(device), inputs(device, steps=9, batch=4)
    nodes, got = through_onnx(model, inputs(device), others, [(0, 1)], dynamo, tmp_path / "m.onnx")
    assert nodes.count("GRU") == 1
    assert_close(got, model(*others))


@both_exporters
def test_onnx_unrolls_resets(dynamo, device, tmp_path):
    model, others = Resetting(po.nn.GRU(6, 8, 2)).to(device), masked_inputs(device)
    _, got = through_onnx(model, masked_inputs(device), others, [(), (), ()], dynamo, tmp_path / "m.onnx")
    assert_close(got, model(*others))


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
        *ours._rnn_forward(x, None, None, [weight, weight], None, None, None, None, 3, [1], False),
        *ours._gru_forward(x, None, [weight, weight], None, None, [1], False),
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
