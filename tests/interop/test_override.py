import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses import FakeTensorMode
from torch.nn import functional
from torch.nn.utils.rnn import pack_sequence
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import paddle_ops as po

from support import needs_torchscript
from support.accuracy import Oracle, outputs_and_gradients, relative_error
from support.launches import kernels
from support.tensors import floats, misaligned, randn

CALLS = {
    "softmax": (lambda x: x.softmax(-1), [(50, 197)]),
    "log_softmax": (lambda x: functional.log_softmax(x, 1), [(4, 500, 6)]),
    "layer_norm": (
        lambda x, w, b: functional.layer_norm(x, (8, 12), w, b, 0.1),
        [(3, 70, 8, 12), (8, 12), (8, 12)],
    ),
    "rms_norm": (lambda x, w: functional.rms_norm(x, (8, 12), w, 0.1), [(3, 70, 8, 12), (8, 12)]),
    "few_rows": (lambda x, w: functional.layer_norm(x, (512,), w), [(3, 512), (512,)]),
    "short_rows": (lambda x, b: functional.layer_norm(x, (7,), None, b), [(300, 7), (7,)]),
}
every_call = pytest.mark.parametrize("name", CALLS)


def make(name, dtype=torch.float32):
    fn, shapes = CALLS[name]
    return fn, [randn(*shape, dtype=dtype) for shape in shapes]


@pytest.mark.filterwarnings("error")
def test_the_last_block_to_end_restores_torch_even_after_an_error(device):
    x = torch.zeros(2, device=device)
    with pytest.raises(ZeroDivisionError), po.override():
        with po.override():
            assert x.softmax(0).tolist() == [0.5, 0.5]
        assert bool(kernels(x.softmax, 0)) == (device == "cuda")
        raise ZeroDivisionError
    assert not kernels(x.softmax, 0)


def test_only_the_first_block_touches_the_dispatcher():
    """The dispatcher has no lock against calls."""
    with po.override():
        inside = torch._C._dispatch_dump("aten::_softmax")
    assert torch._C._dispatch_dump("aten::_softmax") == inside


@pytest.mark.gpu
def test_a_server_may_enter_it_for_each_request():
    lstm, x = nn.LSTM(8, 24).cuda(), randn(5, 3, 8)

    def answer():
        return functional.rms_norm(lstm(x)[0], [24]).softmax(-1)

    def request(number):
        with po.override() if number % 3 else contextlib.nullcontext():
            return answer()

    with ThreadPoolExecutor(8) as pool:
        answers = torch.stack(list(pool.map(request, range(2000))))
    torch.testing.assert_close(answers, answer().expand_as(answers))
    assert not kernels(answer)


@pytest.mark.gpu
@every_call
@floats
def test_both_passes_run_our_kernels(name, dtype):
    fn, tensors = make(name, dtype)
    oracle = Oracle(fn, [misaligned(tensor) for tensor in tensors])
    with po.override():
        passes = [each for each in kernels(oracle.check, fn) if each != "cast_flat"]  # that aligns an operand
    assert ["grad" in each for each in passes[:2]] == [False, True]
    assert not kernels(oracle.check, fn)


@pytest.mark.gpu
@every_call
def test_either_pass_may_run_outside(name):
    fn, tensors = make(name)
    want, seeds = outputs_and_gradients(fn, tensors)
    leaves = [tensor.requires_grad_() for tensor in tensors]
    theirs = fn(*leaves)
    with po.override():
        ours = fn(*leaves)
        torch.testing.assert_close(torch.autograd.grad(theirs, leaves, seeds), want[1:], rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(torch.autograd.grad(ours, leaves, seeds), want[1:], rtol=1e-4, atol=1e-5)


@pytest.mark.gpu
@every_call
def test_autocast_transforms_and_second_derivatives(name):
    fn, tensors = make(name)

    def results():
        halves = outputs_and_gradients(torch.autocast("cuda")(fn), [x.half() for x in tensors], [tensors[0]])[
            0
        ]
        first = torch.func.grad(lambda x: fn(x, *tensors[1:]).sin().sum())
        return (
            halves,
            torch.func.jvp(first, (tensors[0],), (tensors[0],)),
            torch.vmap(first)(tensors[0][None]),
        )

    want = results()
    with po.override():
        torch.testing.assert_close(results(), want, rtol=5e-3, atol=5e-3)


@pytest.mark.gpu
def test_statistics_edge_cases_and_errors_are_torchs():
    x = randn(5, 3, 8)
    valid = [
        lambda: torch.native_layer_norm(x, (3, 8), None, None, 0.1),
        lambda: x[:0].softmax(1),
        lambda: x[0, 0, 0].softmax(0),
    ]
    want = [call() for call in valid]
    with po.override():
        torch.testing.assert_close([call() for call in valid], want)
        with pytest.raises(IndexError, match="Dimension out of range"):
            x.softmax(3)
        with pytest.raises(RuntimeError, match="normalized_shape"):
            functional.layer_norm(x, (7,))
        with pytest.raises(RuntimeError, match="not implemented"):
            x.int().softmax(0)


@pytest.mark.gpu
def test_other_threads_are_inside_too():
    thread = threading.Thread(target=randn(4, 64).softmax, args=[1])
    with po.override():
        assert kernels(lambda: (thread.start(), thread.join())) == ["softmax_warp"]


RECURRENT = {
    "gru": lambda: nn.GRU(8, 24, 2, batch_first=True),
    "lstm": lambda: nn.LSTM(8, 24, bidirectional=True),
    "rnn": lambda: nn.RNN(8, 24, 2),
    "rnn_relu": lambda: nn.RNN(8, 24, nonlinearity="relu", bias=False),
    "gru_cell": lambda: nn.GRUCell(8, 24),
    "lstm_cell": lambda: nn.LSTMCell(8, 24),
    "rnn_cell": lambda: nn.RNNCell(8, 24, bias=False),
    "rnn_relu_cell": lambda: nn.RNNCell(8, 24, nonlinearity="relu"),
}


@pytest.mark.gpu
@pytest.mark.parametrize("name", RECURRENT)
@pytest.mark.parametrize("autocast", [None, torch.float16, torch.bfloat16], ids=str)
def test_recurrent_operators_give_torchs_results_and_dtypes(name, autocast):
    module, x = RECURRENT[name]().cuda(), randn(5, 3, 8)
    forms = (
        [lambda x: x[0]] if "cell" in name else [lambda x: x, lambda x: pack_sequence([x[:, 0], x[:2, 1]])]
    )
    for form in forms:

        def run(x, form=form):
            with torch.autocast("cuda", autocast, enabled=autocast is not None):
                return [
                    leaf
                    for leaf in tree_leaves(module(form(x)))
                    if leaf is not None and leaf.is_floating_point()
                ]

        want, seeds = outputs_and_gradients(run, [x])
        with po.override():
            got, _ = outputs_and_gradients(run, [x], seeds)
            with torch.inference_mode():
                assert any(kernel.startswith(name.split("_")[0]) for kernel in kernels(run, x))
            assert any("grad" in kernel for kernel in kernels(outputs_and_gradients, run, [x]))
        for ours, stock in zip(got, want, strict=True):
            assert ours.dtype == stock.dtype
            assert relative_error(ours, stock.double()) < (
                2 * torch.finfo(autocast).eps if autocast else 1e-5
            )


COMPOSITES = RECURRENT | {
    "rms_norm": lambda: nn.RMSNorm(8),
    "group_norm": lambda: nn.GroupNorm(2, 8),
    "cross_entropy": lambda: lambda x: functional.cross_entropy(x, x.argmax(1)),
}


@pytest.mark.skipif(not torch.version.cuda, reason="needs a CUDA build of torch")
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", ["lstm_cell", "rnn_cell", "rms_norm", "group_norm", "cross_entropy"])
def test_a_compilers_dispatcher_gets_past_our_kernels(name, mode):
    with po.override():
        pass
    with FakeTensorMode(), enable_python_dispatcher(), mode(), torch.device("cuda"):
        assert tree_leaves(COMPOSITES[name]()(torch.empty(3, 8)))[0].is_cuda


@pytest.mark.gpu
@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize("name", sorted(COMPOSITES.keys() - {"gru_cell"}))  # torch cannot trace that one
def test_stock_modules_compile_inside_a_block_and_after_one(name, inside):
    torch.compiler.reset()
    with torch.device("cuda"):
        module = COMPOSITES[name]()

    def run(x):
        return module(x)

    want, seeds = outputs_and_gradients(run, [x := randn(3, 8)])
    with po.override():
        pass
    with po.override() if inside else contextlib.nullcontext():
        got, _ = outputs_and_gradients(torch.compile(run, backend="aot_eager"), [x], seeds)
    torch.testing.assert_close(got, want)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["rms_norm", "layer_norm", "cross_entropy", "lstm", "gru_cell"])
@pytest.mark.parametrize("inside", ["forward", "backward"])
def test_a_checkpoint_may_have_only_one_pass_inside(name, inside):
    lstm, cell, x = nn.LSTM(8, 8).cuda(), nn.GRUCell(8, 8).cuda(), randn(5, 8).requires_grad_()
    function = {
        "rms_norm": lambda x: functional.rms_norm(x, [8]),
        "layer_norm": lambda x: functional.layer_norm(x, [8]),
        "cross_entropy": lambda x: functional.cross_entropy(x, torch.arange(5, device="cuda")),
        "lstm": lambda x: lstm(x)[0],
        "gru_cell": cell,
    }[name]
    with po.override() if inside == "forward" else contextlib.nullcontext():
        loss = checkpoint(function, x, use_reentrant=False).sin().sum()
    with po.override() if inside == "backward" else contextlib.nullcontext():
        got = torch.autograd.grad(loss, x)
    torch.testing.assert_close(got, torch.autograd.grad(function(x).sin().sum(), x))


@pytest.mark.gpu
@needs_torchscript
def test_a_scripted_lstm_gains_and_bad_arguments_get_torchs_error():
    scripted, x = torch.jit.script(nn.Sequential(nn.LSTM(8, 24)).cuda()), randn(5, 3, 8)
    want = scripted(x)
    with po.override():
        assert any(name.startswith("lstm") for name in kernels(scripted, x))
        torch.testing.assert_close(scripted(x), want)
        with pytest.raises(RuntimeError, match="input has inconsistent input_size"):
            nn.GRUCell(9, 4).cuda()(x[0])


@pytest.mark.gpu
def test_slow_casts_run_our_kernel_and_the_others_torchs():
    x = randn(4, 6, 5, 3, dtype=torch.bfloat16).to(memory_format=torch.channels_last)
    wide, linear = x.float(), nn.Linear(3, 3, device="cuda")
    with po.override():
        assert kernels(x.float) == kernels(x.half) == ["cast_flat"]
        assert torch.equal(x.float(), wide) and x.float().stride() == wide.stride()
        assert not kernels(wide.bfloat16) and not kernels(x.to, "cpu", torch.float32)
        assert x.to(torch.float32, memory_format=torch.contiguous_format).is_contiguous()
        assert torch.equal(torch._neg_view(x).float(), -wide)
        with torch.autocast("cuda", torch.bfloat16):
            total = linear(wide).float().sum()
        assert kernels(total.backward).count("cast_flat") == 2  # of both parameters' gradients
