"""What we rely on in torch's private API: a test for each function of the two files that may use it.

If one fails beside a new torch, mend the function of its name.
"""

import ast
import re
from pathlib import Path

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd import forward_ad
from torch.jit._trace import trace  # no longer public in 2.16, whose older ONNX exporter still traces
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import BaseTorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

import paddle_ops as po
from paddle_ops import _torch_internals as internals
from paddle_ops._loading import extension

from support.launches import GUARD_BYTES, bytes_past, kernels, poisoned
from support.tensors import randn

ROOT = Path(__file__).parents[2]
PYTHON_FILE, CPP_FILE = ROOT / "paddle_ops/_torch_internals.py", ROOT / "csrc/binding/torch_internals.h"


def meta(*shape, **options):
    return torch.empty(shape, device="meta", **options)


def test_each_has_a_test():
    names = re.findall(r"^(?:def|class) ([^_\W]\w+)", PYTHON_FILE.read_text(), re.M)
    names += re.findall(r"^(?:inline|void) .*?(\w+)\(", CPP_FILE.read_text(), re.M)
    assert len(names) > 30
    assert [name for name in names if f"test_{name}" not in globals()] == []


def test_no_other_python_file_uses_private_api():
    """A name is ours if the package defines it. Operators have stable schemas, whatever their names."""
    package = ROOT / "paddle_ops"
    files = {
        path: path.read_text()
        for path in [*package.glob("*.py"), *package.glob("nn/*.py"), *package.glob("_foreign/*.py")]
    }
    text = "".join(source for path, source in files.items() if path != PYTHON_FILE)
    ours = set(re.findall(r"(?:def |class |^ *|self\.)(_\w+)(?:\(|:| =)", text, re.M))
    ours |= {path.stem for path in files} | set(re.findall(r"def (_\w+)\(self", files.pop(PYTHON_FILE)))

    def is_foreign(node):
        if isinstance(node, ast.Import | ast.ImportFrom):
            return re.search(r"^\w+ torch\b.*[. ]_", ast.unparse(node))
        if not isinstance(node, ast.Attribute) or not re.match("_[a-zA-Z]", node.attr):
            return False
        return node.attr not in ours and not re.search(
            r"\b(aten|paddle_ops|ours|operators)\b", ast.unparse(node.value)
        )

    nodes = ((path, node) for path, source in files.items() for node in ast.walk(ast.parse(source)))
    assert [f"{path.name}: {ast.unparse(node)}" for path, node in nodes if is_foreign(node)] == []


def test_no_other_cpp_file_uses_private_api():
    private = r"\b(?:at|c10|torch)::(?:\w+::)*(?:impl|detail)::\w+|unsafe[A-Z_]\w+|\._\w+\(|\"torch\._\w+"
    files = [path for path in ROOT.glob("csrc/binding/*.*") if path != CPP_FILE]
    assert re.search(private, CPP_FILE.read_text())
    assert [(path.name, use) for path in files for use in re.findall(private, path.read_text())] == []


# ---- Python.


def test_is_stand_in():
    with FakeTensorMode():
        fake = torch.empty(2)
    assert internals.is_stand_in(fake) and not internals.is_stand_in(torch.empty(2))


def test_overrides_torch():
    class Subclass(torch.Tensor):
        pass

    kinds = (Subclass, torch.Tensor, torch.nn.Parameter, type(None))
    assert [internals.overrides_torch(kind) for kind in kinds] == [True, False, False, False]


def test_has_function_mode():
    with torch.device("cpu"):
        assert not internals.has_function_mode()
        with BaseTorchFunctionMode():
            assert internals.has_function_mode()


def test_is_exporting():
    class Asks(torch.nn.Module):
        def forward(self, x):
            return x + internals.is_exporting()

    zero = torch.zeros(1)
    assert torch.compile(Asks(), backend="eager", fullgraph=True)(zero) == 0
    for strict in (False, True):
        assert torch.export.export(Asks(), (zero,), strict=strict).module()(zero) == 1


def test_is_under_torch_func():
    """Of both files."""

    def ask():
        return internals.is_under_torch_func(), not extension.suits_kernels(meta(2))

    answers = [ask()]
    torch.vmap(lambda x: (answers.append(ask()), x)[1])(torch.zeros(2))
    assert answers == [(False, False), (True, True)]


def test_untraced():
    def function(x):
        with internals.untraced():
            x.sin()
            assert not torch.jit.is_tracing()
        return x.cos()

    assert "aten::cos" in str(trace(function, torch.zeros(2), check_trace=False).graph)


def test_parameters_of():
    gru = torch.nn.GRU(2, 3, 2, bidirectional=True)
    assert list(map(id, internals.parameters_of(gru, torch.nn.GRU))) == list(map(id, gru.parameters()))
    assert internals.parameters_of(gru, torch.nn.GRU, ["bias_hh_l1"])[0] is gru.bias_hh_l1


def test_weight_and_bias():
    linear = torch.nn.Linear(2, 3, bias=False)
    weight, bias = internals.weight_and_bias(linear, torch.nn.Linear)
    assert weight is linear.weight and bias is None


def test_is_autocast_operator():
    assert all(map(internals.is_autocast_operator, ["layer_norm", "pow", "rsqrt"]))
    assert not any(map(internals.is_autocast_operator, ["mul", "mean", "get"]))


def test_children_of():
    relu = torch.nn.ReLU()
    assert internals.children_of(torch.nn.Sequential(relu, relu)) == {"0": relu, "1": relu}


HOOKS = ["forward_hook", "forward_pre_hook", "full_backward_hook", "full_backward_pre_hook"]


@pytest.mark.parametrize("hook", HOOKS)
def test_has_hooks(hook):
    module = torch.nn.ReLU()
    with getattr(module, f"register_{hook}")(print):
        assert internals.has_hooks(module)
    assert not internals.has_hooks(module)


@pytest.mark.parametrize("hook", HOOKS)
def test_has_global_hooks(hook, monkeypatch):
    monkeypatch.setattr(torch.nn.modules.module, "_global_is_full_backward_hook", None)  # torch leaves it set
    with getattr(torch.nn.modules.module, f"register_module_{hook}")(print):
        assert internals.has_global_hooks()
    assert not internals.has_global_hooks()


def test_is_wrapped():
    module = torch.nn.ReLU()
    assert not internals.is_wrapped(module)
    module.compile(backend="eager")
    assert internals.is_wrapped(module)


def test_flatten_weights():
    gru, calls = torch.nn.GRU(2, 3), []
    gru.flatten_parameters = lambda: calls.append("flatten")
    internals.flatten_weights(gru)
    assert calls == ["flatten"]


def test_RNNWithWeightList():
    gru = internals.RNNWithWeightList("GRU", 2, 3)
    gru.register_parameter("weight_hh_l0", torch.nn.Parameter(torch.zeros(9, 3)))
    gru._refresh_weight_list()
    assert list(map(id, gru._weight_list())) == list(map(id, gru.parameters()))


def test_hide_from_fake_kernel():
    with FakeTensorMode():
        x, weight, batch_sizes = meta(5, 4), meta(12, 4), torch.empty(2, dtype=torch.int64)
        tensors = (x, None, None, [weight, weight], None, None, batch_sizes, None)
        assert torch.ops.paddle_ops._rnn_forward(*tensors, 3, [1], False)[1].shape == (1, 3, 4)


def test_outside_graphs():
    ask = internals.outside_graphs(lambda: torch.compiler.is_dynamo_compiling())
    assert torch.compile(lambda x: x + ask(), backend="eager")(torch.zeros(1)) == 0


def test_let_dynamo_trace():
    def compile_and_run(gru):
        return torch.compile(lambda x: gru(x)[0], backend="eager", fullgraph=True)(meta(4, 1, 2))

    assert compile_and_run(po.nn.GRU(2, 3, device="meta")).shape == (4, 1, 3)
    assert not torch._dynamo.config.allow_rnn


def test_register_decompositions():
    from torch._inductor import decomposition, lowering

    softmax = torch.ops.paddle_ops._softmax_forward.default
    decompose = decomposition.select_decomp_table()[softmax]
    assert decompose(meta(4096, 64), 1, False, torch.float32).shape == (4096, 64)
    assert decompose(meta(1, 32000), 1, False, torch.float32) is NotImplemented
    assert softmax in lowering.lowerings


def test_compiles_ahead_of_time():
    from torch._inductor.virtualized import V

    assert not internals.compiles_ahead_of_time()
    with V.set_aot_compilation(True):
        assert internals.compiles_ahead_of_time()


# ---- C++, through the calls that use it.


@pytest.mark.gpu
def test_current_stream():
    """A graph holds only what was launched on the stream that it captures."""
    x, graph = torch.zeros(8, device="cuda"), torch.cuda.CUDAGraph()
    po.cast(x, torch.int32)
    with torch.cuda.graph(graph):
        result = po.cast(x, torch.int32)
    x.fill_(7)
    graph.replay()
    assert result.tolist() == [7] * 8


@pytest.mark.gpu
def test_allocate_on_current_gpu():
    """A size that is not whole packs takes scratch for its padded copies."""
    operands = (randn(9, 2, 5), None, randn(15, 5), randn(15, 5))
    torch.cuda.reset_peak_memory_stats()
    results = po.gru(*operands)
    assert results and torch.cuda.max_memory_allocated() > torch.cuda.memory_allocated()


@pytest.mark.gpu
def test_current_blas_handle():
    x, weight = randn(9, 8, dtype=torch.float64), randn(7, 8, dtype=torch.float64)
    assert kernels(po.linear, x, weight) == ["cublas_gemm"]
    torch.testing.assert_close(po.linear(x, weight), x @ weight.T)


@pytest.mark.gpu
def test_empty_on_gpu():
    x = randn(3, 5)
    result = po.softmax(x)
    assert (result.device, result.shape, result.stride()) == (x.device, x.shape, x.stride())


@pytest.mark.gpu
def test_no_elements_on_gpu():
    x = randn(3, 8)
    _, unkept = torch.ops.paddle_ops._fc_forward(x, x, None, 0, False)
    assert (unkept.device, unkept.dtype, unkept.clone().shape) == (x.device, x.dtype, (0,))


@pytest.mark.gpu
def test_replace_storage():
    with poisoned():
        assert len(bytes_past(po.softmax(randn(3, 5)))) == GUARD_BYTES


@pytest.mark.gpu
def test_reshape_in_place():
    with po.override():
        _, mean, _ = torch.native_layer_norm(randn(3, 4, 5), (4, 5), None, None, 1e-5)
    assert mean.shape == (3, 1, 1)


def run_gru(device):
    x, weight = (randn(*shape, device=device).requires_grad_() for shape in [(3, 2, 4), (12, 4)])
    return po.gru(x, None, weight, weight)


def test_untracked_view():
    assert not run_gru("meta")[1].detach_().requires_grad


def test_is_tracing():
    answers = []
    trace(lambda x: (answers.append(extension.suits_kernels(x)), x)[1], meta(2), check_trace=False)
    assert answers == [False] and extension.suits_kernels(meta(2))


def test_has_dispatch_mode():
    with FlopCounterMode(display=False):
        assert not extension.suits_kernels(meta(2))
    with FakeTensorMode():
        assert extension.suits_kernels(meta(2))


def test_has_saved_tensor_hooks():
    assert not extension.may_be_recomputed()
    with torch.autograd.graph.save_on_cpu():
        assert extension.may_be_recomputed()


def test_has_tangent():
    with forward_ad.dual_level():
        assert not extension.suits_kernels(forward_ad.make_dual(meta(2), meta(2)))


def test_without_autocast():
    """Autocast must not narrow the reference's own products, which are in float32."""
    x, weight = randn(5, 2, 64, device="cpu").half(), randn(192, 64, device="cpu", scale=0.1).half()
    want, _ = po.gru(x, None, weight, weight, reset_after=False)
    with torch.autocast("cpu", torch.float16):
        got, _ = po.gru(x, None, weight, weight, reset_after=False)
    assert torch.equal(got, want)


@pytest.mark.gpu
def test_backward_retains_graph():
    """The gates stay as they were only in a pass that retains its graph."""
    loss, versions = run_gru_keeping_saved()
    loss.backward(retain_graph=True)
    assert not any(versions())


@pytest.mark.gpu
def test_mark_overwritten():
    loss, versions = run_gru_keeping_saved()
    loss.backward()
    assert sum(versions()) == 1


def run_gru_keeping_saved():
    """The loss, and a function that says by how much each saved tensor's version has risen."""
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: (saved.append((x, x._version)), x)[1], lambda x: x
    ):
        output, _ = run_gru("cuda")
    return output.sum(), lambda: [tensor._version - version for tensor, version in saved]


def test_drop_tensors_to_save():
    storages = []

    def refuse(tensor):
        storages.append(StorageWeakRef(tensor.untyped_storage()))
        raise ZeroDivisionError

    x = meta(2, 3, requires_grad=True)
    with pytest.raises(ZeroDivisionError), torch.autograd.graph.saved_tensors_hooks(refuse, print):
        po.softmax(x)
    assert [storage.expired() for storage in storages] == [True]
