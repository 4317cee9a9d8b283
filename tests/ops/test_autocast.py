"""Dtypes and errors under autocast."""

import copy
import functools

import pytest
import torch
from torch.utils._pytree import tree_leaves

import paddle_ops as po

from support.accuracy import Oracle, outputs_and_gradients, relative_error
from support.launches import kernels, poisoned
from support.modules import every_layer
from support.ops import differentiable_ops, make
from support.paths import every_strategy, over
from support.tensors import randn

in_bfloat16 = torch.autocast("cuda", torch.bfloat16, enabled=torch.cuda.is_available())
BFLOAT16_GRUS = [path for path in every_strategy() if path.op == "gru" and path.dtype == torch.bfloat16]


def test_each_call_in_an_autocast_block_sees_the_current_weights(device):
    gru = po.nn.GRU(4, 4, device=device)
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


@pytest.mark.gpu
@differentiable_ops
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_autocast_of_each_op(name, dtype):
    fn, tensors = make(name, "cuda")
    got, seeds = outputs_and_gradients(torch.autocast("cuda", dtype)(fn), tensors)
    is_row_op = any(word in name for word in ("softmax", "norm", "cross_entropy"))
    assert got[0].dtype == (torch.float32 if is_row_op else dtype)
    for result, want in zip(got, outputs_and_gradients(fn, tensors, seeds)[0], strict=True):
        assert relative_error(result, want.double()) < 20 * torch.finfo(dtype).eps


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_autocast(dtype):
    modules = [
        po.nn.Linear(8, 16),
        po.nn.GRU(16, 16),
        po.nn.LayerNorm(16),
        po.nn.Linear(16, 4),
        po.nn.LogSoftmax(-1),
    ]
    model, x, dtypes = torch.nn.ModuleList(modules).cuda(), randn(5, 3, 8), []
    with torch.autocast("cuda", dtype):
        for module in model:
            x = module(x)[0] if isinstance(module, po.nn.GRU) else module(x)
            dtypes.append(x.dtype)
    x[..., 0].sum().backward()
    assert dtypes == [dtype, dtype, torch.float32, dtype, torch.float32]
    assert all(p.grad.dtype == torch.float32 and p.grad.abs().sum() > 0 for p in model.parameters())


@pytest.mark.gpu
@every_layer
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("cudnn", [True, False])
def test_a_converted_recurrent_layer_has_torchs_dtypes_and_error(name, dtype, cudnn):
    stock, x = getattr(torch.nn, name)(32, 64, 2).cuda(), randn(40, 8, 32)
    ours, exact = po.convert(copy.deepcopy(stock)), copy.deepcopy(stock).double()(x.double())
    with torch.backends.cudnn.flags(enabled=cudnn), torch.autocast("cuda", dtype):
        results = [tree_leaves(each) for each in (ours(x), stock(x), exact)]
        assert kernels(ours, x) or not cudnn
    for got, want, truth in zip(*results, strict=True):
        assert got.dtype == want.dtype
        assert relative_error(got, truth) < 2 * relative_error(want, truth)
