"""The ways in which kernels of any kind go wrong, each tried on every strategy of every op."""

import itertools

import pytest
import torch

from support.accuracy import assert_threads_equal_the_serial_run, outputs_and_gradients
from support.paths import (
    CARDS,
    add_norm_paths,
    cast_paths,
    channel_norm_paths,
    cross_entropy_paths,
    every_strategy,
    fc_paths,
    for_each_strategy,
    gated_paths,
    group_norm_paths,
    layer_norm_paths,
    over,
    recurrent_paths,
    softmax_paths,
)
from support.tensors import in_wider_rows, misaligned, transposed

pytestmark = pytest.mark.gpu
on_every_strategy = over(every_strategy())


def with_gaps(tensor):
    return torch.stack([tensor, tensor * torch.nan], -1)[..., 0]


@on_every_strategy
@pytest.mark.parametrize("rearrange", [misaligned, with_gaps, transposed, in_wider_rows])
def test_each_operand_in_another_layout(path, rearrange):
    tensors = path.make_inputs()
    oracle = path.oracle(tensors)
    for index, tensor in enumerate(tensors):
        oracle.inputs = [*tensors[:index], rearrange(tensor), *tensors[index + 1 :]]
        oracle.check(path.ours, path.eps, f"operand {index}")
    oracle.inputs, oracle.seeds = tensors, list(map(rearrange, oracle.seeds))
    oracle.check(path.ours, path.eps, "incoming gradient")


@on_every_strategy
def test_expanded_gradients(path):
    """One row for all, and one number for all, which is what `sum` sends back."""
    tensors = path.make_inputs()
    outputs = outputs_and_gradients(path.ours, tensors)[1]
    for seeds in (
        [seed[:1].expand_as(seed) for seed in outputs],
        [x.new_ones(()).expand_as(x) for x in outputs],
    ):
        got, want = (outputs_and_gradients(path.ours, tensors, each)[0] for each in (seeds, dense(seeds)))
        assert all(map(torch.equal, got, want))
        assert got[0].count_nonzero()


def dense(tensors):
    return [tensor.clone(memory_format=torch.contiguous_format) for tensor in tensors]


@on_every_strategy
def test_equal_inputs_give_equal_bits_and_stay_unwritten(path):
    tensors = path.make_inputs()
    first, seeds = outputs_and_gradients(path.ours, tensors)
    copies = dense(tensors + seeds)
    runs = [outputs_and_gradients(path.ours, tensors, seeds)[0] for _ in range(20)]
    for result, *repeats in zip(first, *runs, strict=True):
        assert (torch.stack(repeats) == result).all()
    assert all(map(torch.equal, tensors + seeds, copies))


@on_every_strategy
def test_a_captured_graph_replays_on_new_values(path):
    tensors = path.make_inputs()
    _, seeds = outputs_and_gradients(path.ours, tensors)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured, _ = outputs_and_gradients(path.ours, tensors, seeds)
    for _ in range(2):
        for tensor, values in zip(tensors, path.make_inputs(), strict=True):
            tensor.copy_(values)
        graph.replay()
        assert all(map(torch.equal, captured, outputs_and_gradients(path.ours, tensors, seeds)[0]))


@on_every_strategy
def test_two_threads_on_two_streams(path):
    assert_threads_equal_the_serial_run(path.ours, path.make_inputs(), 512)


@on_every_strategy
@pytest.mark.parametrize("special", [torch.nan, torch.inf])
def test_a_special_value_spreads_as_in_torch(path, special):
    tensors = path.make_inputs()
    tensors[0].view(-1)[tensors[0].numel() // 2 // 2 * 2] = special
    got, want = (fn(*tensors) for fn in (path.ours, path.formula))
    got, want = (results if torch.is_tensor(results) else results[0] for results in (got, want))
    assert torch.equal(got.isfinite(), want.isfinite())
    assert got.count_nonzero()


def paths_with(rows):
    dtype, limits = torch.float32, {"row_counts": [rows], "most_elements": 1 << 25}
    fc_sizes = [(rows, 136, 1), (rows, 136, 8), (8, 136, rows), (1, 136, rows)]
    return itertools.chain(
        softmax_paths(dtype, **limits),
        layer_norm_paths(dtype, **limits),
        add_norm_paths(dtype, [rows], 1 << 23),
        channel_norm_paths(dtype, **limits),
        cross_entropy_paths(dtype, **limits),
        group_norm_paths(dtype, batches=[rows], most_elements=1 << 23),
        fc_paths(torch.bfloat16, fc_sizes),
        gated_paths(torch.bfloat16, [(rows, 136, 8), (8, 136, rows)]),
        recurrent_paths(torch.bfloat16, [(3, rows, 8, 40), (1, rows, 8, 8)], CARDS[:1], [False]),
        cast_paths(rows),
    )


@over([path for rows in (1025, 65_535, 65_536, 100_000) for path in for_each_strategy(paths_with(rows))])
def test_more_rows_than_a_grid_has_in_y(path):
    path.oracle(path.make_inputs()).check(path.ours, path.eps)
