"""Tensors of more than 2^31 elements: their last rows must equal those rows run alone."""

import pytest
import torch
from support import outputs_and_gradients, randn

import paddle_ops as po

pytestmark = pytest.mark.gpu
NEEDED_BYTES = 40 << 30


@pytest.fixture(autouse=True)
def enough_memory():
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < NEEDED_BYTES:
        pytest.skip("needs 40 GB of free GPU memory")
    yield
    torch.cuda.empty_cache()


@pytest.mark.parametrize(
    ("fn", "shape"),
    [
        (po.softmax, (1_100_000_000, 2)),
        (lambda x: po.softmax(x, 1), (33_000, 64, 1024)),
        (lambda x: po.layer_norm(x, 4096), (524_400, 4096)),
        (lambda x: po.linear(x, torch.eye(64, dtype=x.dtype, device="cuda"), None, "tanh"), (34_000_000, 64)),
    ],
    ids=["softmax_rows", "softmax_columns", "layer_norm", "linear"],
)
def test_last_rows(fn, shape):
    x = torch.randn(shape, dtype=torch.float16, device="cuda")
    whole, [seed] = outputs_and_gradients(fn, [x])
    alone, _ = outputs_and_gradients(fn, [x[-3:].clone()], [seed[-3:].clone()])
    torch.testing.assert_close([result[-3:] for result in whole], alone, rtol=2e-3, atol=1e-4)


def test_one_huge_row():
    y = po.softmax(torch.zeros(1, 2**31 + 2, device="cuda"))
    assert [bound.item() for bound in y.aminmax()] == pytest.approx([2**-31] * 2, rel=1e-5, abs=0)


def test_cast():
    x = torch.ones(2**32 + 3, dtype=torch.uint8, device="cuda")
    assert [bound.item() for bound in po.cast(x, torch.float16).aminmax()] == [1, 1]


def test_gru():
    parameters = [randn(*shape, dtype=torch.float16, scale=0.1) for shape in [(192, 8), (192, 64)]]

    def run(x):
        return po.gru(x, None, *parameters, batch_first=True)[0]

    x = randn(100_000, 115, 8, dtype=torch.float16)
    whole, [seed] = outputs_and_gradients(run, [x])
    alone, _ = outputs_and_gradients(run, [x[-3:].clone()], [seed[-3:].clone()])
    torch.testing.assert_close([result[-3:] for result in whole], alone, rtol=1e-2, atol=3e-3)
