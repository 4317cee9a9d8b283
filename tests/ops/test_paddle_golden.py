"""Results recorded from PaddlePaddle, against the reference and the kernels. See paddle_golden/README.md."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

import paddle_ops as po


class Case:
    def __init__(self, path, device):
        self.arrays, self.device = np.load(path), device
        self.attrs = json.loads(str(self.arrays["attrs"]))
        self.leaves = {}

    def tensor(self, name):
        if name not in self.arrays:
            return None
        tensor = torch.from_numpy(self.arrays[name])
        return (tensor.view(torch.bfloat16) if tensor.dtype == torch.uint16 else tensor).to(self.device)

    def leaf(self, name):
        if name in self.arrays:
            self.leaves[name] = self.tensor(name).requires_grad_()
        return self.leaves.get(name)

    def check(self, name, got):
        want = self.tensor(name)
        tolerance = 1e-4 if self.attrs.get("saturated") else 1e-5 if want.dtype == torch.float32 else 1e-10
        assert (got.shape, got.dtype) == (want.shape, want.dtype), name
        assert (got - want).abs().max() <= tolerance * max(1, want.abs().max()), name

    def check_gradients(self, output, seed):
        output.backward(self.tensor(seed))
        for name, leaf in self.leaves.items():
            self.check("d" + name, leaf.grad)


def cases(op):
    paths = sorted((Path(__file__).parents[1] / "paddle_golden").glob(f"{op}__*.npz"))
    assert paths
    return pytest.mark.parametrize("path", paths, ids=lambda path: path.stem)


@cases("fc")
def test_fc(path, device):
    case = Case(path, device)
    options = {name: case.attrs[name] for name in ("in_num_col_dims", "padding_weights")}
    out = po.fc(*map(case.leaf, ["x", "w", "bias"]), case.attrs["activation_type"] or None, **options)
    case.check("out", out)
    case.check_gradients(out, "dout")


def check_gru(case, lengths_device):
    options = {
        name: case.attrs[name] for name in ("is_reverse", "origin_mode", "activation", "gate_activation")
    }
    lengths = case.tensor("lengths").to(lengths_device)
    hidden = po.dynamic_gru(case.leaf("x"), lengths, *map(case.leaf, ["weight", "bias", "h0"]), **options)
    case.check("hidden", hidden)
    case.check_gradients(hidden, "dhidden")


@cases("gru")
def test_gru(path, device):
    check_gru(Case(path, device), device)


@pytest.mark.gpu
@cases("gru")
def test_gru_fallback(path):
    with po.debug.limit_capability((6, 1)):
        check_gru(Case(path, "cuda"), "cpu")


@cases("layer_norm")
def test_layer_norm(path, device):
    case = Case(path, device)
    x, scale, bias = map(case.leaf, ["x", "scale", "bias"])
    options = (case.attrs["epsilon"], case.attrs["begin_norm_axis"])
    y, mean, variance = po.layer_norm_forward(x, scale, bias, *options)
    for name, got in [("y", y), ("mean", mean), ("variance", variance)]:
        case.check(name, got)
    case.check_gradients(y, "dy")

    mask = (True, scale is not None, bias is not None)
    grads = po.layer_norm_grad(case.tensor("dy"), x, mean, variance, scale, *options, mask)
    for name, got, wanted in zip(["dx", "dscale", "dbias"], grads, mask, strict=True):
        if wanted:
            case.check(name, got)
        else:
            assert got is None


@cases("softmax")
def test_softmax(path, device):
    case = Case(path, device)
    y = po.softmax(case.leaf("x"), case.attrs["axis"])
    case.check("y", y)
    torch.testing.assert_close(y, case.tensor("y"), rtol=1e-4, atol=1e-20)
    if "dy" in case.arrays:
        case.check_gradients(y, "dy")


@cases("cast")
def test_cast(path, device):
    case = Case(path, device)
    results = [name.partition("to_") for name in case.arrays if "to_" in name]
    assert len(results) >= len(case.attrs["targets"])
    for prefix, _, target in results:
        got = po.cast(case.tensor(prefix + "x"), getattr(torch, target))
        torch.testing.assert_close(got, case.tensor(f"{prefix}to_{target}"), rtol=0, atol=0, equal_nan=True)
