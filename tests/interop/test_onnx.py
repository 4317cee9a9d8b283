"""Both of torch's ONNX exporters, end to end against the stock model."""

import pytest
import torch

import paddle_ops as po

from support.deployed import (
    Functions,
    Masked,
    MaskedLstm,
    Others,
    Resetting,
    Tagger,
    assert_close,
    inputs,
    masked_inputs,
    twins,
)

pytestmark = pytest.mark.filterwarnings(
    "ignore::torch.jit.TracerWarning", "ignore:.*(deprecated|contiguous chunk)"
)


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
