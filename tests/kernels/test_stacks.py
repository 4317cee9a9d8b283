"""Stacks whose layers overlap, and packed input."""

import copy
import itertools

import pytest
import torch
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pack_sequence
from torch.utils._pytree import tree_leaves, tree_map

import paddle_ops as po

from support.accuracy import outputs_and_gradients, relative_error
from support.launches import capabilities, card, kernels, plan_rank
from support.modules import assert_close, every_layer, results, twins
from support.paths import over, stack_path
from support.tensors import randn


@pytest.mark.gpu
@over(
    [
        stack_path(dtype, mode, layout, hidden, drops, layers, rank, tf32=tf32)
        for mode, layout in itertools.product(
            ["GRU", "LSTM", "RNN_TANH"], ["plain", "masked", "batch_first", "packed"]
        )
        for dtype, hidden, layers, drops, rank, tf32 in [
            (torch.float32, 21, 4, True, 1, False),
            (torch.float32, 37, 4, True, 1, True),
            (torch.float16, 136, 2, False, 2, False),
            (torch.float16, 264, 2, True, 1, False),  # too deep for one launch
            (torch.bfloat16, 50, 3, True, 3, False),
            (torch.float64, 9, 3, True, 0, False),
            (torch.float64, 777, 3, True, 1, False),  # stepwise
        ]
    ]
)
def test_each_cell_and_layout_in_training_and_in_inference(path):
    tensors = path.make_inputs()
    oracle = path.oracle(tensors)
    oracle.check(path.ours, path.eps)
    trained = outputs_and_gradients(path.ours, tensors)[0]
    with torch.no_grad():  # where the layers share their arrays
        torch.testing.assert_close(path.ours(*tensors), tuple(trained[: len(oracle.seeds)]))


@pytest.mark.gpu
@every_layer
def test_a_stacks_parameter_gradients_share_a_launch(name, tf32):
    ours, stock = (module.cuda() for module in twins(name, 24, 48, 4))
    x = randn(300, 16, 24).requires_grad_()
    assert kernels(results, ours, [x], x).count("tall_products") == (card().capability >= 80)
    found = [tree_leaves(results(module, [x], x)) for module in (ours, stock)]
    wide = x.detach().double().requires_grad_()
    for got, want, exact in zip(*found, tree_leaves(results(stock.double(), [wide], wide)), strict=True):
        assert (
            relative_error(got, exact) < 2 * relative_error(want, exact) + torch.finfo(torch.float16).eps / 2
        )


@pytest.mark.gpu
@every_layer
@pytest.mark.parametrize("batch_first", [False, True])
def test_long_stacks_overlap_in_both_passes(name, batch_first):
    ours, stock = (module.cuda() for module in twins(name, 16, 64, 3, batch_first=batch_first))
    x = randn(*((4, 600) if batch_first else (600, 4)), 16).requires_grad_()
    launched = kernels(results, ours, [x], x)
    fewest_chunks = 2 if name == "RNN" else 3  # its short steps repay fewer launches
    for is_backward in (False, True):
        chunks = sum("persistent" in kernel and ("grad" in kernel) == is_backward for kernel in launched)
        assert chunks >= fewest_chunks * ours.num_layers
    for got, want in zip(*(tree_leaves(results(module, [x], x)) for module in (ours, stock)), strict=True):
        assert relative_error(got, want.double()) < 2e-5


@pytest.mark.gpu
@capabilities((9, 0), (6, 0))
def test_float32_states_pass_through_an_overlapped_stack(capability):
    lstm, x = po.nn.LSTM(5, 21, 3, device="cuda"), randn(30, 4, 5)
    tensors = [x, randn(3, 4, 21), randn(3, 4, 21)]

    def run(x, *states):
        return tree_leaves(lstm(x, states))

    want, seeds = outputs_and_gradients(run, tensors)
    with plan_rank(1), po.debug.limit_capability(capability):
        got, _ = outputs_and_gradients(torch.autocast("cuda", torch.bfloat16)(run), tensors, seeds)
    assert [result.dtype for result in got[:3]] == [torch.bfloat16, torch.float32, torch.float32]
    assert max(relative_error(a, b.double()) for a, b in zip(got, want, strict=True)) < 0.02


@pytest.mark.parametrize("probability", [0.25, 1.0])
def test_dropout_keeps_its_share_and_scales_it(device, probability):
    """Both layers pass their input on, so the output is the mask."""
    rnn = po.nn.RNN(50, 50, 2, "relu", bias=False, dropout=probability, device=device).requires_grad_(False)
    for name, weight in rnn.named_parameters():
        weight.copy_(torch.eye(50) * ("ih" in name))
    x = torch.ones(400, 5, 50, device=device, requires_grad=True)
    output, _ = rnn(x)
    assert (output == 0).float().mean().item() == pytest.approx(probability, abs=0.01)
    assert output.max().item() == pytest.approx(4 / 3 if probability < 1 else 0)
    for create_graph in (True, False):
        [grad] = torch.autograd.grad(output.sum(), x, create_graph=create_graph, retain_graph=create_graph)
        torch.testing.assert_close(grad, output)


def sequences(lengths, size, device, dtype=torch.float32):
    return pack_sequence(
        [randn(length, size, device=device, dtype=dtype) for length in lengths], enforce_sorted=False
    )


@every_layer
@pytest.mark.parametrize("options", [{"bidirectional": True}, {"num_layers": 2}], ids=str)
@pytest.mark.parametrize(
    "lengths", [[3, 3], [1], [2, 7, 1, 5], [1000, 481, 480, 2], list(range(1, 41)) * 3], ids=len
)
def test_packed_input_under_each_plan(device, name, options, lengths):
    ours, stock = (module.to(device) for module in twins(name, 5, 72, **options))
    packed = sequences(lengths, 5, device)
    state = tree_map(lambda tensor: torch.randn_like(tensor).requires_grad_(), stock(packed)[1])
    leaves = [packed.data.requires_grad_(), *tree_leaves(state)]
    want = tree_leaves(results(stock, leaves, packed, state))
    for rank, capability in (
        [(0, 9), (3, 9), (11, 9), (0, 7), (5, 7), (0, 6)] if device == "cuda" else [(0, 9)]
    ):
        with plan_rank(rank), po.debug.limit_capability((capability, 0)):
            got = tree_leaves(results(ours, leaves, packed, state))
        assert max(relative_error(a, b.double()) for a, b in zip(got, want, strict=True)) < 2e-5


@pytest.mark.parametrize(("name", "options"), [("GRU", {"reset_after": False}), ("LSTM", {"proj_size": 3})])
def test_packed_input_equals_lengths_in_second_derivatives_too(device, name, options):
    module = getattr(po.nn, name)(5, 8, 2, bidirectional=True, device=device, **options).eval()
    x, lengths = randn(7, 4, 5, device=device).requires_grad_(), [7, 4, 4, 1]

    def derivatives(output):
        [first] = torch.autograd.grad(output.sin().sum(), x, create_graph=True)
        return output, first, torch.autograd.grad(first.square().sum(), x)

    packed = module(pack_padded_sequence(x, lengths))[0].data
    assert_close(
        derivatives(packed), derivatives(pack_padded_sequence(module(x, lengths=lengths)[0], lengths).data)
    )


@pytest.mark.gpu
@every_layer
def test_packed_memory_follows_the_real_rows_and_is_within_cudnns(tf32, name):
    packed, peaks = sequences([2000] + [4] * 511, 256, "cuda"), []
    for module in twins(name, 256, 256):
        module.cuda()(packed)[0].data.sum().backward()  # libraries take their workspaces
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        module(packed)[0].data.sum().backward()
        peaks.append(torch.cuda.max_memory_allocated() - before)
    assert peaks[0] <= peaks[1]


@pytest.mark.gpu
@every_layer
def test_packed_input_in_a_cuda_graph(name):
    module, packed = getattr(po.nn, name)(5, 40, 2, device="cuda"), sequences([600, 3, 77], 5, "cuda")

    def run(data):
        return module(PackedSequence(data, packed.batch_sizes.clone(), *packed[2:]))[0].data

    _, seeds = outputs_and_gradients(run, [packed.data])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured, _ = outputs_and_gradients(run, [packed.data], seeds)
    packed.data.normal_()
    graph.replay()
    assert all(map(torch.equal, captured, outputs_and_gradients(run, [packed.data], seeds)[0]))


@every_layer
@pytest.mark.parametrize("is_sorted", [False, True])
def test_packed_input_compiles_whole_and_once(name, is_sorted, kernel_device):
    torch.compiler.reset()
    module = getattr(po.nn, name)(6, 40, 2, device=kernel_device)
    compiled = copy.deepcopy(module)
    compiled.compile(
        fullgraph=True, dynamic=True, backend="aot_eager" if kernel_device == "meta" else "inductor"
    )
    for index, lengths in enumerate([[9, 5, 3], [30, 30, 8, 7, 1]]):
        data, batch_sizes, *indices = sequences(lengths, 6, "cpu")
        indices = [] if is_sorted else [each.to(kernel_device) for each in indices]

        def run(layers, data, others=(batch_sizes, *indices)):
            output, states = layers(PackedSequence(data, *others))
            return output.data, *tree_leaves(states)

        want, seeds = outputs_and_gradients(lambda x, run=run: run(module, x), [data.to(kernel_device)])
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            got, _ = outputs_and_gradients(
                lambda x, run=run: run(compiled, x), [data.to(kernel_device)], seeds
            )
        torch.testing.assert_close(got, want)


@pytest.mark.gpu
@pytest.mark.parametrize("batch_sizes", [[2, 3], [3, 1], [5, 0], [6, -1]], ids=str)
def test_batch_sizes_that_do_not_fit_are_refused(batch_sizes):
    with pytest.raises(
        ValueError, match="batch_sizes must be positive, never rise, and add up to the input's 5 rows"
    ):
        po.nn.GRU(4, 8, device="cuda")(PackedSequence(randn(5, 4), torch.tensor(batch_sizes)))
