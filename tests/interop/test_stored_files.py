"""What users stored with a release opens in every later one, and gives the stored result."""

import importlib
from pathlib import Path

import pytest
import torch
import torch.export.passes

import paddle_ops as po

FOLDER = Path(__file__).parents[1] / "released"
MODEL_CLASSES = {"1": ("record", "Tagger"), "2": ("record_2", "Speller")}


def from_state_dict(path, device):
    module, name = MODEL_CLASSES[path.parent.name]
    model = po.convert(getattr(importlib.import_module(module), name)()).eval()
    model.load_state_dict(torch.load(path))
    return model.to(device)


def from_program(path, device):
    return torch.export.passes.move_to_device_pass(torch.export.load(path), device).module()


LOADERS = {
    "state_dict.pt": from_state_dict,
    "modules.pt": lambda path, device: torch.load(path, weights_only=False).to(device),
    "traced.pt": lambda path, device: torch.jit._serialization.load(path).to(device),  # private since 2.16
    "exported.pt2": from_program,
}
MODELS = [f"{version}/{name}" for version in MODEL_CLASSES for name in LOADERS]
MODELS.remove("2/traced.pt")  # since that release, traces hold none of our operators
PRIVATE_OPERATORS = [f"{version}/decomposed_cuda.pt2" for version in MODEL_CLASSES]


@pytest.fixture(autouse=True)
def importable_classes(monkeypatch):
    for version in MODEL_CLASSES:
        monkeypatch.syspath_prepend(FOLDER / version)


def assert_gives_the_stored_result(model, name, device):
    expected = torch.load((FOLDER / name).with_name("expected.pt"))
    inputs, want = ([expected["x"]], expected["y"]) if "x" in expected else expected.values()
    got = model(*(each.to(device) for each in inputs))
    torch.testing.assert_close(got, want, rtol=0, atol=1e-3, check_device=False)


def test_every_file_is_opened():
    found = {str(path.relative_to(FOLDER)) for path in FOLDER.glob("*/*.pt*") if path.name != "expected.pt"}
    assert found == {*MODELS, *PRIVATE_OPERATORS, "2/language_model.pt"}


@pytest.mark.parametrize("name", MODELS)
def test_stored_model(name, device):
    assert_gives_the_stored_result(LOADERS[Path(name).name](FOLDER / name, device), name, device)


@pytest.mark.gpu
@pytest.mark.parametrize("name", PRIVATE_OPERATORS)
@pytest.mark.parametrize("grad", [False, True])
def test_stored_private_operators(name, grad):
    with torch.set_grad_enabled(grad):
        assert_gives_the_stored_result(torch.export.load(FOLDER / name).module(), name, "cuda")


def test_a_stored_language_model_has_its_loss(device):
    """transformers cannot run its other versions' pickles, so our parts go into a new model."""
    transformers = pytest.importorskip("transformers")
    stored, tokens, loss = torch.load(FOLDER / "2/language_model.pt", device, weights_only=False).values()
    sizes = ("hidden_size", "intermediate_size", "num_attention_heads", "num_hidden_layers", "vocab_size")
    config = transformers.LlamaConfig(**{name: getattr(stored.config, name) for name in sizes})
    model = transformers.LlamaForCausalLM(config).to(device).eval()
    model.load_state_dict(stored.state_dict())
    converted = {name: each for name, each in stored.named_modules() if "paddle_ops" in type(each).__module__}
    for name, module in converted.items():
        model.set_submodule(name, module)
    model.loss_function = stored.loss_function
    assert {type(each).__name__ for each in converted.values()} == {"Linear", "LlamaMLP", "LlamaRMSNorm"}
    assert type(model.loss_function).__name__ == "FusedLoss"
    torch.testing.assert_close(model(tokens, labels=tokens).loss, loss, rtol=0, atol=1e-3)


@pytest.mark.parametrize("name", ["1/modules.pt", "2/modules.pt"])
def test_a_stored_model_survives_convert_and_revert(name):
    """The first release moved a fused activation into its Linear, and left an Identity."""
    model = LOADERS["modules.pt"](FOLDER / name, "cpu")
    assert_gives_the_stored_result(po.revert(po.convert(model)), name, "cpu")
