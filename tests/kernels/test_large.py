"""Tensors of more than 2^31 elements, on each strategy: their last rows must equal those rows run alone."""

import pytest
import torch

import paddle_ops as po

from support.accuracy import outputs_and_gradients, relative_error
from support.paths import CARDS, fc_paths, for_each_strategy, gru_paths, layer_norm_paths, over, softmax_paths
from support.tensors import randn

pytestmark = pytest.mark.gpu
NEEDED_BYTES = 48 << 30
ELEMENTS = 2**31 + 2**22


@pytest.fixture(autouse=True)
def enough_memory():
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < NEEDED_BYTES:
        pytest.skip("needs 48 GB of free GPU memory")
    yield
    torch.cuda.empty_cache()


def assert_last_rows_are_as_alone(fn, x, axis=0):
    whole, [seed] = outputs_and_gradients(fn, [x])
    last = [tensor.narrow(axis, -3, 3).clone() for tensor in (x, seed, *whole)]
    alone, _ = outputs_and_gradients(fn, last[:1], last[1:2])
    for got, want in zip(last[2:], alone, strict=True):
        assert want.any()
        assert relative_error(got, want.double()) < 4 * torch.finfo(x.dtype).eps


def large(*shape, dtype=torch.float16):
    return torch.randn(shape, dtype=dtype, device="cuda")


def row_paths(paths_of):
    """In bfloat16, which holds the probabilities of long rows."""
    row_counts = [ELEMENTS // width + 1 for width in (5, 97, 4096, 12_289, 49_152, 2**21)]
    paths = paths_of(torch.bfloat16, row_counts=row_counts, most_elements=ELEMENTS + 2**21)
    return for_each_strategy(path for path in paths if torch.Size(path.shapes[0]).numel() > ELEMENTS)


@over(row_paths(softmax_paths) + row_paths(layer_norm_paths))
def test_rows(path):
    assert_last_rows_are_as_alone(path.ours, large(*path.shapes[0], dtype=path.dtype))


def losses_of_the_last_class(x):
    return po.cross_entropy(x, torch.full_like(x[:, 0], x.shape[1] - 1, dtype=torch.int64), reduction="none")


@pytest.mark.parametrize(
    ("fn", "shape"),
    [
        (po.softmax, (1_100_000_000, 2)),
        (lambda x: po.softmax(x, 1), (33_000, 64, 1024)),
        (lambda x: po.softmax(x, 1), (44_000_000, 7, 7)),
        (lambda x: po.layer_norm(x, 4096), (1_048_641, 4096)),
        (lambda x: po.cast(x[:, ::2], torch.bfloat16), (1_048_641, 4096)),
        (lambda x: po.add_rms_norm(x, x, 4096)[0], (524_400, 4096)),
        (lambda x: po.layer_norm(x, 64, dim=1), (33_000, 64, 1024)),
        (lambda x: po.softmax(x.mT), (33_000, 64, 1024)),
        (lambda x: po.group_norm(x, 4), (33_000, 64, 1024)),
        (lambda x: po.group_norm(x.mT, 4), (33_000, 1024, 64)),
        (losses_of_the_last_class, (524_400, 4097)),
        (losses_of_the_last_class, (33_000, 64, 1024)),
    ],
    ids=[
        "softmax_pairs",
        "softmax_columns",
        "softmax_inner",
        "layer_norm",
        "cast_strided",
        "add_norm",
        "channel_norm",
        "transposed",
        "group_norm",
        "channels_last_group_norm",
        "loss_rows",
        "loss_columns",
    ],
)
def test_last_rows(fn, shape):
    assert_last_rows_are_as_alone(fn, large(*shape))


FC_SIZES = [
    (ELEMENTS // 64, 64, 64),
    (ELEMENTS // 64, 64, 1),
    (20_000, 108_000, 8),
    (4, 2**15, 65_700),
    (1, 2**15, 65_700),
]


@over(for_each_strategy(path for path in fc_paths(torch.float16, FC_SIZES) if path.options["activation"]))
def test_fc(path):
    """Whichever operand is large, its end reaches the end of the output."""
    x, weight, bias = (large(*shape) for shape in path.shapes)
    weight *= x.shape[1] ** -0.5
    y = path.ours(x, weight, bias)
    last = weight[-64:] if path.options["layout"] == "NK" else weight[:, -64:]
    want = path.formula(x[-64:].double(), last.double(), bias[-64:].double())
    assert relative_error(y[-64:, -64:], want) < 2 * torch.finfo(y.dtype).eps


def test_fc_backward():
    weight = randn(64, 64, dtype=torch.float16, scale=0.1)
    assert_last_rows_are_as_alone(lambda x: po.linear(x, weight, None, "tanh"), large(34_000_000, 64))


GRU_PATHS = gru_paths(torch.float16, [(115, 100_000, 8, 64)], CARDS[:1], [False])


@over(for_each_strategy(path for path in GRU_PATHS if path.options["reset_after"]))
def test_gru(path):
    """T x B x 3H is past 2^31."""
    x, _, *parameters = path.make_inputs()
    assert_last_rows_are_as_alone(lambda x: path.ours(x, None, *parameters)[0], x, axis=1)


@pytest.mark.parametrize(("batch", "stride"), [(3, 2**30 + 8), (2, 2**31 + 8), (300, 2**23)])
def test_a_step_whose_rows_lie_far_apart(batch, stride):
    cell = po.nn.GRUCell(512, 512, device="cuda", dtype=torch.float16)
    x = large((batch - 1) * stride + 512).as_strided((batch, 512), (stride, 1))
    got, want = (
        [output, *torch.autograd.grad(output.sum(), cell.weight_ih)]
        for output in (cell(x), cell(x.contiguous()))
    )
    torch.testing.assert_close(got, want)


def test_one_huge_row():
    x = torch.zeros(1, 2**31 + 2, device="cuda")
    assert [bound.item() for bound in po.softmax(x).aminmax()] == pytest.approx([2**-31] * 2, rel=1e-5, abs=0)
    x[:, ::2] = 2
    y = po.layer_norm(x, x.shape[1])
    assert [bound.item() for bound in y.aminmax()] == pytest.approx([-1, 1], rel=1e-4)


def test_cast():
    x = torch.ones(2**32 + 3, dtype=torch.uint8, device="cuda")
    assert [bound.item() for bound in po.cast(x, torch.float16).aminmax()] == [1, 1]
