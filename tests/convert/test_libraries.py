"""`convert` on other libraries' modules: each keeps its own result, and what differs is left alone."""

import copy
import importlib
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional

import paddle_ops as po

from support import needs_torchscript
from support.accuracy import outputs_and_gradients, relative_error
from support.launches import called_operators, our_operators
from support.tensors import randn

transformers = pytest.importorskip("transformers")
WIDTH, SEQUENCE, IMAGE = 32, (2, 5, 32), (2, 32, 3, 5)


def timm():
    return pytest.importorskip("timm.layers")


def library(model, name, *arguments, **options):
    module = importlib.import_module(f"transformers.models.{model}.modeling_{model}")
    return getattr(module, name)(*arguments, **options)


def config(name, **options):
    return getattr(transformers, f"{name}Config")(**options)


SIZES = {"hidden_size": WIDTH, "intermediate_size": 48, "num_attention_heads": 2}
NORMS = {
    "llama": (lambda: library("llama", "LlamaRMSNorm", WIDTH), SEQUENCE),
    "gemma": (lambda: library("gemma", "GemmaRMSNorm", WIDTH), SEQUENCE),
    "olmo2": (lambda: library("olmo2", "Olmo2RMSNorm", WIDTH), SEQUENCE),
    "t5": (lambda: library("t5", "T5LayerNorm", WIDTH), SEQUENCE),
    "cohere": (lambda: library("cohere", "CohereLayerNorm", WIDTH), SEQUENCE),
    "imagegpt": (lambda: library("imagegpt", "ImageGPTLayerNorm", WIDTH), SEQUENCE),
    "vitdet": (lambda: library("vitdet", "VitDetLayerNorm", WIDTH), IMAGE),
    "timm": (lambda: timm().LayerNorm(WIDTH), SEQUENCE),
    "timm_2d": (lambda: timm().LayerNorm2d(WIDTH), IMAGE),
    "timm_rms": (lambda: timm().RmsNorm(WIDTH), SEQUENCE),
    "timm_rms_2d": (lambda: timm().RmsNorm2d(WIDTH), IMAGE),
    "timm_rms_2d_fp32": (lambda: timm().RmsNorm2dFp32(WIDTH), IMAGE),
    "torchvision_2d": (lambda: pytest.importorskip("torchvision.models.convnext").LayerNorm2d(WIDTH), IMAGE),
}
LINEARS = {
    "conv1d": (lambda: transformers.Conv1D(WIDTH, WIDTH), SEQUENCE),
    "gpt2_mlp": (lambda: library("gpt2", "GPT2MLP", 48, config("GPT2", n_embd=WIDTH, n_head=2)), SEQUENCE),
    "llama_mlp": (lambda: library("llama", "LlamaMLP", config("Llama", **SIZES)), SEQUENCE),
    "gemma_mlp": (lambda: library("gemma", "GemmaMLP", config("Gemma", **SIZES)), SEQUENCE),
    "bert_mlp": (lambda: library("bert", "BertIntermediate", config("Bert", **SIZES)), SEQUENCE),
    "t5_mlp": (
        lambda: library(
            "t5", "T5DenseGatedActDense", config("T5", d_model=WIDTH, d_ff=48, feed_forward_proj="gated-gelu")
        ),
        SEQUENCE,
    ),
    "timm_mlp": (lambda: timm().Mlp(WIDTH, 48, drop=0.1), SEQUENCE),
    "timm_swiglu": (lambda: timm().SwiGLU(WIDTH, 48, norm_layer=nn.LayerNorm), SEQUENCE),
}
MODULES = NORMS | LINEARS
every_module = pytest.mark.parametrize("name", MODULES)


def twins(name, *where):
    stock = MODULES[name][0]().eval()
    for parameter in stock.parameters():
        nn.init.normal_(parameter, std=0.2 if parameter.dim() > 1 else 1)
    stock.to(*where)
    return po.convert(copy.deepcopy(stock)), stock


def is_fast(module, x):
    """Whether it calls our operators, and no norm or activation of torch's."""
    module(x)  # the first call also runs a norm on a sample
    names = called_operators(module, x)
    is_slow = any(
        word in name
        for name in names
        for word in ("rsqrt", "aten::layer_norm", "gelu", "silu", "tanh", "addmm")
    )
    return not is_slow and any(name.startswith("paddle_ops") for name in names)


@every_module
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_each_kind_runs_our_operators_with_its_own_strides(name, dtype, kernel_device):
    ours, stock = twins(name, kernel_device, dtype)
    x = randn(*MODULES[name][1], device=kernel_device, dtype=dtype)
    assert is_fast(ours, x)
    for each in [x] + [x.transpose(1, -1).contiguous().transpose(1, -1)] * (name in NORMS):
        got, want = ours(each), stock(each)
        assert (got.shape, got.dtype, got.stride()) == (want.shape, want.dtype, want.stride())


@every_module
@pytest.mark.filterwarnings("ignore:Mismatch dtype")
@pytest.mark.parametrize(
    ("parameters", "dtype", "autocast"),
    [
        (torch.float32, torch.float32, False),
        (torch.bfloat16, torch.bfloat16, False),
        (torch.float16, torch.float16, True),
        (torch.float32, torch.float32, True),
        (torch.float32, torch.bfloat16, True),
    ],
    ids=str,
)
def test_each_kind_gives_its_own_result(name, parameters, dtype, autocast, computing_device):
    ours, stock = twins(name, computing_device, parameters)
    x = randn(*MODULES[name][1], dtype=dtype, device=computing_device)
    low = torch.float16 if dtype == torch.float16 else torch.bfloat16

    def run(module, seeds=None):
        names = [name for name, _ in module.named_parameters()]
        call = torch.autocast(computing_device, low, enabled=autocast)(
            lambda x, *own: torch.func.functional_call(module, dict(zip(names, own, strict=True)), x)
        )
        return outputs_and_gradients(call, [x, *module.parameters()], seeds)

    want, seeds = run(stock)
    assert our_operators(run, ours)
    unit = torch.finfo(low if autocast else dtype).eps
    for got, own in zip(run(ours, seeds)[0], want, strict=True):
        assert got.dtype == own.dtype
        assert relative_error(got, own.double()) < max(2 * unit, 2e-6)


@pytest.mark.parametrize("name", ["llama", "gemma", "olmo2", "t5"])
def test_each_rms_norm_rounds_where_its_module_does(name, computing_device):
    """Rounding in the other order would change a quarter of the elements."""
    ours, stock = twins(name, computing_device, torch.bfloat16)
    x = randn(64, 50, WIDTH, dtype=torch.bfloat16, device=computing_device)
    assert (ours(x) != stock(x)).float().mean() < 1e-3


@pytest.mark.parametrize("name", ["llama", "gemma", "cohere", "timm", "timm_rms"])
def test_a_norm_keeps_the_strides_of_heads_and_of_channels_last(name, computing_device):
    ours, stock = twins(name, computing_device)
    heads = randn(2, 5, 3 * 4 * WIDTH, device=computing_device).chunk(3, -1)[1].unflatten(2, (4, WIDTH))
    images = randn(2, 3, 5, WIDTH, device=computing_device).to(memory_format=torch.channels_last)
    for x in (heads, heads.transpose(1, 2), heads[:, :1].transpose(1, 2), images):
        torch.testing.assert_close(ours(x), stock(x))
        assert ours(x).squeeze().stride() == stock(x).squeeze().stride()


@pytest.mark.parametrize(
    "name", ["imagegpt", "timm", "timm_2d", "timm_rms", "timm_rms_2d", "timm_rms_2d_fp32"]
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_norm_keeps_its_dtype_under_autocast(name, dtype, computing_device, monkeypatch):
    monkeypatch.setattr(timm().fast_norm, "_USE_FAST_NORM", True)
    ours, stock = twins(name, computing_device)
    x = randn(*MODULES[name][1], dtype=dtype, device=computing_device)
    with torch.autocast(computing_device, torch.bfloat16):
        got, want = ours(x), stock(x)
    assert got.dtype == want.dtype and relative_error(got, want.double()) < 0.01


@every_module
def test_revert_copies_and_a_second_convert(name):
    (ours, stock), x = twins(name, "meta"), torch.empty(MODULES[name][1], device="meta")
    changes = []
    po.convert(ours, report=changes.append)
    assert not changes
    assert isinstance(ours, type(stock)) and repr(ours) == repr(stock)
    for other in (copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert type(other) is type(ours) and is_fast(other, x)
    for got, want in zip(po.revert(ours).modules(), stock.modules(), strict=True):
        assert type(got) is type(want) and vars(got).keys() == vars(want).keys()


@pytest.mark.gpu
def test_the_first_call_may_be_captured_in_a_graph():
    norm = type("Fresh", (OddRMSNorm,), {})(plain_rms_norm).cuda()
    x, graph = randn(*SEQUENCE), torch.cuda.CUDAGraph()
    stock = copy.deepcopy(norm)
    po.convert(norm)
    with torch.cuda.graph(graph):
        result = norm(x)
    x.normal_()
    graph.replay()
    torch.testing.assert_close(result, stock(x))


@needs_torchscript
@pytest.mark.parametrize("name", ["timm_2d", "timm_mlp", "torchvision_2d"])
def test_what_could_be_scripted_still_can(name, device):
    (ours, stock), x = twins(name, device), randn(*MODULES[name][1], device=device)
    torch.testing.assert_close(torch.jit.script(ours)(x), stock(x))


@pytest.mark.parametrize("name", ["llama", "timm_2d", "gpt2_mlp", "llama_mlp"])
def test_compilers_get_the_modules_own_code(name, device):
    (ours, stock), x = twins(name, device), randn(*MODULES[name][1], device=device)
    torch.compiler.reset()
    for captured in (
        torch.compile(ours, backend="eager", fullgraph=True),
        torch.export.export(ours, (x,)).module(),
        torch.fx.symbolic_trace(ours),
    ):
        torch.testing.assert_close(captured(x), stock(x))


class OddRMSNorm(nn.Module):
    def __init__(self, formula):
        super().__init__()
        self.weight, self.eps, self.formula = nn.Parameter(torch.ones(WIDTH)), 1e-6, formula

    def forward(self, x):
        return self.formula(self, x, x.square().mean(-1, keepdim=True))


def plain_rms_norm(norm, x, squares):
    return x * (squares + norm.eps).rsqrt() * norm.weight


def counting(norm, x, squares):
    norm.calls = getattr(norm, "calls", 0) + 1
    return x * (squares + norm.eps).rsqrt() * norm.weight


ODD_NORMS = {
    "eps_outside": lambda norm, x, squares: x / (squares.sqrt() + norm.eps) * norm.weight,
    "detached": lambda norm, x, squares: x * (squares.detach() + norm.eps).rsqrt() * norm.weight,
    "clamped": lambda norm, x, squares: x.clamp(-50, 50) * (squares + norm.eps).rsqrt() * norm.weight,
    "unbiased": lambda norm, x, _: (
        (x - x.mean(-1, keepdim=True)) * (x.var(-1, keepdim=True) + norm.eps).rsqrt() * norm.weight
    ),
    "noisy": lambda norm, x, squares: functional.dropout(
        x * (squares + norm.eps).rsqrt() * norm.weight, 0.1, norm.training
    ),
    "only_the_scale": lambda norm, x, squares: (squares + norm.eps).rsqrt(),
    "counting": counting,
}


@pytest.mark.parametrize("name", ODD_NORMS)
def test_a_norm_that_differs_is_left_and_reported(name):
    changes, module = [], OddRMSNorm(ODD_NORMS[name]).eval()
    state = torch.get_rng_state()
    assert type(po.convert(nn.ModuleDict({"norm": module}), report=changes.append)["norm"]) is OddRMSNorm
    assert [change.action for change in changes] == ["skipped"]
    assert torch.equal(torch.get_rng_state(), state) and not hasattr(module, "calls")


def test_the_same_norm_without_a_difference_is_taken():
    module = OddRMSNorm(plain_rms_norm).to("meta")
    with torch.inference_mode(), torch.device("meta"):
        po.convert(module)
    assert is_fast(module, torch.empty(SEQUENCE, device="meta"))


class OddMlp(nn.Module):
    def __init__(self, formula, activation=None):
        super().__init__()
        self.a, self.b, self.act, self.formula = (
            nn.Linear(8, 8),
            nn.Linear(8, 8),
            activation or nn.SiLU(),
            formula,
        )

    def forward(self, x):
        return self.formula(self, x)


@pytest.mark.parametrize(
    ("formula", "fused"),
    [
        (lambda m, x: m.act(m.b(x)) * m.a(x), "act and a into b"),
        (lambda m, x: m.act(m.a(x)) * m.b(x + 1), "act into a"),
        (lambda m, x: m.act(m.a(x)) * (m.b(x) + 1), "act into a"),
        (lambda m, x: m.act(m.a(x)) * m.b(x).clamp(-7, 7), "act into a"),
        (lambda m, x: m.act(m.a(x).clamp(max=7)), None),
        (lambda m, x: m.act(m.a(x)) + m.a(x), "act into a"),
        (lambda m, x: m.act(m.b(m.act(m.a(x)))), "act into a, act into b"),
        (lambda m, x: m.act(m.a(x) + 1e-2), None),
        (lambda m, x: m.act(functional.dropout(m.a(x), 0.1, m.training)), None),
        (lambda m, x: x, None),
    ],
)
def test_only_what_a_block_computes_is_fused(formula, fused, computing_device):
    changes, block = [], OddMlp(formula).to(computing_device).eval()
    x = randn(3, 8, device=computing_device, scale=10)
    want = block(x)
    po.convert(block, report=changes.append)
    assert [change.detail for change in changes if change.action == "fused"] == [fused] * bool(fused)
    torch.testing.assert_close(block(x), want, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("activation", ["gelu_10", "quick_gelu", "relu6", "leaky_relu", "prelu"])
def test_another_activation_is_not_taken_for_one_of_ours(activation):
    assert (
        type(po.convert(OddMlp(lambda m, x: m.act(m.a(x)), transformers.activations.ACT2FN[activation])))
        is OddMlp
    )


@pytest.mark.parametrize(
    "change",
    [
        lambda mlp: mlp.fc1.register_forward_hook(lambda *_: None),
        lambda mlp: mlp.act.register_forward_pre_hook(lambda *_: None),
        lambda mlp: setattr(mlp, "fc1", nn.Sequential(mlp.fc1)),
    ],
)
def test_a_block_that_was_changed_runs_its_children_apart(change):
    (mlp, _), x = twins("timm_mlp", "meta"), torch.empty(SEQUENCE, device="meta")
    change(mlp)
    assert "aten::gelu" in called_operators(mlp, x)


def test_a_field_of_a_librarys_config_is_read_at_each_call(computing_device):
    block = OddMlp(lambda m, x: m.act(m.a(x)) if m.config.n_layer > 1 else m.a(x)).to(computing_device)
    block.config, x = config("GPT2"), randn(3, 8, device=computing_device)
    assert is_fast(po.convert(block), x)
    block.config.num_hidden_layers = 1  # another name of the same field
    assert torch.equal(block(x), block.a(x))


def test_norms_of_other_kinds_keep_their_class():
    norms = [
        nn.InstanceNorm1d(8),
        timm().FilterResponseNormAct2d(8),
        nn.BatchNorm1d(8, track_running_stats=False),
    ]
    assert list(map(type, po.convert(nn.ModuleList(copy.deepcopy(norms))))) == list(map(type, norms))


def test_fuse_and_skip_are_obeyed():
    for options in (
        {"fuse": False},
        *({"skip": lambda name, _, own=own: name == own} for own in ("", "fc1", "act")),
    ):
        assert type(po.convert(timm().Mlp(WIDTH), **options)) is timm().Mlp
    assert type(po.convert(timm().LayerNorm2d(WIDTH), skip=lambda *_: True)) is timm().LayerNorm2d
