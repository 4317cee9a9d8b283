"""The ways in which one op goes wrong, each tried on every strategy of that op."""

import dataclasses
import functools
import math
import subprocess
import sys

import pytest
import torch

import paddle_ops as po

from support import references
from support.accuracy import outputs_and_gradients, relative_error
from support.paths import (
    CARDS,
    every_strategy,
    for_each_strategy,
    gru_paths,
    layer_norm_paths,
    over,
    targets_for,
    uneven_lengths,
)

pytestmark = pytest.mark.gpu
INF, NAN = math.inf, math.nan


def paths_of(op, dtype=None, **options):
    return [
        path
        for path in every_strategy()
        if path.op == op and dtype in (None, path.dtype) and options.items() <= path.options.items()
    ]


def filled(path, value):
    return [torch.full(shape, value, dtype=path.dtype, device="cuda") for shape in path.shapes]


@over(paths_of("softmax"))
def test_partly_masked_rows(path):
    length = path.shapes[0][1]
    for start in (0, length // 2 - 1, length - 2):
        [x] = filled(path, -INF)
        x[:, start : start + 2] = 0
        (y, dx), _ = outputs_and_gradients(path.ours, [x], [torch.ones_like(x)])
        assert torch.equal(y, (x == 0).to(y) / 2)
        assert not dx.any()


@over(paths_of("softmax"))
def test_rows_of_nan_and_large_logits(path):
    for first, last, expected in [(-INF, -INF, NAN), (-INF, NAN, NAN), (1e8, 1e8, 0.5), (-1000, -1000, 0.5)]:
        [x], [want] = filled(path, -INF), filled(path, expected * 0)
        x[:, 0], x[:, -1] = first, last
        want[:, [0, -1]] = expected
        x[1], want[1] = -INF, 0  # an ordinary row among them
        x[1, 1], want[1, 1] = 0, 1
        torch.testing.assert_close(path.ours(x), want, equal_nan=True)
        torch.testing.assert_close(path.ours(x, log=True), want.log(), equal_nan=True)


@over(paths_of("softmax"))
def test_log_softmax(path):
    path.oracle(path.make_inputs(), log=True).check(functools.partial(path.ours, log=True))


def repeating(path, pattern):
    rows, width = path.shapes[0]
    period = torch.tensor(pattern, dtype=path.dtype, device="cuda")
    return period.repeat(rows, width // len(pattern) + 1)[:, :width]


@over(paths_of("layer_norm", torch.float32))
@pytest.mark.parametrize(
    "pattern", [[40000, 40001, 40002, 40003], [99, 101]], ids=["cancellation", "padding"]
)
def test_rows_far_from_zero(path, pattern):
    """The mean is rounded to float32, and nothing more may be lost."""
    x = repeating(path, pattern)
    y, allowed = path.ours(x), torch.finfo(x.dtype).eps * pattern[0] + 1e-6
    assert (y - path.formula(x.double())).abs().max() < allowed
    torch.testing.assert_close(y.var(-1, correction=0), x.new_ones(len(x)), rtol=1e-4, atol=0)


@over(for_each_strategy(layer_norm_paths(torch.float16)))
def test_squares_that_overflow_float16(path):
    x = repeating(path, [60000, -60000])
    torch.testing.assert_close(path.ours(x), path.formula(x.double()).half())


@over(paths_of("layer_norm"))
def test_only_a_weight_or_only_a_bias(path):
    x, weight, bias = path.make_inputs()
    for tensors in ([x, weight, None], [x, None, bias], [x, None, None]):
        path.oracle(tensors).check(path.ours)


@over(paths_of("layer_norm") + paths_of("channel_norm"))
def test_rms_norm(path):
    x, weight, _ = path.make_inputs()
    for tensors in ([x + 1, weight], [x]):
        path.oracle(tensors, centres=False).check(functools.partial(path.ours, centres=False))


@over(paths_of("channel_norm", torch.float32))
def test_channels_far_from_zero(path):
    x = path.make_inputs()[0] + 40000
    y = path.ours(x)
    assert (y - path.formula(x.double())).abs().max() < 4 * torch.finfo(x.dtype).eps * 40000 / x.std(1).min()


@over(paths_of("add_norm"))
def test_a_gradient_on_the_sum_alone_reaches_both_inputs_exactly(path):
    x, residual, weight, *_ = path.make_inputs()
    for centres in (False, True):
        fn = functools.partial(path.ours, centres=centres)
        (_, total, dx, dresidual, _), _ = outputs_and_gradients(fn, [x, residual, weight], [x * 0, x * 0 + 1])
        assert torch.equal(total, x + residual)
        assert (dx == 1).all() and (dresidual == 1).all()


@over(paths_of("cross_entropy", torch.float32))
@pytest.mark.parametrize("value", [0, 1e8, -1e8])
@pytest.mark.parametrize("smoothing", [0, 0.5])
def test_the_loss_of_equal_logits(path, value, smoothing):
    [x] = filled(path, value)
    target = torch.zeros_like(targets_for(x))
    fn = functools.partial(po.cross_entropy, target=target, reduction="none", label_smoothing=smoothing)
    (loss, grad), _ = outputs_and_gradients(fn, [x], [torch.ones_like(x[:, 0])])
    torch.testing.assert_close(loss, torch.full_like(loss, math.log(x.shape[1])), rtol=1e-6, atol=0)
    want = torch.full_like(x, (1 - smoothing) / x.shape[1])
    want[:, 0] -= 1 - smoothing
    torch.testing.assert_close(grad, want, rtol=1e-5, atol=0)


@over(paths_of("cross_entropy"))
@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
def test_masked_logits_and_ignored_targets_are_as_in_torch(path, reduction):
    [x] = path.make_inputs()
    masked = x.clone()
    masked[:, :-2] = -INF
    last = torch.full_like(targets_for(x), x.shape[1] - 1)
    for logits, target, smoothing in [(masked, last, 0), (masked, last, 0.1), (x, last * 0 - 100, 0.1)]:
        options = {"target": target, "reduction": reduction, "label_smoothing": smoothing}
        want, seeds = outputs_and_gradients(functools.partial(references.cross_entropy, **options), [logits])
        got, _ = outputs_and_gradients(functools.partial(po.cross_entropy, **options), [logits], seeds)
        torch.testing.assert_close(got, want, equal_nan=True)


BAD_LABEL = """
import torch, paddle_ops as po
logits = torch.randn({shape}, device="cuda")
target = torch.zeros_like(logits[:, 0], dtype=torch.int64)
target[-1] = {label}
print("the loss is", po.{op}({operands}, target, reduction="{reduction}").sum().item())
"""


@pytest.mark.parametrize(
    ("op", "shape", "label", "reduction"),
    [
        ("cross_entropy", (300, 10), -1, "mean"),
        ("cross_entropy", (3, 50257), 50257, "none"),
        ("cross_entropy", (2, 19, 600), 1 << 32, "sum"),
        ("linear_cross_entropy", (300, 10), 10, "mean"),
    ],
)
def test_a_label_outside_the_classes_stops_the_run(op, shape, label, reduction):
    """In a process of its own, since a failed assertion ends its use of the card."""
    operands = "logits" if op == "cross_entropy" else "logits, logits[:10]"
    script = BAD_LABEL.format(op=op, operands=operands, shape=shape, label=label, reduction=reduction)
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode and "the loss is" not in result.stdout
    assert f"the label {label}, but has {shape[1]} classes" in result.stdout + result.stderr


@over(paths_of("gated"))
@pytest.mark.parametrize("activation", references.ACTIVATIONS)
def test_each_gate_with_one_bias(path, activation):
    x, gate, up, _, bias = path.make_inputs()
    tensors, fn = [x, gate, up, None, bias], functools.partial(path.ours, activation=activation)
    path.oracle(tensors, activation=activation).check(fn)
    assert torch.equal(fn(*tensors), outputs_and_gradients(fn, tensors)[0][0]), "keeping the sums changed it"


@over(paths_of("fc"))
def test_which_gelu(path):
    """2.75 is exact in every type, and there the two differ by 6%."""
    x, weight, bias = filled(path, 1)
    x[:, 1:], bias[:] = 0, -3.75
    for activation, expected in [("gelu", -0.00819435), ("gelu_tanh", -0.00772314)]:
        y = path.ours(x, weight, bias, activation=activation)
        torch.testing.assert_close(
            y, torch.full_like(y, expected), rtol=1e-4 + 2 * torch.finfo(y.dtype).eps, atol=0
        )


@over(paths_of("fc"))
def test_relu_keeps_nan(path):
    x, weight, bias = filled(path, 1)
    x[:, 2:], x[0, 0] = 0, NAN
    y = path.ours(x, weight, bias, activation="relu")
    assert y[0].isnan().all()
    assert (y[1:] == 3).all()


HARDWARE_TANH_EPS = 1.1e-5  # which serves where the recurrent weights are rounded to TF32's 11 bits


@over([path for path in paths_of("gru") if not path.options.get("masked")])
def test_gate_conventions(path):
    hidden = path.shapes[1][1]
    eps = (
        HARDWARE_TANH_EPS
        if path.tf32 and path.strategies[0].startswith("mma")
        else torch.finfo(path.dtype).eps
    )
    for gate, expected in [
        (1, 0.731059),
        (2, 0.880797 if path.options.get("reset_after", True) else 0.952574),
    ]:
        x, hx, weight_ih, weight_hh, bias_ih, bias_hh = filled(path, 0)
        bias_hh.view(3, hidden)[gate] = 1
        weight_hh[2 * hidden :].fill_diagonal_(gate == 2)
        first = path.ours(x, hx + 1, weight_ih, weight_hh, bias_ih, bias_hh)[0][0]
        torch.testing.assert_close(first, torch.full_like(first, expected), rtol=1e-6 + eps, atol=0)


@over(paths_of("gru", masked=True))
@pytest.mark.parametrize("reverse", [False, True])
def test_padding_reaches_nothing(path, reverse):
    x, hx, *parameters = path.make_inputs()
    lengths = uneven_lengths(x)
    padding = torch.arange(len(x), device="cuda")[:, None] >= lengths
    x[padding] = NAN
    run = functools.partial(path.ours, lengths=lengths, reverse=reverse)
    path.oracle([x, hx, *parameters], lengths=lengths, reverse=reverse).check(run, path.eps)
    (output, h_n, dx, *_), _ = outputs_and_gradients(run, [x, hx, *parameters])
    assert torch.equal(h_n[lengths == 0], hx[lengths == 0])
    assert not output[padding].any()
    assert not dx[padding].any()


@pytest.mark.parametrize("steps", [1, 4])
@pytest.mark.parametrize("hidden", [5, 13, 201])
def test_an_infinite_input_saturates_the_gates_of_a_padded_layer(steps, hidden):
    """As the logarithm of a silent frame does. The units that pad a layer must not turn it into NaN."""
    ours, stock = (namespace.GRU(7, hidden, bidirectional=True) for namespace in (po.nn, torch.nn))
    stock.load_state_dict(ours.state_dict())
    x = torch.randn(steps, 50, 7)
    x[0, ::3, 2] = -INF
    torch.testing.assert_close(ours.cuda()(x.cuda()), stock(x), check_device=False)


@over([path for cell in ("gru", "lstm") for path in paths_of(cell) if not path.options.get("masked")])
def test_a_nan_in_weight_hh_shows_without_an_initial_state(path):
    x, *_, weight_ih, weight_hh, bias_ih, bias_hh = path.make_inputs()
    weight_hh[1, 2] = NAN
    options = {name: value for name, value in path.options.items() if name != "masked"}
    got, want = (
        getattr(namespace, path.op)(x, None, weight_ih, weight_hh, bias_ih, bias_hh, **options)[0].isnan()
        for namespace in (po, references)
    )
    assert want[0].any() and torch.equal(got, want)


@over([path for cell in ("gru", "lstm", "rnn") for path in paths_of(cell, masked=True)])
def test_no_gradient_crosses_a_reset(path):
    x, *others = path.make_inputs()
    steps, batch = (torch.arange(size, device="cuda") for size in x.shape[:2])
    reset_steps = batch % len(x)
    lengths, resets = torch.full_like(batch, len(x)), steps[:, None] == reset_steps
    _, *finals = path.ours(x.requires_grad_(), *others, lengths=lengths, resets=resets)
    sum(final.sum() for final in finals).backward()
    assert torch.equal(x.grad.any(-1), steps[:, None] >= reset_steps)


@over(paths_of("gru"))
def test_backward_twice_from_h_n_alone_with_frozen_weights(path):
    tensors = path.make_inputs()
    _, (seed, state_seed) = outputs_and_gradients(path.ours, tensors)
    want, _ = outputs_and_gradients(path.ours, tensors, [torch.zeros_like(seed), state_seed])
    _, h_n = path.ours(tensors[0].requires_grad_(), tensors[1].requires_grad_(), *tensors[2:])
    for retain_graph in (True, True, False):
        got = torch.autograd.grad(h_n, tensors[:2], state_seed, retain_graph=retain_graph)
        assert all(map(torch.equal, got, want[2:4]))
        assert got[0].count_nonzero()


LONG = gru_paths(torch.float32, [(65_536, 1, 4, 8), (65_536, 1, 4, 40)], CARDS[:1], [False])


@over(
    for_each_strategy(
        dataclasses.replace(p, strategies=p.strategies[:1]) for p in LONG if p.options["reset_after"]
    )
)
def test_more_steps_than_cudnn_allows(path):
    x, hx, *parameters = filled(path, 0)
    parameters[2].view(3, -1)[2] = 1
    expected = math.tanh(1) * (1 - 0.5 ** torch.arange(1, len(x) + 1, device="cuda").double())
    output, _ = path.ours(x, hx, *parameters)
    expected = expected[:, None, None].expand_as(output)
    torch.testing.assert_close(output, expected.float())
    assert relative_error(output, expected) < 1e-6
    assert relative_error(output[-1], expected[-1]) < 1e-6
