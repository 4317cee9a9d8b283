"""Generated shapes, strides, offsets, dtypes, options, cards and plans, against float64."""

import functools
import math

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import paddle_ops as po

from support import paths, references
from support.accuracy import assert_same_as_torch, outputs_and_gradients, worst_element_error
from support.launches import plan_rank, poisoned
from support.tensors import FLOATS, randn

FEW_ELEMENTS, UNITS = 32, 4
dtypes = st.sampled_from(FLOATS)


def generated(test):
    """Seeded, so that every run tries the same examples."""
    ignored = [HealthCheck.function_scoped_fixture, HealthCheck.too_slow, HealthCheck.differing_executors]
    options = {"derandomize": True, "database": None, "deadline": None, "suppress_health_check": ignored}
    return settings(max_examples=300 if torch.cuda.is_available() else 50, **options)(
        given(data=st.data())(test)
    )


def sizes(largest):
    """As many small ones as large ones, and many near a power of two."""
    near_power = st.builds(
        lambda power, off: 2**power + off, st.integers(0, largest.bit_length() - 1), st.integers(-1, 1)
    )
    spread = st.floats(0, math.log2(largest)).map(lambda power: round(2**power))
    return (near_power | spread).map(lambda size: min(max(size, 1), largest))


@st.composite
def laid_out(draw, values):
    """The values at any offset, with their axes in any order, and gaps that hold NaN or zeros."""
    if draw(st.booleans()):
        return values
    strides, span, offset = [0] * values.dim(), draw(st.sampled_from([1, 1, 2])), draw(st.integers(0, 9))
    for axis in draw(st.permutations(range(values.dim()))):
        strides[axis], span = span, span * max(values.shape[axis], 1) + draw(st.sampled_from([0, 0, 1, 8]))
    filler = torch.nan if values.is_floating_point() else 0
    view = torch.full((offset + span,), filler, device=values.device).to(values.dtype)
    return view.as_strided(values.shape, strides, offset).copy_(values)


def operand(data, *shape, optional=False, **options):
    return None if optional and data.draw(st.booleans()) else data.draw(laid_out(randn(*shape, **options)))


def check(data, ours, formula, tensors, eps=None):
    """The accuracy rule. A result of a few elements, or of zeros, is held to the size of all results."""
    stock, seeds = outputs_and_gradients(formula, tensors)
    exact, _ = outputs_and_gradients(formula, [None if t is None else t.double() for t in tensors], seeds)
    seeds = [data.draw(laid_out(seed)) for seed in seeds]
    card, rank = data.draw(st.sampled_from(paths.CARDS)), data.draw(st.just(0) | st.integers(0, 50))
    with card.planned(), plan_rank(rank), poisoned():
        results, _ = outputs_and_gradients(ours, tensors, seeds)

    whole = math.hypot(*(result.norm().item() for result in exact))
    unit = max(eps or torch.finfo(tensors[0].dtype).eps, 1e-13)
    for index, (got, theirs, want) in enumerate(zip(results, stock, exact, strict=True)):
        assert (got.shape, got.dtype) == (theirs.shape, theirs.dtype)
        size = want.norm().item() if want.numel() >= FEW_ELEMENTS and want.any() else whole
        assert (got - want).norm() <= 2 * (theirs - want).norm() + UNITS * unit * size, f"result {index}"
        worst, stocks_worst = (
            worst_element_error(each, want, want.new_tensor(size)) for each in (got, theirs)
        )
        assert worst <= 4 * stocks_worst + 2 * UNITS * unit, f"an element of result {index}"


def start(data, device):
    torch.manual_seed(data.draw(st.integers(0, 1000)))
    return {"dtype": data.draw(dtypes), "device": device}


def draw_shape(data, axes, most_elements):
    shape = []
    for _ in range(axes):
        shape.append(data.draw(sizes(max(1, most_elements // math.prod(shape)))))
    return data.draw(st.permutations(shape))


def most_elements(device):
    return 1 << (21 if device == "cuda" else 14)


@generated
def test_softmax(device, data):
    like = start(data, device)
    shape = draw_shape(data, data.draw(st.integers(1, 4)), most_elements(device))
    options = {"dim": data.draw(st.integers(-len(shape), len(shape) - 1)), "log": data.draw(st.booleans())}
    options["widens"] = like["dtype"].itemsize == 2 and data.draw(st.booleans())
    x = operand(data, *shape, shift=data.draw(st.sampled_from([0, 20])), **like)
    check(data, *(functools.partial(fn, **options) for fn in paths.FUNCTIONS["softmax"]), [x])


@generated
def test_layer_norm(device, data):
    like = start(data, device)
    shape = draw_shape(data, data.draw(st.integers(1, 3)), most_elements(device))
    x = operand(data, *shape, shift=data.draw(st.sampled_from([0, 3])), **like)
    if like["dtype"].itemsize == 2 and data.draw(st.booleans()):
        like["dtype"] = torch.float32
    parameters = [operand(data, shape[-1], optional=True, **like) for _ in range(2)]
    # With a small eps, the gradient of a few columns is all cancellation.
    eps = 0.5 if shape[-1] < 8 else data.draw(st.sampled_from([1e-5, 0.5]))
    # On the CPU, layer_norm is torch's own, and Paddle's form is the one that runs the reference.
    ours = paths.layer_norm if device == "cuda" else lambda *args, eps: po.layer_norm_forward(*args, eps)[0]
    check(data, *(functools.partial(fn, eps=eps) for fn in (ours, references.layer_norm)), [x, *parameters])


@generated
def test_fc(device, data):
    like = start(data, device)
    m, k, n = (data.draw(sizes(1100 if device == "cuda" else 70)) for _ in range(3))
    layout, activation = (
        data.draw(st.sampled_from(["NK", "KN"])),
        data.draw(st.sampled_from(list(references.ACTIVATIONS))),
    )
    x = operand(data, *data.draw(st.sampled_from([(m, k), (2, m, k)])), **like)
    weight = operand(data, *((n, k) if layout == "NK" else (k, n)), scale=k**-0.5, **like)
    bias = operand(data, n, optional=True, **like)
    if activation == "relu":  # whole numbers, so that rounding carries no sum across the kink
        x, weight, bias = x.sign(), weight.sign(), None if bias is None else bias.round()
    options = {"layout": layout, "activation": activation}
    check(data, *(functools.partial(fn, **options) for fn in paths.FUNCTIONS["fc"]), [x, weight, bias])


@generated
def test_gru(device, data):
    like = start(data, device)
    steps = data.draw(st.integers(1, 10))
    batch, size, hidden = (data.draw(sizes(300 if device == "cuda" else 20)) for _ in range(3))
    options = {name: data.draw(st.booleans()) for name in ("reverse", "batch_first", "reset_after")}
    options["activation"] = data.draw(st.sampled_from(["tanh", "sigmoid", "identity"]))
    leading = (batch, steps) if options["batch_first"] else (steps, batch)
    if data.draw(st.booleans()):
        options["lengths"] = data.draw(laid_out(torch.randint(steps + 1, (batch,), device=device)))
    if data.draw(st.booleans()):
        options["resets"] = data.draw(laid_out(torch.rand(leading, device=device) < 0.3))
    tensors = [operand(data, *leading, size, **like), operand(data, batch, hidden, optional=True, **like)]
    for shape in paths.gru_shapes(steps, batch, size, hidden)[2:]:
        tensors.append(
            operand(data, *shape, optional=len(shape) == 1, scale=max(shape[-1], 4) ** -0.5, **like)
        )
    tf32 = device == "cuda" and like["dtype"] == torch.float32 and data.draw(st.booleans())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.backends.cudnn, "allow_tf32", tf32)
        functions = (functools.partial(fn, **options) for fn in (po.gru, references.gru))
        check(data, *functions, tensors, paths.TF32_EPS if tf32 else None)


@pytest.mark.gpu
@generated
def test_cast(data):
    torch.manual_seed(data.draw(st.integers(0, 1000)))
    source, target = (data.draw(st.sampled_from(paths.CAST_TYPES)) for _ in range(2))
    shape = draw_shape(data, data.draw(st.integers(1, 5)), 1 << 18)
    x = data.draw(laid_out(randn(*shape, scale=30).abs().to(source)))
    assert_same_as_torch(x[None].expand(3, *shape) if data.draw(st.booleans()) else x, target)
