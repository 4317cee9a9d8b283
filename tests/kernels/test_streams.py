"""Other streams' work: threads that share a module, and collectives that hold SMs."""

import contextlib
import gc
import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import paddle_ops as po

from support.launches import card
from support.tensors import randn

pytestmark = pytest.mark.gpu


@pytest.mark.filterwarnings("ignore:The AccumulateGrad node's stream")
def test_threads_that_share_a_projected_lstm_get_the_same_gradients():
    """Autograd would add up `weight_hr`'s three gradients on another thread's stream, and free them to it."""
    modules = [po.nn.LSTM(64, 256, 2, proj_size=size, device="cuda") for size in (85, 0)]
    x = randn(50, 8, 64)

    def gradients(lstm):
        output, states = lstm(x)
        loss = sum(each.square().sum() for each in (output, *states))
        return torch.cat([each.flatten() for each in torch.autograd.grad(loss, list(lstm.parameters()))])

    def count_wrong(_):
        with torch.cuda.stream(torch.cuda.Stream()):
            pairs = list(zip(modules, want, strict=True)) * 40
            return sum((gradients(lstm) != right).any() for lstm, right in pairs).item()

    want = list(map(gradients, modules))
    torch.cuda.synchronize()
    with ThreadPoolExecutor(8) as pool:
        assert sum(pool.map(count_wrong, range(8))) == 0


HOLD_SMS = """
__device__ long long nanoseconds() {
  long long now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

extern "C" __global__ void hold(volatile int* released) {
  for (long long start = nanoseconds(); !*released && nanoseconds() - start < 5000000000;) {}
}
"""


def runs_beside(stream):
    """Whether a kernel of torch's on the current stream ends while the other stream is busy."""
    time.sleep(0.2)
    torch.cuda._sleep(1)
    ended = torch.cuda.current_stream().record_event()
    time.sleep(0.5)
    return ended.query() and not stream.query()


@contextlib.contextmanager
def collective(sms):
    """Holds whole SMs on another stream until the block ends, or for five seconds. Yields that stream."""
    hold = torch.cuda._compile_kernel(HOLD_SMS, "hold")
    hold.set_shared_memory_config(shared_bytes := card().shared_per_block)
    torch.cuda._sleep(1)  # loads the kernel
    for _ in range(4):  # two streams can share a hardware queue
        released, stream = torch.zeros(1, dtype=torch.int32).pin_memory(), torch.cuda.Stream()
        with torch.cuda.stream(stream):
            hold((sms, 1, 1), (1024, 1, 1), [released], shared_bytes)
        try:
            if runs_beside(stream):
                yield stream
                return
        finally:
            released.fill_(1)
            stream.synchronize()
    pytest.skip("not even torch's kernels run beside another stream's, as when many processes share the card")


@pytest.mark.parametrize(
    ("make", "shape", "capability"),
    [
        (lambda: nn.LSTM(512, 512), (50, 64, 512), (9, 0)),
        (lambda: nn.LSTM(256, 256), (50, 64, 256), (8, 0)),
        (lambda: nn.LayerNorm(16384), (4096, 16384), (8, 0)),
    ],
    ids=["lstm", "lstm_sm80", "norm_sm80"],
)
def test_no_grid_waits_for_a_collective(make, shape, capability, process_group, tf32):
    if "PYTEST_XDIST_WORKER" in os.environ:
        pytest.skip("needs the card to itself: among many processes, torch's own LSTM waits too")
    module, x = po.convert(make().cuda()), randn(*shape).requires_grad_()

    def step():
        output = module(x)
        (output if isinstance(output, torch.Tensor) else output[0]).sum().backward()
        torch.cuda.current_stream().synchronize()

    with po.debug.limit_capability(capability), torch.cuda.stream(torch.cuda.Stream()):
        step(), step()  # loading a kernel, or allocating, waits for the whole card
        gc.collect()  # and so does freeing an earlier test's graph
        with collective(sms=16) as stream:
            start = time.monotonic()
            step()
            assert not stream.query(), f"the step took {time.monotonic() - start:.2f} s"
