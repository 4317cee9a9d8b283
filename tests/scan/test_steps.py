"""Steps that `scan` fuses give the loop's results and gradients."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import paddle_ops as po
from benchmarks.scan import attentional_gru, layer_normed_lstm, light_gru

from support.launches import called_operators
from support.steps import (
    STEPS,
    assert_like_the_loop,
    fused,
    independent_rnn,
    loop,
    other_spellings,
    peephole_lstm,
    random_step,
    results_of,
    rollout,
)

LENGTHS = [6, 0, 1, 4, 6]


@pytest.mark.parametrize("cell", STEPS)
def test_real_cells(computing_device, cell):
    assert_like_the_loop(cell, (6, 5, 12), computing_device)


@pytest.mark.parametrize("seed", range(24))
def test_random_steps(computing_device, seed):
    options = [{}, {"reverse": True}, {"lengths": LENGTHS, "reverse": seed % 2 == 0}][seed % 3]
    cell = random_step(seed)
    if any(x.shape[1:2] != (5,) for x in cell(lambda *shape, **_: torch.empty(shape), 6, 5, 7)[2]):
        options.pop("lengths", None)
    assert_like_the_loop(cell, (6, 5, 7 + seed % 2), computing_device, **options)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("cell", [rollout, peephole_lstm, layer_normed_lstm])
def test_lengths_at_an_odd_size(computing_device, cell, reverse):
    assert_like_the_loop(cell, (6, 5, 7), computing_device, lengths=LENGTHS, reverse=reverse)


@pytest.mark.parametrize("options", [{}, {"reverse": True, "lengths": LENGTHS}, {"lengths": LENGTHS}])
def test_a_first_step_that_changes_the_states_dtype(computing_device, options):
    def from_float32(make, *sizes):
        step, init, xs = independent_rnn(make, *sizes)
        return step, init.detach().float(), xs

    assert_like_the_loop(from_float32, (6, 5, 12), computing_device, **options)


def test_the_gru_cell_that_torch_runs_on_a_gpu(kernel_device):
    def cell(make, steps, batch, units):
        weight = make(units, 3 * units)

        def step(h, x):
            return (torch.ops.aten._thnn_fused_gru_cell(x, h @ weight, h)[0],) * 2

        return step, make(batch, units), make(steps, batch, 3 * units)

    assert po.debug.scan_sources(results_of, fused, cell, (6, 5, 12), kernel_device, torch.float32)


def test_the_chunks_of_an_input_get_their_gradient_in_one_pass(kernel_device):
    names = called_operators(results_of, fused, attentional_gru, (6, 5, 12), kernel_device, torch.float32)
    assert "paddle_ops::_scan_forward" in names
    assert "aten::slice_backward" not in names


def test_steps_along_another_dim(computing_device):
    def batch_first(make, *sizes):
        step, init, xs = light_gru(make, *sizes)
        return step, init, xs.transpose(0, 1)

    assert_like_the_loop(batch_first, (6, 5, 12), computing_device, dim=1)


@pytest.mark.parametrize("sizes", [(2, 1, 12), (6, 5, 1), (3, 12, 12)])
@pytest.mark.parametrize("cell", [attentional_gru, other_spellings])
def test_sizes_that_could_be_mistaken_for_each_other(computing_device, cell, sizes):
    assert_like_the_loop(cell, sizes, computing_device)


@pytest.mark.parametrize("cell", [light_gru, rollout, layer_normed_lstm])
def test_autocast(computing_device, cell):
    def under_autocast(run):
        return torch.autocast(computing_device, torch.bfloat16)(run)

    assert_like_the_loop(
        cell, (6, 64, 32), computing_device, torch.float32, under_autocast(fused), under_autocast(loop)
    )


@pytest.mark.parametrize("cell", [light_gru, rollout])
def test_checkpoint(computing_device, cell):
    def run(*arguments):
        return checkpoint(fused, *arguments, use_reentrant=False)

    assert_like_the_loop(cell, (6, 5, 12), computing_device, run=run)


@pytest.mark.parametrize(
    ("cell", "backend"),
    [
        (light_gru, "aot_eager"),
        (peephole_lstm, "aot_eager"),
        pytest.param(rollout, "inductor", marks=pytest.mark.gpu),
    ],
)
def test_a_whole_graph_compiles(computing_device, cell, backend):
    torch.compiler.reset()
    compiled = torch.compile(lambda *arguments: po.scan(*arguments), fullgraph=True, backend=backend)
    assert po.debug.scan_sources(assert_like_the_loop, cell, (6, 5, 12), computing_device, run=compiled)


def test_second_derivatives(computing_device):
    def with_gradient(run):
        def differentiated(step, init, xs):
            return torch.autograd.grad(run(step, init, xs)[1][0].square().sum(), xs, create_graph=True)

        return differentiated

    assert_like_the_loop(
        peephole_lstm, (4, 5, 12), computing_device, run=with_gradient(fused), stock=with_gradient(loop)
    )


def test_a_second_backward_pass_and_writes_in_place(computing_device):
    def run(scan):
        def twice(step, init, xs):
            xs = xs.clone()
            state, (hs, cs) = scan(step, init, xs)
            xs.zero_(), hs.mul_(2), cs.add_(1)
            return state, hs, cs, torch.autograd.grad(cs.sum(), init, retain_graph=True)

        return twice

    assert_like_the_loop(peephole_lstm, (4, 5, 12), computing_device, run=run(fused), stock=run(loop))


def test_other_lengths_and_batches_share_their_source_and_their_trace(kernel_device):
    torch.compiler.reset()
    frames = torch._dynamo.utils.counters["stats"]
    before, sources = frames["unique_graphs"], set()
    for steps in range(3, 12):
        sizes = (steps, steps + 20, 16)
        sources |= {*po.debug.scan_sources(results_of, fused, light_gru, sizes, kernel_device, torch.float32)}
    assert len(sources) == 1
    assert frames["unique_graphs"] - before <= 2
