"""What we rely on in torch's private API: a test for each function that reads or patches it.

If one fails beside a new torch, mend the function of its name.
"""

import ast
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.jit._trace import trace  # no longer public in 2.16, whose older ONNX exporter still traces
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import BaseTorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

import paddle_ops as po
from paddle_ops._interop import inductor, internals, tracers
from paddle_ops._loading import extension
from paddle_ops._ops.recurrence import Options

from support.launches import GUARD_BYTES, bytes_past, kernels, poisoned
from support.tensors import randn

ROOT = Path(__file__).parents[2]
INTEROP, COMMON = ROOT / "paddle_ops/_interop", ROOT / "csrc/binding/common"


def meta(*shape, **options):
    return torch.empty(shape, device="meta", **options)


def test_each_has_a_test():
    python = (INTEROP / "internals.py").read_text() + (INTEROP / "tracers.py").read_text()
    names = re.findall(r"^def ([^_\W]\w+)", python, re.M)
    names += re.findall(r"^(?:inline|void) .*?(\w+)\(", (COMMON / "torch_internals.h").read_text(), re.M)
    assert len(names) > 30
    assert [name for name in names if f"test_{name}" not in globals()] == []


def test_no_other_python_folder_uses_private_api():
    """A name is ours if the package defines it. Operators have stable schemas, whatever their names."""
    paths = [path for path in INTEROP.parent.rglob("*.py") if not {"_interop", "_build"} & set(path.parts)]
    files = {path: path.read_text() for path in paths}
    ours = set(re.findall(r"(?:def |class |^ *|self\.)(_\w+)(?:\(|:|,| =)", "".join(files.values()), re.M))

    def is_foreign(node):
        if isinstance(node, ast.Import | ast.ImportFrom):
            return re.search(r"^\w+ torch\b.*[. ]_", ast.unparse(node))
        if not isinstance(node, ast.Attribute) or not re.match("_[a-zA-Z]", node.attr):
            return False
        return node.attr not in {*ours, "_replace"} and not re.search(
            r"\b(aten|paddle_ops|ours|_?operators|formulas|copyreg)\b", ast.unparse(node.value)
        )

    nodes = ((path, node) for path, source in files.items() for node in ast.walk(ast.parse(source)))
    assert [f"{path.name}: {ast.unparse(node)}" for path, node in nodes if is_foreign(node)] == []


def test_no_other_cpp_file_uses_private_api():
    private = r"\b(?:at|c10|torch)::(?:\w+::)*(?:impl|detail)::\w+|unsafe[A-Z_]\w+|\._\w+\(|\"torch\._\w+"
    files = [path for path in COMMON.parent.glob("*/*") if path.stem not in ("torch_internals", "snapshot")]
    assert re.search(private, (COMMON / "torch_internals.h").read_text())
    assert [(path.name, use) for path in files for use in re.findall(private, path.read_text())] == []


# ---- Python.


def test_is_compilers_tensor():
    with FakeTensorMode():
        fake = torch.empty(2)
    assert internals.is_compilers_tensor(fake) and not internals.is_compilers_tensor(torch.empty(2))


def test_is_in_forward_ad():
    with forward_ad.dual_level():
        assert internals.is_in_forward_ad()
    assert not internals.is_in_forward_ad()


def test_writes_in_place():
    operators = [torch.ops.aten.add_.Tensor, torch.ops.aten.add.out, torch.ops.aten.add.Tensor]
    assert list(map(internals.writes_in_place, operators)) == [True, True, False]


def test_decomposition_of():
    x = torch.randn(3)
    torch.testing.assert_close(internals.decomposition_of(torch.ops.aten.silu.default)(x), x * x.sigmoid())
    assert internals.decomposition_of(torch.ops.aten.mm.default) is None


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


def test_process_groups(tmp_path):
    groups = internals.process_groups()
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", world_size=1, rank=0)
    count = len(groups)
    torch.distributed.destroy_process_group()
    assert (count, len(groups)) == (1, 0)


def test_unobserved():
    def function(x):
        with BaseTorchFunctionMode(), FlopCounterMode(display=False), internals.unobserved():
            x.sin()
            assert extension.suits_kernels(meta(2)) and not torch.overrides.has_torch_function([x])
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


def test_registered():
    relu = torch.nn.ReLU()
    assert internals.registered(torch.nn.Sequential(relu, relu), "modules") == {"0": relu, "1": relu}


HOOKS = ["forward_hook", "forward_pre_hook", "full_backward_hook", "full_backward_pre_hook"]


@pytest.mark.parametrize("hook", HOOKS)
def test_is_bare(hook):
    module = torch.nn.ReLU()
    with getattr(module, f"register_{hook}")(print):
        assert not internals.is_bare(module)
    assert internals.is_bare(module)
    module.compile(backend="eager")
    assert not internals.is_bare(module)


def fsdp_hook(module, args):
    return (args[0] + 1,)


fsdp_hook.__module__ = "torch.distributed.fsdp._fully_shard"  # tests/convert/ has the real ones


@pytest.mark.parametrize("hook", HOOKS)
def test_is_bare_but_for_fsdp(hook):
    module = torch.nn.ReLU()
    module.register_forward_pre_hook(fsdp_hook)
    with getattr(module, f"register_{hook}")(print):
        assert not internals.is_bare_but_for_fsdp(module)
    assert internals.is_bare_but_for_fsdp(module) and not internals.is_bare(module)


def test_call_with_forward():
    module, x = torch.nn.ReLU(), torch.tensor(2.0)
    assert internals.call_with_forward(module, torch.neg, x) == -2
    module.register_forward_pre_hook(fsdp_hook)
    assert internals.call_with_forward(module, torch.neg, x) == -3
    assert module(x) == 3


def test_version_of():
    x = torch.zeros(2)
    before = internals.version_of(x)
    x[0] = 1
    assert internals.version_of(x) != before
    with torch.inference_mode():
        assert internals.version_of(torch.zeros(2)) == 0


def test_map_instances():
    assert internals.map_instances(int, str, ((1, [2.0, 3]), {"a": 4})) == (("1", [2.0, "3"]), {"a": "4"})


def test_a_tensor_without_values():
    class Hollow(internals.TensorWithoutValues):
        REFUSAL = "hollow"

    tensor = Hollow.create((2, 3), torch.float16, torch.device("cpu"), False)
    assert Hollow.describe(torch.Tensor.size, (tensor,), {}) == (2, 3)
    with pytest.raises(RuntimeError, match="hollow"):
        tensor + 1


@pytest.mark.parametrize("hook", HOOKS)
def test_has_global_hooks(hook, monkeypatch):
    monkeypatch.setattr(torch.nn.modules.module, "_global_is_full_backward_hook", None)  # torch leaves it set
    with getattr(torch.nn.modules.module, f"register_module_{hook}")(print):
        assert internals.has_global_hooks()
    assert not internals.has_global_hooks()


def test_has_patched_recurrent_functions(monkeypatch):
    assert not internals.has_patched_recurrent_functions()
    monkeypatch.setitem(vars(torch._VF), "gru", lambda *_: (None, None))
    assert internals.has_patched_recurrent_functions()
    assert torch.nn.GRU(2, 2)(torch.zeros(1, 1, 2)) == (None, None)


def test_flatten_weights():
    gru, calls = torch.nn.GRU(2, 3), []
    gru.flatten_parameters = lambda: calls.append("flatten")
    internals.flatten_weights(gru)
    assert calls == ["flatten"]


def test_let_fx_keep_whole():
    graph = torch.fx.symbolic_trace(torch.nn.Sequential(po.nn.GRU(2, 3))).graph
    assert [node.op for node in graph.nodes] == ["placeholder", "call_module", "output"]


def test_hide_from_fake_kernel():
    with FakeTensorMode():
        x, weight, batch_sizes = meta(5, 4), meta(12, 4), torch.empty(2, dtype=torch.int64)
        tensors = (x, None, None, [weight, weight], None, None, batch_sizes, None)
        assert torch.ops.paddle_ops._recurrence_forward(*tensors, 3, *Options(), False)[1].shape == (1, 3, 4)


def test_outside_graphs():
    ask = tracers.outside_graphs(lambda: torch.compiler.is_dynamo_compiling())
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


def test_can_pass_a_dtype():
    from torch._inductor.virtualized import V

    assert inductor.can_pass_a_dtype()
    with V.set_aot_compilation(True):
        assert not inductor.can_pass_a_dtype()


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


FAKE_CALLS = """
import torch, paddle_ops as po
with torch._subclasses.FakeTensorMode():
    x, weight = torch.empty(5, 2, 4, device="meta", requires_grad=True), torch.empty(12, 4, device="meta")
    output, _ = po.gru(x, None, weight, weight, lengths=torch.empty(2, dtype=torch.int64))
    po.cross_entropy(output[0], x.new_empty(2, dtype=torch.int64)).backward()
"""


@pytest.mark.parametrize("made_in_cpp", "01")
def test_is_real(made_in_cpp):
    """A fake tensor has no values to read and no memory to lend. torch 2.16 can make them in C++."""
    subprocess.run(
        [sys.executable, "-c", FAKE_CALLS], env=os.environ | {"CPP_FAKETENSOR": made_in_cpp}, check=True
    )


def test_is_making_graph():
    """A graph that is recorded on real tensors must see the logits themselves, and no snapshot."""

    def gradient(x, target):
        return torch.autograd.grad(torch.ops.paddle_ops.cross_entropy(x, target), x)

    graph = make_fx(gradient)(meta(2, 3, requires_grad=True), meta(2, dtype=torch.long)).graph
    assert "get_attr" not in [node.op for node in graph.nodes]


@pytest.mark.gpu
def test_keys_of_composite():
    x = randn(3, 8).requires_grad_()
    want = torch.autograd.grad(torch.rms_norm(x, [8])[0, 0], x)
    with po.override():
        pass
    assert not kernels(torch.rms_norm, x, [8])
    assert torch.equal(torch.autograd.grad(torch.rms_norm(x, [8])[0, 0], x)[0], want[0])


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
