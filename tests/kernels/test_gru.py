import functools

import pytest
import torch

import paddle_ops as po
from paddle_ops._loading import extension

from support import references
from support.accuracy import (
    Oracle,
    assert_threads_equal_the_serial_run,
    outputs_and_gradients,
    relative_error,
)
from support.launches import capabilities, card, has_clusters, kernels, plan_rank
from support.paths import TF32_EPS, gru_shapes
from support.tensors import FLOATS, floats, misaligned, randn, transposed

both_cells = pytest.mark.parametrize("reset_after", [True, False], ids=["after", "before"])


def inputs(steps, batch, size, hidden, dtype=torch.float32, device="cuda"):
    shapes = gru_shapes(steps, batch, size, hidden)[2:]
    parameters = [randn(*shape, dtype=dtype, device=device, scale=max(hidden, 4) ** -0.5) for shape in shapes]
    return [
        randn(steps, batch, size, dtype=dtype, device=device),
        randn(batch, hidden, dtype=dtype, device=device),
        *parameters,
    ]


def masks(steps, batch, device="cuda"):
    lengths = torch.randint(steps + 1, (batch,), device=device)
    lengths[0] = steps
    return {"lengths": lengths, "resets": torch.rand(steps, batch, device=device) < 0.2}


def oracle_for(tensors, **options):
    """The stock result is the cell in plain torch. Rounding compounds over the steps, hence two units."""
    return Oracle(functools.partial(references.gru, **options), tensors, units=2)


def check(tensors, eps=None, **options):
    label = f"{list(tensors[0].shape)} {list(tensors[3].shape)}"
    oracle_for(tensors, **options).check(functools.partial(po.gru, **options), eps, label)


def ranked_plans(tensors, reset_after=True, backward=False, has_lengths=True):
    (steps, batch, size), hidden = tensors[0].shape, tensors[3].shape[1]
    options = (torch.backends.cudnn.allow_tf32, reset_after, backward, size)
    return extension.plans.rnn(
        card(), steps, batch, hidden, 1, tensors[0].dtype, *options, has_lengths=has_lengths
    )


def distinct_ranks(tensors, reset_after):
    """One plan for each kernel and strategy that either pass could run, and a spread of the others."""
    ranks = {}
    for backward in (False, True):
        for rank, plan in enumerate(ranked_plans(tensors, reset_after, backward)):
            kind = [plan[key] for key in ("strategy", "tensor_cores", "words", "width", "kernel", "projects")]
            kind.append(plan["first_owner"] > 0)
            ranks.setdefault((backward, *kind, plan["blocks"] % 2), rank)
    return sorted(set(ranks.values()))


@pytest.mark.gpu
@both_cells
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("batch", "hidden"),
    [
        (70, 3),
        (37, 8),
        (5, 13),
        (9, 32),
        (1, 64),
        (7, 33),
        (700, 100),
        (1, 256),
        (150, 200),
        (45, 520),
        (3, 1024),
    ],
)
@pytest.mark.parametrize("resets", [False, True])
def test_every_plan(tf32, resets, reset_after, dtype, batch, hidden):
    # With 18 features the projection is TF32, whose rounding a layer of 3 units does not average out.
    tensors = inputs(11, batch, 18 if hidden > 3 else 10, hidden, dtype)
    options = {"reset_after": reset_after, "reverse": hidden % 3 == 1, **masks(11, batch)}
    if not resets:  # the kernels have a separate loop for this
        del options["resets"]
    oracle = oracle_for(tensors, **options)
    for rank in distinct_ranks(tensors, reset_after):
        with plan_rank(rank):
            oracle.check(
                functools.partial(po.gru, **options),
                TF32_EPS if dtype == torch.float32 else None,
                f"rank {rank}",
            )


@pytest.mark.gpu
@both_cells
@floats
@capabilities((9, 0), (8, 0), (7, 0), (6, 1))
def test_full_precision_on_every_card(reset_after, dtype, capability):
    with po.debug.limit_capability(capability):
        for batch, hidden in [(33, 20), (1, 256), (40, 131), (600, 300)]:
            check(inputs(9, batch, 24, hidden, dtype), reset_after=reset_after)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("capability", "strategy"),
    [((9, 0), "persistent_cluster"), ((8, 0), "persistent_grid"), ((7, 0), "persistent_grid")],
)
@pytest.mark.parametrize(("dtype", "hidden"), [(torch.float32, 256), (torch.float64, 160)], ids=str)
def test_one_launch_for_the_whole_sequence(capability, strategy, dtype, hidden):
    if capability == (9, 0) and not has_clusters():
        pytest.skip("needs clusters")
    with po.debug.limit_capability(capability):
        launched = kernels(outputs_and_gradients, po.gru, inputs(100, 1, 16, hidden, dtype))
    assert [name for name in launched if name.startswith("gru")] == [
        f"gru_{strategy}",
        f"gru_grad_{strategy}",
    ]


@pytest.mark.gpu
@pytest.mark.parametrize(("capability", "hidden"), [((6, 1), 64), ((9, 0), 3000)])
def test_fallback_for_old_cards_and_large_sizes(capability, hidden):
    tensors = inputs(5, 2, 16, hidden)
    with po.debug.limit_capability(capability):
        launched = kernels(check, tensors)
    assert {name for name in launched if name.startswith("gru")} == {"gru_stepwise", "gru_grad_stepwise"}


@pytest.mark.gpu
@both_cells
@pytest.mark.parametrize(
    ("dtype", "use_tf32"),
    [*((dtype, False) for dtype in FLOATS), (torch.float32, True)],
    ids=["float32", "float16", "bfloat16", "float64", "tf32"],
)
@capabilities((9, 0), (8, 0))
def test_single_steps_are_accurate_and_small_ones_take_one_or_two_launches(
    monkeypatch, dtype, use_tf32, reset_after, capability
):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", use_tf32)
    eps = TF32_EPS if use_tf32 else None
    sizes = [(1, 256, 256), (7, 64, 128), (3, 5, 37), (900, 32, 64), (70, 1024, 1024), (333, 77, 101)]
    with po.debug.limit_capability(capability):
        for batch, size, hidden in [*sizes, (1100, 200, 520), (1025, 131, 333)]:
            tensors = inputs(1, batch, size, hidden, dtype)
            check(tensors, eps, reset_after=reset_after)
            check(tensors, eps, reset_after=reset_after, **masks(1, batch))
            check([tensors[0], None, *tensors[2:4], None, None], eps, reset_after=reset_after)
            if batch <= 4 or (card().capability >= 80 and batch * hidden < 1000):
                assert len(kernels(po.gru, *tensors, reset_after=reset_after)) == (1 if reset_after else 2)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("batch", "size", "hidden"), [(3, 16, 8), (300, 72, 200), (1000, 301, 127)])
def test_fused_steps(tf32, dtype, batch, size, hidden):
    if not card().has_wgmma:
        pytest.skip("needs wgmma")
    tensors, eps = inputs(5, batch, size, hidden, dtype), TF32_EPS if dtype == torch.float32 else None
    strategies = [plan["strategy"] for plan in ranked_plans(tensors, has_lengths=False)]
    with plan_rank(strategies.index("fused")):
        assert kernels(po.gru, *tensors).count("gru_wgmma_step") == 5
        check(tensors, eps, resets=masks(5, batch)["resets"], activation="sigmoid")
        check([tensors[0].transpose(0, 1), None, *tensors[2:]], eps, reverse=True, batch_first=True)


@pytest.mark.gpu
@floats
@pytest.mark.parametrize("rank", range(6))
@pytest.mark.parametrize(("batch", "size", "hidden"), [(37, 64, 40), (300, 77, 101)])
def test_every_kernel_for_a_single_step(batch, size, hidden, rank, dtype):
    tensors = inputs(1, batch, size, hidden, dtype)
    options = {"bidirectional": True, "device": "cuda"}
    ours, exact = (
        po.nn.LSTM(size, hidden, dtype=dtype, **options),
        torch.nn.LSTM(size, hidden, **options).double(),
    )
    exact.load_state_dict(ours.state_dict())
    states = [randn(2, batch, hidden, dtype=dtype) for _ in range(2)]
    with plan_rank(rank):
        check(tensors, **masks(1, batch))
        check([tensors[0], None, *tensors[2:4], None, None])
        got, want = (
            outputs_and_gradients(
                lambda x, *hx, layer=layer: layer(x, hx),
                [x.to(layer.weight_hh_l0) for x in [tensors[0], *states]],
                [torch.ones(1, batch, 2 * hidden, device="cuda"), *states],
            )[0]
            for layer in (ours, exact)
        )
    assert max(map(relative_error, got, want)) < max(4 * torch.finfo(dtype).eps, 1e-12)


@pytest.mark.gpu
def test_a_large_float64_step_goes_to_cublas():
    launched = kernels(po.gru, *inputs(1, 1000, 1001, 1001, torch.float64))
    assert launched == ["cublas_gemm", "cublas_gemm", "gru_gemm_step"]


@pytest.mark.gpu
@pytest.mark.parametrize("steps", [1, 3])
@pytest.mark.parametrize("batch", [2, 100, 2000])
def test_large_steps_in_both_directions(steps, batch):
    options = {"bidirectional": True, "device": "cuda", "dtype": torch.float16}
    ours, stock = po.nn.GRU(520, 1024, **options), torch.nn.GRU(520, 1024, **options)
    stock.load_state_dict(ours.state_dict())
    x, hx = randn(steps, batch, 520, dtype=torch.float16), randn(2, batch, 1024, dtype=torch.float16)
    torch.testing.assert_close(ours(x, hx), stock(x, hx), rtol=0, atol=1e-2)


@both_cells
@pytest.mark.parametrize("hidden", [12, 72])
@pytest.mark.parametrize(
    ("activation", "gate_activation"), [("relu", "sigmoid"), ("identity", "tanh"), ("sigmoid", "relu")]
)
def test_activations(device, reset_after, hidden, activation, gate_activation):
    tensors = [tensor * 0.5 for tensor in inputs(4, 5, 6, hidden, device=device)]
    check(tensors, reset_after=reset_after, activation=activation, gate_activation=gate_activation)


@pytest.mark.parametrize("hidden", [12, 72])
def test_optional_strided_and_misaligned_operands(device, hidden):
    tensors = inputs(6, 6, 8, hidden, device=device)
    for absent in (1, 4, 5):
        check([None if index == absent else tensor for index, tensor in enumerate(tensors)])
    check([misaligned(tensor) for tensor in tensors])
    check([transposed(tensor) for tensor in tensors])
    check(
        [tensors[0][:, :4], tensors[1], *tensors[2:]],
        batch_first=True,
        reverse=True,
        resets=tensors[0][:, :4, 0] > 1,
    )


@pytest.mark.gpu
@floats
@pytest.mark.parametrize("size", [1, 8, 13, 16, 17])
def test_narrow_inputs(dtype, size):
    for hidden in (4, 340):
        check(inputs(3, 301, size, hidden, dtype))


@pytest.mark.gpu
@floats
@pytest.mark.parametrize(
    ("steps", "batch", "hidden"), [(2, 1, 200), (3, 37, 104), (3, 1001, 24), (1, 29, 13)]
)
def test_a_small_layers_parameter_gradients_take_one_launch(steps, batch, hidden, dtype):
    tensors = inputs(steps, batch, 16, hidden, dtype)
    check(tensors)
    assert kernels(outputs_and_gradients, po.gru, tensors).count("small_products") == 1


@pytest.mark.gpu
@floats
@both_cells
@pytest.mark.parametrize(("size", "hidden"), [(1, 4), (24, 13), (40, 48), (200, 104), (96, 128)])
def test_many_rows_of_a_small_layer_take_one_launch_too(size, hidden, reset_after, dtype):
    tensors = inputs(5, 1009, size, hidden, dtype)
    check(tensors, reset_after=reset_after, **masks(5, 1009))
    launched = kernels(outputs_and_gradients, functools.partial(po.gru, reset_after=reset_after), tensors)
    assert launched.count("tall_products") == (dtype != torch.float64 and card().capability >= 80)


@pytest.mark.gpu
@pytest.mark.parametrize("frozen", range(2, 6))
def test_a_frozen_parameter_leaves_the_other_gradients_of_many_rows(frozen):
    tensors = inputs(5, 1009, 24, 40)
    want, seeds = outputs_and_gradients(po.gru, tensors)
    fixed = tensors.pop(frozen)
    got, _ = outputs_and_gradients(
        lambda *rest: po.gru(*rest[:frozen], fixed, *rest[frozen:]), tensors, seeds
    )
    del want[len(seeds) + frozen]
    assert max(relative_error(each, right.double()) for each, right in zip(got, want, strict=True)) < 1e-6


@pytest.mark.gpu
def test_many_rows_split_the_parameter_gradients():
    def count_gemms(steps, batch):
        tensors = inputs(steps, batch, 16, 16, torch.float64)
        check(tensors)
        return kernels(outputs_and_gradients, po.gru, tensors).count("cublas_gemm")

    # Rows that no count of parts divides leave each of the three products a shorter last part.
    assert count_gemms(23, 1009) == count_gemms(32, 1024) + 3


@pytest.mark.gpu
@capabilities((9, 0), (6, 1))
@both_cells
@pytest.mark.parametrize(("batch", "size", "hidden"), [(1000, 260, 256), (1001, 8, 520), (1003, 1100, 516)])
def test_large_tf32_products_take_column_major_copies(tf32, capability, reset_after, batch, size, hidden):
    with po.debug.limit_capability(capability):
        check(inputs(9, batch, size, hidden), TF32_EPS, reset_after=reset_after)


@pytest.mark.gpu
def test_both_directions_share_the_column_major_copies(tf32):
    ours = po.nn.GRU(300, 520, bidirectional=True, device="cuda")
    exact = torch.nn.GRU(300, 520, bidirectional=True, device="cuda", dtype=torch.float64)
    exact.load_state_dict(ours.state_dict())
    x, seed = randn(9, 1001, 300), randn(9, 1001, 1040)
    ours(x)[0].backward(seed)
    exact(x.double())[0].backward(seed.double())
    for got, want in zip(ours.parameters(), exact.parameters(), strict=True):
        assert relative_error(got.grad, want.grad) < 2 * TF32_EPS


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("hidden", [8, 80])
def test_each_sequence_runs_as_if_alone(device, reverse, hidden):
    lengths = [3, 7, 0]
    x, hx, *parameters = inputs(7, 3, 4, hidden, device=device)
    for b, length in enumerate(lengths):
        x[length:, b] = torch.nan

    def one_by_one(x, hx, *parameters):
        runs = [
            po.gru(x[:n, b : b + 1], hx[b : b + 1], *parameters, reverse=reverse)
            for b, n in enumerate(lengths)
        ]
        outputs = [torch.nn.functional.pad(output, (0, 0, 0, 0, 0, 7 - len(output))) for output, _ in runs]
        return torch.cat(outputs, 1), torch.cat([state for _, state in runs])

    want, seeds = outputs_and_gradients(one_by_one, [x, hx, *parameters])
    got, _ = outputs_and_gradients(
        functools.partial(po.gru, lengths=lengths, reverse=reverse), [x, hx, *parameters], seeds
    )
    torch.testing.assert_close(got, want)
    assert torch.equal(got[1][2], hx[2])


@pytest.mark.gpu
def test_lengths_on_the_gpu_are_clamped():
    tensors = inputs(5, 3, 4, 40)
    wild = po.gru(*tensors, lengths=torch.tensor([-3, 2**40, 2], device="cuda"))
    assert all(map(torch.equal, wild, po.gru(*tensors, lengths=[0, 5, 2])))

    x, weight = randn(6, 24), randn(8, 24)
    wild = po.dynamic_gru(x, torch.tensor([-1, 4, 2**62, 2**62], device="cuda"), weight)
    assert torch.equal(wild, po.dynamic_gru(x, [0, 4, 2, 0], weight))


def test_no_gradient_crosses_a_reset(device):
    x, hx, *parameters = inputs(6, 2, 4, 40, device=device)
    resets = torch.zeros(6, 2, dtype=torch.bool, device=device)
    resets[3, 0] = True
    _, h_n = po.gru(x.requires_grad_(), hx, *parameters, resets=resets)
    h_n.sum().backward()
    assert (x.grad.abs().sum(-1) > 0).T.tolist() == [[False] * 3 + [True] * 3, [True] * 6]


@pytest.mark.parametrize(
    ("weight", "bias", "reset_after", "expected"),
    [
        ([0, 0, 0], [0, 1, 0], True, 0.731059),
        ([0, 0, 1], [0, 0, 1], True, 0.880797),
        ([0, 0, 1], [0, 0, 1], False, 0.952574),
    ],
)
def test_gate_conventions(device, weight, bias, reset_after, expected):
    weight, bias = (torch.tensor(values, dtype=torch.float32, device=device) for values in (weight, bias))
    x, hx = weight.new_zeros(1, 1, 1), weight.new_ones(1, 1)
    _, h_n = po.gru(x, hx, weight.new_zeros(3, 1), weight[:, None], None, bias, reset_after=reset_after)
    assert h_n.item() == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(("steps", "batch", "size"), [(0, 3, 4), (3, 0, 4), (3, 2, 0)])
def test_empty(device, steps, batch, size):
    check(inputs(steps, batch, size, 40, device=device))


def test_dynamic_gru_with_only_empty_sequences(device):
    weight = randn(4, 12, device=device).requires_grad_()
    hidden = po.dynamic_gru(randn(0, 12, device=device), [0, 0], weight)
    hidden.sum().backward()
    assert hidden.shape == (0, 4)
    assert torch.equal(weight.grad, torch.zeros_like(weight))


@pytest.mark.gpu
def test_stepwise_dynamic_gru_stops_at_the_longest_sequence_on_the_gpu():
    lengths = torch.tensor([3, 0, 7, 5] * 10)
    tensors = [randn(int(lengths.sum()), 24), randn(8, 24, scale=0.3)]

    def run(device, seeds=None):
        return outputs_and_gradients(
            lambda x, weight: po.dynamic_gru(x, lengths.to(device), weight), tensors, seeds
        )

    with po.debug.limit_capability((6, 1)):
        want, seeds = run("cpu")
        assert all(map(torch.equal, run("cuda", seeds)[0], want))
        assert kernels(run, "cuda") == kernels(run, "cpu")


@pytest.mark.gpu
@pytest.mark.parametrize("size", [50, 256])
@pytest.mark.parametrize("origin_mode", [False, True])
def test_dynamic_gru_on_the_persistent_kernels(size, origin_mode):
    lengths = torch.randint(12, (21,))
    shapes = [(int(lengths.sum()), 3 * size), (size, 3 * size), (1, 3 * size), (21, size)]
    tensors = [randn(*shape, scale=size**-0.5 if index == 1 else 1) for index, shape in enumerate(shapes)]

    def run(x, *others):
        return po.dynamic_gru(x, lengths, *others, origin_mode=origin_mode, is_reverse=origin_mode)

    oracle = Oracle(lambda *args: run(*(tensor.cpu() for tensor in args)).cuda(), tensors, units=2)
    assert any("persistent" in name for name in kernels(oracle.check, run))


def test_backward_twice_and_frozen_weights(device):
    tensors = inputs(5, 3, 4, 40, device=device)
    want, seeds = outputs_and_gradients(po.gru, tensors)
    outputs = po.gru(tensors[0], tensors[1].requires_grad_(), *tensors[2:])
    for _ in range(2):
        [grad] = torch.autograd.grad(outputs, tensors[1], seeds, retain_graph=True)
        assert torch.equal(grad, want[3])


@pytest.mark.gpu
@pytest.mark.parametrize(("batch", "hidden"), [(32, 256), (64, 1024)])
def test_two_streams_beside_a_gemm_equal_the_serial_run(batch, hidden):
    assert_threads_equal_the_serial_run(po.gru, inputs(2000, batch, 64, hidden, torch.bfloat16), 4096)


@pytest.mark.gpu
def test_the_last_backward_pass_needs_no_room_for_the_gates_gradients():
    tensors, peaks = [tensor.requires_grad_() for tensor in inputs(100, 512, 64, 64)], []
    output, _ = po.gru(*tensors)
    for retain_graph in (True, False):
        torch.cuda.reset_peak_memory_stats()
        torch.autograd.grad(output, tensors, output, retain_graph=retain_graph)
        peaks.append(torch.cuda.max_memory_allocated())
    assert peaks[0] - peaks[1] > 3 * output.nbytes


@pytest.mark.gpu
@pytest.mark.parametrize("hidden", [5, 8, 61])
@pytest.mark.parametrize("steps", [1, 6])
def test_an_infinite_state_spreads_as_in_torch(hidden, steps):
    stock, x, hx = torch.nn.GRU(4, hidden), torch.randn(steps, 3, 4), torch.randn(1, 3, hidden)
    hx[0, 1, 2] = torch.inf
    want, _ = stock(x, hx)
    got, _ = po.convert(stock.cuda())(x.cuda(), hx.cuda())
    torch.testing.assert_close(got.cpu(), want, equal_nan=True)
