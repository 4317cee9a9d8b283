"""A GRU under autocast and torch's precision flags, over many calls."""

import copy
import functools
import os
import subprocess
import sys

import pytest
import torch
from paths import every_strategy, over
from support import Oracle, outputs_and_gradients, poisoned, randn, relative_error

import paddle_ops as po

in_bfloat16 = torch.autocast("cuda", torch.bfloat16, enabled=torch.cuda.is_available())
BFLOAT16_GRUS = [path for path in every_strategy() if path.op == "gru" and path.dtype == torch.bfloat16]


def test_each_call_in_an_autocast_block_sees_the_current_weights(device):
    gru = po.convert(torch.nn.GRU(4, 4, device=device))
    x, hx = torch.ones(3, 1, 4, device=device), torch.ones(1, 1, 4, device=device)
    calls = [lambda: gru(x, hx)[0], lambda: po.gru(x, hx[0], *gru.parameters())[0]]
    with torch.autocast(device, torch.float16):
        for call in calls:
            gru.reset_parameters()
            call()
            for parameter in gru.parameters():
                parameter.data.zero_()
            assert call()[:, 0, 0].tolist() == [0.5, 0.25, 0.125]


@pytest.mark.parametrize(("batch", "options"), [(1, {}), (300, {}), (2, {"reset_after": False})])
def test_a_stream_of_frames_is_as_accurate_as_one_call(device, batch, options):
    """With the update gate near 1, each step changes the state by less than bfloat16 can tell."""
    gru = po.nn.GRU(64, 256, device=device, **options).requires_grad_(False)
    gru.bias_hh_l0[256:512] += 6
    frames, state = randn(1000, batch if device == "cuda" else 1, 64, device=device), None
    exact = copy.deepcopy(gru).double()(frames.double())[1]
    with torch.autocast(device, torch.bfloat16):
        whole = gru(frames)[1]
        for frame in frames.split(1):
            output, state = gru(frame, state)
    assert (output.dtype, state.dtype, whole.dtype) == (torch.bfloat16, torch.float32, torch.float32)
    assert max(relative_error(state, exact), relative_error(whole, exact)) < 0.01


@pytest.mark.gpu
@over(BFLOAT16_GRUS)
def test_a_float32_state_passes_through_every_strategy_unrounded(path):
    x, hx, *parameters = path.make_inputs()
    hx = torch.randn_like(hx, dtype=torch.float32)
    parameters[3].view(3, -1)[1] = 40  # the update gate keeps all of the state
    options = {"resets": None} if path.options.get("masked") else {}
    with poisoned(), in_bfloat16:
        torch.testing.assert_close(path.ours(x, hx, *parameters, **options)[1], hx, rtol=1e-5, atol=1e-5)


@pytest.mark.gpu
@over(BFLOAT16_GRUS)
def test_both_passes_are_accurate_with_a_float32_state(path):
    x, hx, *parameters = path.make_inputs()

    def widened(fn, x, hx, *parameters):
        output, h_n = fn(x, hx.to(x.dtype), *parameters)
        return output, h_n.to(hx.dtype)

    oracle = Oracle(functools.partial(widened, path.formula), [x, hx.float(), *parameters], units=2)
    oracle.check(in_bfloat16(path.ours), torch.finfo(torch.bfloat16).eps)


@pytest.mark.gpu
def test_float32_states_in_both_directions_and_in_second_derivatives():
    gru, tensors = po.nn.GRU(5, 13, 2, bidirectional=True, device="cuda"), [randn(6, 3, 5), randn(4, 3, 13)]
    want, seeds = outputs_and_gradients(gru, tensors)
    got, _ = outputs_and_gradients(in_bfloat16(gru), tensors, seeds)
    leaves = [tensor.requires_grad_() for tensor in tensors]
    results = in_bfloat16(gru)(*leaves)
    again = torch.autograd.grad(results, leaves, [seeds[0].bfloat16(), seeds[1]], create_graph=True)
    for result, exact in zip([*got, *again], want + want[2:], strict=True):
        assert relative_error(result, exact.double()) < 0.02


FLOAT32_ERROR = """
import copy, torch, paddle_ops as po
torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.enabled = {matmul}, {cudnn}
modules = [po.nn.GRU(256, 256), po.nn.GRUCell(256, 256), po.nn.Linear(256, 256)]
for module, x in zip(modules, [torch.randn(20, 64, 256), *torch.randn(2, 512, 256)]):
    exact, got = copy.deepcopy(module).double()(x.double())[0], module.cuda()(x.cuda())[0].cpu()
    print(((got - exact).norm() / exact.norm()).item())
"""


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("matmul", "cudnn", "variables"), [(False, False, {}), (True, True, {"NVIDIA_TF32_OVERRIDE": "0"})]
)
def test_tf32_is_off_wherever_it_is_in_torch(matmul, cudnn, variables):
    command = [sys.executable, "-c", FLOAT32_ERROR.format(matmul=matmul, cudnn=cudnn)]
    errors = subprocess.check_output(command, env=os.environ | variables, text=True).split()
    assert len(errors) == 3 and max(map(float, errors)) < 1e-6


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.int64, torch.int32], ids=str)
def test_a_cuda_graph_reads_pinned_lengths_at_each_replay(dtype):
    gru, x, weight = po.nn.GRU(4, 24, device="cuda"), randn(5, 2, 4), randn(8, 24)
    lengths, rows = torch.tensor([3, 3], dtype=dtype).pin_memory(), randn(6, 24)

    def run():
        return *gru(x, lengths=lengths), po.dynamic_gru(rows, lengths, weight)

    run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = run()
    lengths.copy_(torch.tensor([5, 1]))
    graph.replay()
    torch.testing.assert_close(captured, run())
