import pytest
import torch
from torch.nn import functional

import paddle_ops as po
from paddle_ops._loading import extension

from support.accuracy import Oracle, outputs_and_gradients
from support.launches import capabilities, card, has_clusters, kernels, plan_rank
from support.references import ACTIVATIONS
from support.tensors import floats, misaligned, randn, transposed

few_and_many_rows = pytest.mark.parametrize("rows", [2, 300])


def inputs(m, k, n, dtype=torch.float32, device="cuda"):
    options = {"dtype": dtype, "device": device}
    return [randn(m, k, **options), randn(n, k, scale=max(k, 1) ** -0.5, **options), randn(n, **options)]


def check(tensors, activation):
    """Both layouts. A bias gradient can be a single sum, whose rounding is luck, hence two units."""
    sums = functional.linear(*(None if tensor is None else tensor.double() for tensor in tensors))
    seed = torch.randn_like(sums, dtype=tensors[0].dtype)
    if activation == "relu":  # a float32 sum this near the kink may land on either side of it
        seed[sums.abs() < 1e-6] = 0
    oracle = Oracle(
        lambda *args: ACTIVATIONS[activation](functional.linear(*args)), tensors, units=2, seeds=[seed]
    )
    label = f"{list(tensors[0].shape)} {list(tensors[1].shape)} {activation}"
    oracle.check(lambda *args: po.linear(*args, activation), label=f"linear {label}")
    oracle.check(
        lambda x, w, b: po.fc(x, w.T.contiguous(), b, activation, in_num_col_dims=x.dim() - 1),
        label=f"fc {label}",
    )


def each_plan(tensors, layout):
    """Yields `fn` under each plan for this layout of the weight, with the plan's name."""
    (m, k), n = tensors[0].shape, len(tensors[1])
    fn = po.linear if layout == "NK" else lambda x, w, *others: po.fc(x, w.T.contiguous(), *others)
    for rank, plan in enumerate(
        extension.plans.fc(card(), m, k, n, tensors[0].dtype, layout == "NK", "relu")
    ):
        with plan_rank(rank):
            yield (
                fn,
                f"{plan['strategy']} {plan['tile_rows']}x{plan['tile_columns']}/{plan['splits']} {rank=}",
            )


@pytest.mark.gpu
@floats
@capabilities((9, 0), (8, 0), (7, 5))
def test_shapes(dtype, capability):
    with po.debug.limit_capability(capability):
        for m in [1, 2, 5, 9, 64, 1000]:
            for k, n in [(4096, 1024), (256, 8192), (1023, 1001), (64, 24), (9000, 40), (7, 33)]:
                check(inputs(m, k, n, dtype), "tanh")


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["NK", "KN"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "shape",
    [
        (1, 2048, 520),
        (1, 20_001, 300),
        (7, 1001, 333),
        (13, 3000, 72),
        (40, 777, 1030),
        (130, 1024, 200),
        (3001, 136, 5),
        (700, 1500, 10),
        (20_000, 72, 56),
        (4500, 200, 1544),
        (2100, 67, 1301),
    ],
    ids=str,
)
def test_every_plan(layout, dtype, shape):
    tensors = inputs(*shape, dtype)
    oracle = Oracle(lambda *args: functional.silu(functional.linear(*args)), tensors, units=2)
    for fn, name in each_plan(tensors, layout):
        oracle.check(lambda *args, fn=fn: fn(*args, "silu"), label=name)


@pytest.mark.gpu
@floats
@pytest.mark.parametrize(
    "shape", [(7, 1001, 333), (16, 512, 64), (3001, 136, 5), (2048, 77, 1), (600, 520, 264)], ids=str
)
def test_every_plan_reads_a_transposed_input_in_place(dtype, shape):
    x, *others = inputs(*shape, dtype)
    oracle = Oracle(functional.linear, [transposed(x), *others], units=2)
    for rank in range(
        len(extension.plans.fc(card(), *shape, dtype, True, "identity", transposed_input=True))
    ):
        with plan_rank(rank):
            assert not {"transpose", "copy_strided"} & set(kernels(oracle.check, po.linear))


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["NK", "KN"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "shape", [(5, 1001, 203), (203, 1001, 5), (3001, 136, 1), (5000, 136, 1032)], ids=str
)
def test_every_plan_is_exact_and_keeps_nan_in_its_row_and_column(layout, dtype, shape):
    x, weight, bias = (tensor.mul(20).round().clamp(-1, 1) for tensor in inputs(*shape, dtype))
    x[2, 0] = weight[3:4, 0] = torch.nan
    want = functional.linear(x.double(), weight.double(), bias.double()).relu().to(dtype)
    for fn, name in each_plan([x, weight], layout):
        torch.testing.assert_close(
            fn(x, weight, bias, "relu"), want, rtol=0, atol=0, equal_nan=True, msg=name
        )


@floats
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations(device, dtype, activation):
    for shape in [(3, 64, 128), (200, 64, 128), (201, 37, 51)]:
        x, weight, bias = inputs(*shape, dtype, device)
        check([x, weight, bias], activation)
        check([x, weight, None], activation)


@pytest.mark.gpu
def test_few_rows_are_one_launch_and_weights_are_not_copied():
    # Without clusters to split its sums, this [K, N] weight goes to cuBLAS in 16 bits.
    dtype = torch.bfloat16 if has_clusters() else torch.float32
    x, weight, bias = inputs(1, 4096, 4096, dtype)
    padded = randn(4100, 4100, dtype=dtype)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    assert len(kernels(po.linear, x, weight, bias, "gelu")) == 1
    assert len(kernels(po.fc, x, weight, bias, "gelu")) == 1
    assert len(kernels(po.fc, x, padded, bias, padding_weights=True)) == 1
    assert torch.cuda.max_memory_allocated() - before < weight.nbytes / 100


@few_and_many_rows
def test_padded_weights(device, rows):
    x, weight, bias = inputs(rows, 128, 64, device=device)
    padded = functional.pad(weight.T, (0, 4, 0, 4), value=torch.nan)
    oracle = Oracle(lambda x, w, b: x @ w[:128, :64] + b, [x, padded, bias], units=2)
    oracle.check(lambda *args: po.fc(*args, padding_weights=True))


@few_and_many_rows
def test_strided_and_misaligned(device, rows):
    x, weight, bias = inputs(rows, 64, 48, device=device)
    for tensors in [
        [misaligned(x), weight, bias],
        [x, misaligned(weight), bias],
        [x, weight, misaligned(bias)],
        [x.T.contiguous().T, weight.T.contiguous().T, bias],
        [x[:, :32], weight[:, ::2], bias],
        [x[:, 8:40], weight[:, 8:40], bias],
        [x[:1].expand(rows, 64), weight, bias[:1].expand(48)],
        [x.view(2, rows // 2, 64).transpose(0, 1), weight, bias],
    ]:
        check(tensors, "silu")


def test_one_dimensional_input(device):
    x, weight, bias = inputs(1, 20, 30, device=device)
    torch.testing.assert_close(po.linear(x[0], weight, bias), weight @ x[0] + bias)


@pytest.mark.parametrize("shape", [(0, 2100, 8), (3, 0, 8), (300, 0, 8), (3, 8, 0)])
def test_empty(device, shape):
    tensors = inputs(*shape, device=device)
    got, seeds = outputs_and_gradients(lambda *args: po.linear(*args, "gelu"), tensors)
    want, _ = outputs_and_gradients(lambda *args: functional.gelu(functional.linear(*args)), tensors, seeds)
    torch.testing.assert_close(got, want)


@floats
@pytest.mark.parametrize("rows", [2, 300, 5000])
@pytest.mark.parametrize("size", [2, 256])
def test_relu_keeps_nan(device, dtype, rows, size):
    x = torch.ones(rows, size, device=device, dtype=dtype)
    x[0, 0] = torch.nan
    for bias in (None, x.new_zeros(size)):
        out = po.linear(x, x.new_ones(size, size), bias, "relu")
        assert out[0].isnan().all()
        assert (out[1:] == size).all()


@few_and_many_rows
@pytest.mark.parametrize(("activation", "expected"), [("gelu", -0.00936083), ("gelu_tanh", -0.00888759)])
def test_which_gelu(device, rows, activation, expected):
    x = torch.full((rows, 64), -2.7, device=device)
    out = po.linear(x, torch.eye(64, device=device), None, activation)
    torch.testing.assert_close(out, torch.full_like(out, expected), rtol=1e-4, atol=0)


@pytest.mark.parametrize("wanted", [0, 1, 2])
def test_one_gradient_at_a_time(device, wanted):
    tensors = inputs(20, 16, 8, device=device)
    everything, [seed] = outputs_and_gradients(lambda *args: po.linear(*args, "relu"), tensors)
    tensors[wanted].requires_grad_()
    po.linear(*tensors, "relu").backward(seed)
    assert torch.equal(tensors[wanted].grad, everything[1 + wanted])


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "launches"), [(1, 1), (16, 1), (300, 3)])
def test_a_gate_is_one_launch_for_few_rows(rows, launches):
    dtype = torch.bfloat16 if card().capability >= 80 else torch.float32
    tensors = [randn(*shape, dtype=dtype).requires_grad_() for shape in [(rows, 256), (512, 256), (512, 256)]]
    assert len(kernels(po.gated_linear, *tensors)) == launches


@pytest.mark.parametrize(("learning", "saved"), [((0,), {(5, 4), (3, 5)}), ((1,), {(3, 4), (3, 5)})])
def test_a_gate_saves_its_two_sums_and_only_the_operands_it_needs(learning, saved, kernel_device):
    tensors = [
        randn(*shape, device=kernel_device).requires_grad_(i in learning)
        for i, shape in enumerate([(3, 4), (5, 4), (5, 4)])
    ]
    shapes = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: (shapes.append(x.shape), x.detach())[1], lambda x: x
    ):
        output = po.gated_linear(*tensors)
    assert set(shapes) == saved and shapes.count((3, 5)) == 2
    assert torch.autograd.grad(output.sum(), tensors[learning[0]])[0].shape == tensors[learning[0]].shape


def test_a_gate_names_the_weight_that_does_not_fit(kernel_device):
    x, weight = randn(3, 4, device=kernel_device), randn(5, 4, device=kernel_device)
    with pytest.raises(RuntimeError, match=r"gated_linear: up_weight must have shape \[5, 4\]"):
        po.gated_linear(x, weight, weight[1:])
