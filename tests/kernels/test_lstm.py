"""The LSTM and the plain RNN, where they differ from the GRU."""

import copy
import functools
import math

import pytest
import torch

import paddle_ops as po

from support import references
from support.accuracy import Oracle, outputs_and_gradients, relative_error
from support.launches import capabilities, kernels, poisoned
from support.modules import twins
from support.paths import (
    CARDS,
    CELLS,
    FUNCTIONS,
    TF32_EPS,
    every_strategy,
    for_each_strategy,
    over,
    recurrent_paths,
    step_paths,
    uneven_lengths,
)
from support.tensors import FLOATS, floats, randn, views_of

LSTM_PATHS = [path for path in every_strategy() if path.op == "lstm"]
MASKED_PATHS = [
    path for path in every_strategy() if path.op in ("lstm", "rnn") and path.options.get("masked")
]
SIZES = [(70, 3), (37, 8), (9, 32), (7, 33), (700, 100), (1, 256), (150, 200), (45, 520), (3, 1024)]


def of_many_sizes(dtype):
    """A path for each strategy that each size has."""
    for batch, hidden in SIZES:
        paths = recurrent_paths(dtype, [(11, batch, 10, hidden)], CARDS[:1], [True], CELLS[2:])
        yield from for_each_strategy(paths)


@pytest.mark.gpu
@over([path for dtype in (torch.float32, torch.float16) for path in of_many_sizes(dtype)])
def test_each_strategy_at_many_sizes(path):
    path.oracle(path.make_inputs()).check(path.ours, path.eps)


@pytest.mark.gpu
@floats
@capabilities((9, 0), (8, 0), (7, 0), (6, 1))
@pytest.mark.parametrize("cell", ["lstm", "rnn"])
def test_on_every_card(tf32, cell, dtype, capability):
    for size in [
        (70, 33, 24, 20),
        (9, 1, 24, 256),
        (12 if dtype == torch.bfloat16 else 70, 16, 24, 768),
        (9, 600, 24, 300),
        (1, 333, 77, 101),
        (3, 1100, 200, 520),
    ]:
        path = next(recurrent_paths(dtype, [size], CARDS[:1], [False], [(cell, {})]))
        with po.debug.limit_capability(capability):
            path.oracle(path.make_inputs()).check(
                FUNCTIONS[cell][0], TF32_EPS if dtype == torch.float32 else None, str(size)
            )


@pytest.mark.gpu
@over([path for path in LSTM_PATHS if not path.options.get("masked")])
def test_zero_parameters_halve_c_at_each_step(path):
    x, h, c, *parameters = (torch.zeros(shape, dtype=path.dtype, device="cuda") for shape in path.shapes)
    output, _, c_n = path.ours(x, h, c + 1, *parameters)
    cs = 0.5 ** torch.arange(1, len(x) + 1, device="cuda")
    assert (c_n == cs[-1]).all()
    torch.testing.assert_close(output, (cs.tanh() / 2)[:, None, None].expand_as(output).to(output))


def test_gate_conventions(device):
    """The gates are input, forget, candidate and output."""
    bias, zeros = torch.tensor([1.0, 2, 3, 4], device=device), torch.zeros(4, 1, device=device)
    _, (h, c) = po.lstm(zeros[None, :1], (zeros[:1], zeros[:1] + 1), zeros, zeros, bias)
    i, f, _, o = bias.sigmoid().tolist()
    assert (c.item(), h.item()) == pytest.approx((f + i * math.tanh(3), o * math.tanh(f + i * math.tanh(3))))


@pytest.mark.gpu
@over(LSTM_PATHS)
def test_a_loss_on_c_n_alone(path):
    tensors = path.make_inputs()
    Oracle(lambda *args: path.formula(*args)[2], tensors, units=2).check(
        lambda *args: path.ours(*args)[2], path.eps
    )


@pytest.mark.gpu
@over(MASKED_PATHS)
def test_padding_reaches_nothing_and_no_steps_keep_the_states(path):
    x, *others = path.make_inputs()
    lengths = uneven_lengths(x)
    x[torch.arange(len(x), device="cuda")[:, None] >= lengths] = math.nan
    options = {"lengths": lengths} | ({"reverse": True} if path.op == "lstm" else {})
    run = functools.partial(path.ours, **options)
    path.oracle([x, *others], **options).check(run, path.eps)
    for final, initial in zip(run(x, *others)[1:], others, strict=False):
        assert torch.equal(final[lengths == 0], initial[lengths == 0])


@pytest.mark.gpu
@over([path for path in LSTM_PATHS if path.dtype == torch.bfloat16])
def test_float32_states_under_bfloat16_autocast(path):
    x, h, c, *parameters = path.make_inputs()
    run = torch.autocast("cuda", torch.bfloat16)(path.ours)

    def formula(x, h, c, *parameters):
        output, *states = path.formula(x, h.to(x.dtype), c.to(x.dtype), *parameters)
        return output, *(state.to(h.dtype) for state in states)

    Oracle(formula, [x, h.float(), c.float(), *parameters], units=2).check(run, torch.finfo(x.dtype).eps)
    parameters[3].view(4, -1)[:2] = torch.tensor([[-40], [40]])  # c takes nothing in, and keeps all
    c = torch.randn_like(c, dtype=torch.float32)
    with poisoned():
        c_n = run(x, h.float(), c, *parameters, **({"resets": None} if path.options.get("masked") else {}))[2]
    torch.testing.assert_close(c_n, c, rtol=1e-5, atol=1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("batch", "hidden", "layers"), [(1, 256, 1), (32, 128, 2), (64, 16, 1), (16, 768, 1)]
)
def test_a_forget_gate_near_1_over_2000_steps_is_within_twice_cudnns_error(
    tf32, dtype, batch, hidden, layers
):
    ours, stock = (module.to("cuda", dtype) for module in twins("LSTM", 64, hidden, layers))
    for module in (ours, stock):
        module.bias_hh_l0.data[: 2 * hidden] += torch.tensor([-4, 6], device="cuda").repeat_interleave(hidden)
    x, seed = randn(2000, batch, 64, dtype=dtype), randn(2000, batch, hidden, dtype=dtype)

    def results(module, x):
        output, (_, c_n) = module(x.requires_grad_())
        return output[-100:], c_n, *torch.autograd.grad(output, [x, module.weight_hh_l0], seed.to(x))

    exact = results(copy.deepcopy(stock).double(), x.double())
    for got, cudnns, want in zip(results(ours, x), results(stock, x), exact, strict=True):
        assert relative_error(got, want) <= 2 * relative_error(cudnns, want)


@pytest.mark.parametrize("has_states", [False, True])
@pytest.mark.parametrize(("hidden", "width"), [(13, 5), (128, 64)])
def test_projections_with_lengths_and_resets(device, has_states, hidden, width):
    shapes = [
        (9, 4, 6),
        (4, width),
        (4, hidden),
        (4 * hidden, 6),
        (4 * hidden, width),
        (4 * hidden,),
        (width, hidden),
    ]
    tensors = [
        randn(*shape, device=device, scale=1 if index < 3 else hidden**-0.5)
        for index, shape in enumerate(shapes)
    ]
    masks = {"lengths": torch.tensor([9, 0, 4, 1], device=device), "resets": tensors[0][..., 0] > 1}

    def run(function, x, h, c, weight_ih, weight_hh, bias, weight_hr):
        hx = (h, c) if has_states else None
        output, states = function(x, hx, weight_ih, weight_hh, None, bias, weight_hr, reverse=True, **masks)
        return output, *states

    Oracle(functools.partial(run, references.lstm), tensors, units=4).check(functools.partial(run, po.lstm))


@pytest.mark.gpu
def test_projections_go_to_cudnn_only_where_it_is_faster_and_can_take_the_call():
    lstm, long = po.nn.LSTM(8, 64, proj_size=16, device="cuda"), randn(100, 4, 8)
    assert kernels(lstm, long) and kernels(lstm, long[:2], lengths=[1, 2, 2, 2])
    assert not kernels(lstm, long[:2])
    lstm.eval()(long[:2])[0].sum().backward()
    assert lstm.weight_hr_l0.grad.any()


@pytest.mark.gpu
@floats
@pytest.mark.parametrize("name", ["LSTMCell", "RNNCell"])
def test_a_small_cell_is_one_launch(name, dtype):
    cell = getattr(po.nn, name)(100, 256, device="cuda", dtype=dtype)
    for batch in (1, 16):
        x = randn(batch, 100, dtype=dtype)
        assert len(kernels(cell, x, cell(x))) == 1


@pytest.mark.gpu
@over([path for dtype in FLOATS for path in step_paths(dtype)])
def test_a_single_step_takes_any_view(path):
    x, *others = path.make_inputs()
    for view in views_of(x):
        path.oracle([view, *others]).check(path.ours, path.eps, str(view.stride()))


@pytest.mark.gpu
@floats
@pytest.mark.parametrize(("batch", "size"), [(1, 13), (3, 16), (40, 61), (40, 64), (900, 256)])
def test_a_loop_over_a_batch_first_input_copies_no_step(batch, size, dtype):
    ours, stock = (cell.to("cuda", dtype) for cell in twins("LSTMCell", size, 64))
    inputs = randn(batch, 5, size, dtype=dtype)

    def loop(cell, inputs):
        state = None
        for x in inputs.unbind(1):
            state = cell(x, state)
        return state

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        launched = kernels(loop, ours, inputs)
    assert "aten::copy_" not in {event.name for event in profile.events()}
    assert launched and not any("copy" in name or "cast" in name for name in launched)
    tolerance = 16 * torch.finfo(dtype).eps
    torch.testing.assert_close(loop(ours, inputs), loop(stock, inputs), rtol=0, atol=tolerance)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["LSTM", "RNN"])
def test_more_steps_than_cudnn_allows_and_backward_in_eval(name):
    ours, stock = (module.eval() for module in twins(name, 4, 8))
    x = randn(70_000, 1, 4)
    got, seeds = outputs_and_gradients(lambda x: ours.cuda()(x)[0][-50:], [x])
    want, _ = outputs_and_gradients(lambda x: stock(x)[0][-50:], [x[-2000:].cpu()], [seeds[0].cpu()])
    torch.testing.assert_close([got[0], got[1][-2000:]], want, check_device=False)


@pytest.mark.parametrize(("steps", "batch", "size"), [(0, 3, 4), (3, 0, 4), (3, 2, 0)])
def test_empty(device, steps, batch, size):
    shapes = [(steps, batch, size), (batch, 40), (batch, 40), (160, size), (160, 40), (160,), (160,)]
    ours, formula = FUNCTIONS["lstm"]
    Oracle(formula, [randn(*shape, device=device, scale=0.2) for shape in shapes], units=2).check(ours)


@pytest.mark.parametrize("name", ["LSTM", "RNN"])
def test_a_stack_compiles_once_for_any_length_and_batch(name, kernel_device):
    torch.compiler.reset()
    module = getattr(po.nn, name)(6, 40, 3, device=kernel_device)

    def run(x):
        return module(x, lengths=torch.arange(x.shape[1], device=x.device), resets=x[..., 0] > 1)[0]

    compiled = torch.compile(
        run, fullgraph=True, dynamic=True, backend="aot_eager" if kernel_device == "meta" else "inductor"
    )
    for index, shape in enumerate([(5, 3, 6), (200, 7, 6)]):
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            x = randn(*shape, device=kernel_device)
            want, seeds = outputs_and_gradients(run, [x])
            torch.testing.assert_close(outputs_and_gradients(compiled, [x], seeds)[0], want)


def test_bad_states_are_named(device):
    lstm, x, state = (
        po.nn.LSTM(4, 3, device=device),
        randn(5, 2, 4, device=device),
        randn(1, 2, 3, device=device),
    )
    with pytest.raises(TypeError, match=r"LSTM: hx must be a pair \(h, c\)"):
        lstm(x, state)
    with pytest.raises(RuntimeError, match=r"LSTM: cx must have shape \[1, 2, 3\]"):
        lstm(x, (state, state[:, :1]))
    with pytest.raises(RuntimeError, match=r"lstm: weight_hr must have shape \[3, 3\]"):
        po.lstm(x, None, *lstm.parameters(), state[0])
