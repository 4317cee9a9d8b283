"""Recurrent layers in float64, which have ways of their own to save launches and to fill the card."""

import pytest
import torch
from torch.nn.utils.rnn import pack_padded_sequence

import paddle_ops as po

from support.accuracy import assert_threads_equal_the_serial_run, outputs_and_gradients
from support.launches import kernels, plan_rank
from support.modules import every_layer, results, twins
from support.tensors import randn

pytestmark = pytest.mark.gpu
UNPADDED = [(2, 3, 8), (2, 5, 601), (2, 8, 601), (3, 901, 777)]


@every_layer
@pytest.mark.parametrize("layers", [1, 3])
@pytest.mark.parametrize("bidirectional", [False, True])
@pytest.mark.parametrize(("steps", "size", "hidden"), [*UNPADDED, (2, 5, 7), (2, 8, 9), (3, 601, 777)])
def test_a_few_steps_with_padding_and_without(name, layers, bidirectional, steps, size, hidden):
    ours, stock = (
        each.cuda().double() for each in twins(name, size, hidden, layers, bidirectional=bidirectional)
    )
    x = randn(steps, 3, size, dtype=torch.float64).requires_grad_()
    if (steps, size, hidden) in UNPADDED:
        assert "repack" not in kernels(results, ours, [x], x)
    for given in (lambda: x, lambda: pack_padded_sequence(x, [steps, steps, 1])):
        torch.testing.assert_close(*(results(module, [x], given()) for module in (ours, stock)))


@every_layer
@pytest.mark.parametrize("bidirectional", [False, True])
@pytest.mark.parametrize(("size", "hidden"), [(6, 2), (1, 10), (6, 10), (7, 102), (6, 338)])
def test_an_even_count_of_units_needs_no_padding(name, bidirectional, size, hidden):
    ours, stock = (each.cuda().double() for each in twins(name, size, hidden, 2, bidirectional=bidirectional))
    x = randn(9, 5, size, dtype=torch.float64).requires_grad_()
    for rank in range(6):
        with plan_rank(rank):
            assert "repack" not in kernels(results, ours, [x], x)
            torch.testing.assert_close(*(results(module, [x], x) for module in (ours, stock)))


@every_layer
@pytest.mark.parametrize(("steps", "hidden"), [(2, 521), (5, 520), (17, 520), (70, 521)])
def test_layers_overlap_stepwise(name, steps, hidden):
    ours, stock = (each.cuda().double() for each in twins(name, 6, hidden, 3))
    x = randn(steps, 5, 6, dtype=torch.float64).requires_grad_()
    with po.debug.limit_capability((6, 0)):
        for given in (lambda: x, lambda: pack_padded_sequence(x, [steps, steps, steps - 1, steps // 2, 1])):
            torch.testing.assert_close(*(results(module, [x], given()) for module in (ours, stock)))
        with torch.no_grad():
            torch.testing.assert_close(ours(x), stock(x))
            # In turn, a layer takes a GEMM for its input and one for each step. Chunks take more.
            assert kernels(ours, x).count("cublas_gemm") > 3 * (1 + steps)


@every_layer
@pytest.mark.parametrize("bidirectional", [False, True])
def test_many_rows_of_an_odd_count_of_features(name, bidirectional):
    ours, stock = (each.cuda().double() for each in twins(name, 7, 24, 2, bidirectional=bidirectional))
    x = randn(301, 67, 7, dtype=torch.float64).requires_grad_()
    for given in (lambda: x, lambda: pack_padded_sequence(x, [*range(301, 100, -3)])):
        torch.testing.assert_close(*(results(module, [x], given()) for module in (ours, stock)))


@every_layer
@pytest.mark.parametrize("steps", [2, 3])
def test_a_nan_among_the_recurrent_weights_shows_from_the_first_step(name, steps):
    modules = [each.cuda().double() for each in twins(name, 901, 777)]
    with torch.no_grad():
        for module in modules:
            module.weight_hh_l0[5, 3] = torch.nan
        x = randn(steps, 1, 901, dtype=torch.float64)
        torch.testing.assert_close(*(module(x) for module in modules), equal_nan=True)


@every_layer
@pytest.mark.parametrize(
    ("steps", "batch", "hidden", "bidirectional"),
    [(1, 600, 95, True), (3, 200, 95, True), (24, 40, 800, False)],
)
def test_gemms_on_side_streams_are_ordered_in_graphs_and_among_threads(
    name, steps, batch, hidden, bidirectional
):
    ours, stock = (each.cuda().double() for each in twins(name, 300, hidden, 2, bidirectional=bidirectional))
    x = randn(steps, batch, 300, dtype=torch.float64)
    leaf = x.clone().requires_grad_()
    torch.testing.assert_close(*(results(module, [leaf], leaf) for module in (ours, stock)))
    tensors = [x, *(parameter.detach() for parameter in ours.parameters())]

    def run(x, *parameters):
        options = (True, 2, 0.0, bidirectional, False, True, "tanh", "sigmoid")
        return torch.ops.paddle_ops._rnn_layers(
            ours.mode, x, None, None, parameters, *[None] * 3, batch, *options
        )

    _, seeds = outputs_and_gradients(run, tensors)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured, _ = outputs_and_gradients(run, tensors, seeds)
    x.normal_()
    graph.replay()
    assert all(map(torch.equal, captured, outputs_and_gradients(run, tensors, seeds)[0]))
    assert_threads_equal_the_serial_run(run, tensors, 512)
