"""Kernels when we can, and torch otherwise: whatever torch accepts gives torch's result."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pack_sequence
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import paddle_ops as po

from support.accuracy import outputs_and_gradients
from support.launches import kernels, our_operators
from support.tensors import randn

pytestmark = pytest.mark.filterwarnings("ignore:.*(nested tensors|Sparse|contiguous chunk)")

# Each takes an input of [3, 8].
MODULES = {
    "Linear": lambda: nn.Linear(8, 8),
    "LayerNorm": lambda: nn.LayerNorm(8),
    "RMSNorm": lambda: nn.RMSNorm(8),
    "Softmax": lambda: nn.Softmax(-1),
    "LogSoftmax": lambda: nn.LogSoftmax(-1),
    "fused": lambda: nn.Sequential(nn.Linear(8, 8), nn.GELU()),
    "GRUCell": lambda: nn.GRUCell(8, 8),
    "GRU": lambda: nn.GRU(8, 8, 2),
    "LSTMCell": lambda: nn.LSTMCell(8, 8),
    "LSTM": lambda: nn.LSTM(8, 8, 2),
    "RNNCell": lambda: nn.RNNCell(8, 8),
    "RNN": lambda: nn.RNN(8, 8, bidirectional=True),
}
every_module = pytest.mark.parametrize("name", MODULES)


def twins(name, *where):
    stock = MODULES[name]().to(*where)
    return po.convert(copy.deepcopy(stock)), stock


def total(results):
    return sum(result.square().sum() for result in tree_leaves(results))


@every_module
@pytest.mark.gpu
def test_plain_calls_run_our_kernels(name):
    ours, _ = twins(name, "cuda")
    x = randn(3, 8)
    assert kernels(ours, x) and kernels(ours, nn.Parameter(x))
    for context in (torch.no_grad(), torch.inference_mode(), torch.device("cuda"), torch.autocast("cuda")):
        with context:
            assert kernels(ours, x)
    assert kernels(checkpoint, ours, x, use_reentrant=False)


@every_module
def test_the_cpu_gives_torchs_bits(name):
    (ours, stock), x = twins(name, "cpu"), randn(3, 8, device="cpu")
    want, seeds = outputs_and_gradients(stock, [x])
    assert all(map(torch.equal, outputs_and_gradients(ours, [x], seeds)[0], want))


def test_a_gru_on_the_cpu_is_torchs_operator_and_not_a_python_loop():
    gru, x = po.convert(nn.GRU(8, 8)), randn(5, 3, 8, device="cpu")
    for call in (lambda: gru(x), lambda: po.gru(x, None, *gru.parameters())):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            call()
        names = [event.name for event in profile.events()]
        assert "aten::gru" in names and not any("paddle_ops" in name for name in names)


@pytest.mark.parametrize("name", ["Linear", "LayerNorm", "Softmax", "fused"])
@pytest.mark.parametrize("layout", [torch.jagged, torch.strided], ids=str)
def test_each_row_of_a_nested_tensor_is_as_if_alone(name, layout, device):
    (ours, stock), rows = twins(name, device), [randn(length, 8, device=device) for length in (2, 5)]
    got = ours(torch.nested.nested_tensor(rows, layout=layout))
    torch.testing.assert_close(list(got.unbind()), [stock(row) for row in rows])


def test_complex_modules(device):
    linear = po.convert(nn.Linear(1, 1, bias=False, device=device, dtype=torch.complex64))
    nn.init.constant_(linear.weight, 1j)
    assert linear(torch.tensor([1j], device=device)).item() == -1
    x = torch.randn(3, 8, dtype=torch.complex64, device=device)
    for kind in (nn.GRU, nn.GRUCell) if device == "cpu" else ():
        stock = kind(8, 8, dtype=torch.complex64)
        torch.testing.assert_close(po.convert(copy.deepcopy(stock))(x), stock(x))


@pytest.mark.parametrize(
    "operands",
    [
        lambda t: (t(2, 3), t(3)),
        lambda t: (t(2, 3), t(4, 3), t()),
        lambda t: (t(2, 3), t(4, 3), t(1)),
        lambda t: (t(2, 3), t(4, 3), t(2, 4)),
        lambda t: (t(2, 3), t(4, 3), t(2, 1)),
        lambda t: (t(2, 3), t(4, 3).to_sparse()),
        lambda t: (t(2, 3).to_sparse(), t(4, 3)),
        lambda t: ((t(2, 3) * 9).long().cpu(), (t(4, 3) * 9).long().cpu()),
    ],
    ids=["vector", "scalar", "one", "matrix", "column", "sparse_weight", "sparse_input", "integers"],
)
def test_linear_takes_torchs_other_forms(operands, device):
    tensors = operands(functools.partial(randn, device=device))
    torch.testing.assert_close(po.linear(*tensors, activation="relu"), functional.linear(*tensors).relu())


def test_softmax_of_integers_in_another_dtype(device):
    x = torch.arange(6, device=device).view(2, 3)
    torch.testing.assert_close(po.softmax(x, 1, torch.float32), x.softmax(1, torch.float32))


class Halved(torch.Tensor):
    """A weight that, as a quantised one does, means something else than its data to `F.linear`."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            if function is functional.linear:
                return function(args[0], args[1] / 2, *args[2:])
            return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("name", ["Linear", "fused"])
@pytest.mark.parametrize("compiled", [False, True])
def test_a_weight_subclass_sees_torchs_function(name, compiled, device):
    torch.compiler.reset()
    (ours, stock), x = twins(name, device), randn(3, 8, device=device)
    plain = stock(x)
    for linear in (
        module for model in (ours, stock) for module in model.modules() if hasattr(module, "weight")
    ):
        linear._parameters["weight"] = linear.weight.detach().as_subclass(Halved)
    got = (torch.compile(ours, backend="eager") if compiled else ours)(x)
    assert torch.equal(got, stock(x)) and not torch.equal(got, plain)


class Functions(TorchFunctionMode):
    def __init__(self):
        self.seen = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.seen.append(function.__name__)
        return function(*args, **(kwargs or {}))


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.seen.append(str(function))
        return function(*args, **(kwargs or {}))


@every_module
@pytest.mark.parametrize("watcher", [Functions, Operators])
def test_modes_see_what_the_stock_module_calls(name, watcher, device):
    seen = []
    for module in twins(name, device):
        x = randn(3, 8, device=device).requires_grad_()
        if isinstance(module, nn.RNNBase):
            nn.RNNBase.flatten_parameters(module)
        with watcher() as mode:
            total(module(x)).backward()
        seen.append(set(mode.seen) - {"__get__", "contiguous"})
    assert seen[0] == seen[1]


def test_a_function_mode_sees_torchs_functions_under_torch_compile(device):
    class Doubled(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            return 2 * result if function is functional.linear else result

    torch.compiler.reset()
    (ours, stock), x = twins("Linear", device), randn(3, 8, device=device)
    with Doubled():
        got, want = (torch.compile(module, backend="eager")(x) for module in (ours, stock))
    torch.testing.assert_close(got, want)
    assert not torch.allclose(got, stock(x))


@pytest.mark.parametrize("where", ["cpu", "meta", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_flops_are_counted(where):
    linear = po.convert(nn.Linear(16, 32, device=where))
    with FlopCounterMode(display=False) as counter:
        linear(torch.ones(4, 16, device=where, requires_grad=True)).sum().backward()
    assert counter.get_total_flops() == 12_288


@every_module
@pytest.mark.gpu
@pytest.mark.parametrize("watcher", [Functions, Operators])
@pytest.mark.parametrize("watched", ["forward", "backward", "forward backward"])
def test_a_checkpoint_may_be_watched_in_either_pass(name, watcher, watched):
    """The pass that is run again must save what the first saved. A square weight would hide a mix-up."""
    ours, stock = twins(name, "cuda")
    x = randn(3, 8).requires_grad_()
    with watcher() if "forward" in watched else torch.enable_grad():
        loss = total(checkpoint(ours, x, use_reentrant=False))
    with watcher() if "backward" in watched else torch.enable_grad():
        got = torch.autograd.grad(loss, [x, *ours.parameters()])
    want = torch.autograd.grad(total(stock(x)), [x, *stock.parameters()])
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        return functional.silu(self.gate(x)) * self.up(x)


@pytest.mark.parametrize("name", [*MODULES, "gated"])
@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_batched_gradients(name, computing_device):
    stock = MODULES.get(name, Gated)().to(computing_device)
    ours, x = po.convert(copy.deepcopy(stock)), randn(3, 8, device=computing_device).requires_grad_()
    seeds = torch.randn(4, *tree_leaves(stock(x))[0].shape, device=computing_device)

    def derivatives(module):
        def first(x):
            return tree_leaves(module(x))[0]

        return (
            torch.autograd.functional.jacobian(first, x, vectorize=True),
            torch.autograd.functional.hessian(lambda x: first(x).sin().sum(), x, vectorize=True),
            torch.autograd.grad(first(x), [x, *module.parameters()], seeds, is_grads_batched=True),
        )

    got = derivatives(ours)
    with torch.backends.cudnn.flags(enabled=False):  # cuDNN has neither
        want = derivatives(stock)
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)
    assert our_operators(ours, x)


@pytest.mark.gpu
def test_packed_input_under_hooks_that_unpack_to_the_gpu():
    def gradients(module):
        packed = pack_sequence([x, x[:2]])
        with torch.autograd.graph.saved_tensors_hooks(lambda x: x.cpu(), lambda x: x.to("cuda")):
            loss = module(packed)[0].data.square().sum()
        return torch.autograd.grad(loss, [x, *module.parameters()])

    x = randn(3, 8).requires_grad_()
    torch.testing.assert_close(*map(gradients, twins("LSTM", "cuda")), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", ["GRU", "LSTM", "RNN", "GRUCell", "LSTMCell", "RNNCell"])
@pytest.mark.parametrize("shape", [(), (2, 2, 3, 8)], ids=str)
def test_an_input_of_another_rank_gets_torchs_error(name, shape, kernel_device):
    errors = []
    for module in twins(name, kernel_device):
        with pytest.raises((ValueError, AssertionError)) as caught:
            module(randn(*shape, device=kernel_device))
        errors.append(repr(caught.value))
    assert errors[0] == errors[1]


@pytest.mark.parametrize("shape", [(2,), (1, 2)], ids=str)
def test_the_mean_of_one_ignored_row_is_torchs(shape, device):
    logits, target = torch.zeros(shape, device=device), torch.full(shape[:-1], -100, device=device)
    want = functional.cross_entropy(logits, target)
    torch.testing.assert_close(po.cross_entropy(logits, target), want, equal_nan=True)


def test_selective_checkpointing_keeps_the_matmuls(kernel_device):
    model = po.convert(nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.LayerNorm(8)).to(kernel_device))
    contexts = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])
    x = randn(3, 8, device=kernel_device).requires_grad_()
    with Operators() as mode:
        total(checkpoint(model, x, use_reentrant=False, context_fn=contexts)).backward()
    assert mode.seen.count("aten.addmm.default") == 1


@every_module
def test_a_result_that_torch_can_detach_in_place(name, kernel_device):
    ours, _ = twins(name, kernel_device)
    results = tree_leaves(
        ours(randn(*[4] * isinstance(ours, nn.RNNBase), 3, 8, device=kernel_device).requires_grad_())
    )
    if name == "GRUCell":
        results += po.gru(randn(4, 3, 8, device=kernel_device), None, *ours.parameters())
    assert not any(result.detach_().requires_grad for result in results)


def test_what_was_released_holds_where_torch_runs():
    gru, x = po.nn.GRU(8, 8, batch_first=True), randn(3, 5, 8, device="cpu")
    assert gru(x)[0].is_contiguous()
    assert gru(x[:, :0])[0].shape == (3, 0, 8)
    torch.testing.assert_close(torch.vmap(gru)(x[:, None])[0].squeeze(1), gru(x)[0])
    with torch.autocast("cpu", torch.bfloat16):
        assert [result.dtype for result in gru(x)] == [torch.bfloat16, torch.float32]


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["Linear", "fused", "LayerNorm", "GRUCell", "GRU", "LSTM"])
@pytest.mark.parametrize(
    "change",
    [
        nn.Module.double,
        nn.Module.half,
        nn.Module.cpu,
        lambda module: [setattr(each, "data", each.data[:3].clone()) for each in module.parameters()],
        lambda module: [each.untyped_storage().resize_(0) for each in module.parameters()],
    ],
    ids=["double", "half", "cpu", "smaller", "freed"],
)
def test_parameters_that_change_between_the_passes_are_refused(name, change):
    ours, _ = twins(name, "cuda")
    loss = total(ours(randn(3, 8).requires_grad_()))
    change(ours)
    with pytest.raises(RuntimeError, match=r"backward pass|on the same device"):
        loss.backward()
    assert po.softmax(torch.zeros(2, device="cuda")).tolist() == [0.5, 0.5]


@pytest.mark.gpu
@every_module
def test_saved_tensors_that_come_back_changed_are_refused(name):
    ours, _ = twins(name, "cuda")
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x.half(), lambda x: x):
        output = tree_leaves(ours(randn(3, 8).requires_grad_()))[0]
    with pytest.raises(RuntimeError, match="backward pass"):
        output.sum().backward()
