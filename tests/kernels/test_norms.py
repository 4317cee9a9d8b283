"""What the norms add to test_layer_norm.py: RMS, residuals, and other axes."""

import functools
import itertools

import pytest
import torch
from torch.nn import functional

import paddle_ops as po

from support import needs_torchscript, references
from support.accuracy import assert_accurate, outputs_and_gradients
from support.launches import kernels
from support.tensors import floats, randn

both_norms = pytest.mark.parametrize("name", ["layer_norm", "rms_norm"])
pytestmark = pytest.mark.filterwarnings("ignore:Mismatch dtype")


@floats
@pytest.mark.parametrize("scale", [1, 1e-4], ids=["plain", "where_eps_counts"])
def test_rms_norm_is_torchs(dtype, scale, device):
    tensors = [
        randn(5, 7, 4, 24, dtype=dtype, device=device, scale=scale),
        randn(4, 24, dtype=dtype, device=device),
    ]
    eps = torch.finfo(torch.promote_types(dtype, torch.float32)).eps
    assert_accurate(
        lambda x, w: po.rms_norm(x, (4, 24), w),
        lambda x, w: functional.rms_norm(x, (4, 24), w),
        tensors,
        exact=lambda x, w: functional.rms_norm(x, (4, 24), w, eps),
    )


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize(
    "dtypes", list(itertools.permutations([torch.float32, torch.bfloat16, torch.float16], 2)), ids=str
)
def test_rms_norm_has_torchs_dtypes(dtypes, autocast, device):
    tensors = [randn(9, 32, dtype=dtypes[0], device=device), randn(32, dtype=dtypes[1], device=device)]
    with torch.autocast(device, torch.bfloat16, enabled=autocast):
        assert_accurate(
            lambda x, w: po.rms_norm(x, 32, w, 0.1),
            lambda x, w: functional.rms_norm(x, (32,), w, 0.1),
            tensors,
        )


@both_norms
@pytest.mark.parametrize("order", list(itertools.permutations(range(4))), ids=str)
@pytest.mark.parametrize(("dim", "count"), [(0, 1), (1, 1), (-3, 2), (-1, 1)])
def test_any_axes_of_any_permutation(name, order, dim, count, device):
    x = randn(3, 4, 10, 12, device=device).permute(order)
    axes = list(range(dim, dim + count))
    shape = [x.shape[axis] for axis in axes]

    def stock(x, weight):
        last = list(range(-count, 0))
        return getattr(functional, name)(x.movedim(axes, last), shape, weight, eps=0.1).movedim(last, axes)

    ours = functools.partial(getattr(po, name), normalized_shape=shape, eps=0.1, dim=dim)
    assert_accurate(
        lambda x, weight: ours(x, weight=weight), stock, [x, randn(*shape, device=device)], units=2
    )
    if device == "cuda" and count == 1:
        assert ours(x).stride() == x.stride()
        assert len(kernels(ours, x)) == 1


@both_norms
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_an_image_keeps_its_layout(name, layout, device):
    x = randn(2, 8, 3, 5, device=device).to(memory_format=layout)
    assert getattr(po, name)(x, 8, dim=1).stride() == x.stride()


@pytest.mark.gpu
@pytest.mark.parametrize("fn", [po.softmax, lambda x: po.layer_norm(x, 96), lambda x: po.rms_norm(x, 96)])
@pytest.mark.parametrize(("image", "kernel"), [((7, 9), "transpose"), ((2, 3), "copy_strided")])
def test_a_permuted_input_is_copied_by_our_kernel(fn, image, kernel):
    x = randn(2, 96, *image).permute(0, 2, 3, 1)
    assert kernels(fn, x)[0] == kernel
    assert fn(x).is_contiguous() and torch.equal(fn(x), fn(x.contiguous()))


@both_norms
@pytest.mark.parametrize(
    ("shape", "dtype"), [((6, 8), torch.float32), ((8,), torch.bfloat16), ((6, 8), torch.bfloat16)]
)
def test_a_residual_is_added_as_torch_would(name, shape, dtype, device):
    tensors = [randn(6, 8, dtype=torch.bfloat16, device=device), randn(*shape, dtype=dtype, device=device)]
    ours = functools.partial(getattr(po, f"add_{name}"), normalized_shape=8, eps=1e-5)
    assert_accurate(
        ours, functools.partial(references.add_norm, centres=name == "layer_norm"), tensors, units=2
    )


@pytest.mark.parametrize("result", [0, 1])
@pytest.mark.parametrize("learns", [0, 1])
def test_one_result_and_one_operand_of_a_residual_norm(result, learns, device):
    tensors = [randn(6, 8, device=device), randn(6, 8, device=device)]
    leaf, seed = tensors[learns].requires_grad_(), randn(6, 8, device=device)
    got, want = (
        torch.autograd.grad(outputs[result], leaf, seed)
        for outputs in (po.add_layer_norm(*tensors, 8), references.add_norm(*tensors))
    )
    torch.testing.assert_close(got, want)


@both_norms
def test_empty_tensors(name, device):
    for shape in [(0, 4, 3), (2, 4, 0)]:
        tensors = [randn(*shape, device=device), randn(4, device=device)]
        (y, dx, dweight), _ = outputs_and_gradients(lambda x, w: getattr(po, name)(x, 4, w, dim=1), tensors)
        assert y.shape == dx.shape == shape and not dweight.any()


@both_norms
def test_a_bad_axis_is_named(name, device):
    norm, x = getattr(po, name), randn(2, 4, 3, device=device)
    with pytest.raises(IndexError, match=f"{name}: dim must be in"):
        norm(x, 4, dim=3)
    for shape in (3, (4, 3, 1), ()):
        with pytest.raises(RuntimeError, match=f"{name}: normalized_shape must be the sizes from dim 1"):
            norm(x, shape, dim=1)
    with pytest.raises(RuntimeError, match=rf"{name}: weight must have shape \[4\]"):
        norm(x, 4, x[0, 0], dim=1)


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.loss, self.weight = (
            po.nn.RMSNorm(6),
            po.nn.CrossEntropyLoss(),
            torch.nn.Parameter(torch.randn(6, 6)),
        )

    def forward(self, x, target):
        y, total = po.add_rms_norm(x, self.norm(x), [6])
        y, total = po.add_layer_norm(po.gated_linear(y, self.weight, self.weight.t()), total, [6])
        return self.loss(po.layer_norm(y, [4], dim=1) + po.rms_norm(total, [4], dim=-2), target)


@pytest.mark.parametrize(
    "capture",
    [
        pytest.param(lambda model, inputs: torch.jit.script(model), marks=needs_torchscript, id="script"),
        pytest.param(
            lambda model, inputs: torch.jit.trace(model, inputs), marks=needs_torchscript, id="trace"
        ),
        pytest.param(lambda model, inputs: torch.fx.symbolic_trace(model), id="fx"),
        pytest.param(lambda model, inputs: torch.export.export(model, inputs).module(), id="export"),
    ],
)
def test_a_model_of_these_ops_is_captured(capture, device):
    model, target = Block().to(device), torch.randint(4, (3, 6), device=device)
    first, second = (randn(3, 4, 6, device=device) for _ in range(2))
    torch.testing.assert_close(capture(model, (first, target))(second, target), model(second, target))
