"""CUDA's own rules: green contexts, the memory model, and what each card can run."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import paddle_ops as po
from paddle_ops._ops.recurrence import Options

from support import references
from support.accuracy import Oracle
from support.launches import card
from support.paths import gru_shapes
from support.tensors import randn

TESTS = Path(__file__).parents[1]

# In a process of its own, so that the first call of all comes from inside the partition.
IN_A_PARTITION = """
import sys, threading, torch, paddle_ops as po
from support import references
from support.accuracy import Oracle
from support.launches import card
from support.paths import gru_shapes, stack_path
from support.tensors import randn
from torch.cuda.green_contexts import GreenContext

def check_all():
    torch.manual_seed(0)
    gru = [randn(*shape, scale=0.05, dtype=torch.half) for shape in gru_shapes(20, 16, 512, 512)]
    fc = [randn(*shape, scale=0.1, dtype=torch.half) for shape in [(128, 3072), (768, 3072)]]
    stack = stack_path(torch.half, "LSTM", "plain", 32)
    stack.shapes[0] = (300, 9, 7)  # long enough to overlap
    for ours, stock, tensors in [
        (po.softmax, references.softmax, [randn(1, 32000)]),
        (po.softmax, references.softmax, [randn(3, 600001)]),
        (lambda x: po.softmax(x, 0), lambda x: x.softmax(0), [randn(8192, 64)]),
        (lambda x: po.layer_norm(x, 50257), references.layer_norm, [randn(64, 50257)]),
        (po.gru, references.gru, gru),
        (stack.ours, stack.formula, stack.make_inputs()),
        (po.linear, references.linear, fc),
    ]:
        Oracle(stock, tensors, units=2).check(ours)
    torch.cuda.synchronize()
    print(card().sm_count)

def in_context():
    partition.set_context()
    with torch.autograd.set_multithreading_enabled(False):
        check_all()
    partition.pop_context()

def on_its_stream():
    with torch.cuda.stream(partition.Stream()):
        check_all()

torch.zeros(1, device="cuda")
partition = GreenContext.create(num_sms=int(sys.argv[1]), device_id=0)
for run in (in_context, check_all, on_its_stream):
    run()
thread = threading.Thread(target=in_context)
thread.start()
thread.join()
"""


@pytest.mark.gpu
@pytest.mark.parametrize("sms", [8, 16, 40])
def test_a_green_context_gets_plans_of_its_own(sms):
    result = subprocess.run(
        [sys.executable, "-c", IN_A_PARTITION, str(sms)], capture_output=True, text=True, cwd=TESTS
    )
    assert list(map(int, result.stdout.split())) == [sms, card().sm_count, sms, sms], result.stderr


@pytest.mark.gpu
def test_before_8_0_no_gemm_turns_bfloat16_into_float32():
    """From 8.0 on, the rows of a parameter's gradient are cut into parts, whose sums are float32."""
    tensors = [randn(*shape, dtype=torch.bfloat16, scale=0.1) for shape in gru_shapes(8, 1009, 1920, 16)]
    oracle, gemms = Oracle(references.gru, tensors, units=2), {}
    for capability in [(7, 5), (8, 0)]:
        with po.debug.limit_capability(capability):
            gemms[capability] = [each.kernel for each in po.debug.explain(oracle.check, po.gru)].count(
                "cublas_gemm"
            )
    # The projection, the input's gradient, and three for the weights, which are too wide for `tall_products`.
    # weight_hh's two are cut. No parts divide these rows evenly, so the last of each is a launch more.
    assert gemms == {(7, 5): 5, (8, 0): 7 if card().capability >= 80 else 5}


@pytest.mark.gpu
def test_a_private_operator_refuses_more_tensors_than_it_can_number():
    x, weight = randn(2, 1, 4), randn(12, 4)
    with pytest.raises(RuntimeError, match="parameters do not fit"):
        operands = (x, None, None, [weight] * 70, None, None, None, None, 1, *Options(layers=35))
        torch.ops.paddle_ops._recurrence_backward(*operands, None, None, None, x, x, -1)


def ptx_of(source, architecture, folder):
    if not shutil.which("nvcc") or not torch.version.cuda:
        pytest.skip("needs nvcc")
    csrc, flags = TESTS.parent / "csrc", ["-std=c++20", "--expt-relaxed-constexpr", "-ptx"]
    command = [
        "nvcc",
        *flags,
        f"-arch=compute_{architecture}",
        f"-I{csrc}",
        csrc / source,
        "-o",
        folder / "k.ptx",
    ]
    subprocess.run(command, check=True)
    return (folder / "k.ptx").read_text()


def test_what_a_cluster_sends_is_acquired_at_cluster_scope(tmp_path):
    ptx = ptx_of("ops/fc/split_tiles.cu", "90a", tmp_path)
    kernels = [kernel for kernel in ptx.split(".entry") if "st.async" in kernel]
    assert kernels and all("cp.async.bulk.tensor" in kernel for kernel in kernels)
    assert all("try_wait.parity.acquire.cluster" in kernel for kernel in kernels)


def test_later_cards_get_no_tma(tmp_path):
    """No plan of theirs launches it, and sm_120 would call into the driver for it."""
    assert "bulk" not in ptx_of("ops/fc/split_tiles.cu", "120", tmp_path)
