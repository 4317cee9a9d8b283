"""What users stored with a release opens in every later one, and gives the stored result."""

from pathlib import Path

import pytest
import torch
import torch.export.passes

import paddle_ops as po

FOLDER = Path(__file__).parent / "released"


def from_state_dict(path):
    from record import Tagger

    model = po.convert(Tagger())
    model.load_state_dict(torch.load(path))
    return model


LOADERS = {
    "state_dict.pt": from_state_dict,
    "modules.pt": lambda path: torch.load(path, weights_only=False),
    "traced.pt": torch.jit._serialization.load,  # torch 2.16 took away its public name
    "exported.pt2": lambda path: torch.export.load(path).module(),
}


@pytest.fixture(autouse=True)
def importable_classes(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)


def assert_gives_the_stored_result(model, device):
    expected = torch.load(FOLDER / "expected.pt")
    torch.testing.assert_close(model(expected["x"].to(device)).cpu(), expected["y"], rtol=0, atol=1e-3)


def test_every_file_is_opened():
    assert {path.name for path in FOLDER.glob("*.pt*")} == {*LOADERS, "decomposed_cuda.pt2", "expected.pt"}


@pytest.mark.parametrize("name", LOADERS)
def test_stored_model(name, device):
    if (name, device) == ("exported.pt2", "cuda"):
        program = torch.export.passes.move_to_device_pass(torch.export.load(FOLDER / name), device)
        assert_gives_the_stored_result(program.module(), device)
    else:
        assert_gives_the_stored_result(LOADERS[name](FOLDER / name).to(device), device)


@pytest.mark.gpu
@pytest.mark.parametrize("grad", [False, True])
def test_stored_private_operators(grad):
    with torch.set_grad_enabled(grad):
        assert_gives_the_stored_result(torch.export.load(FOLDER / "decomposed_cuda.pt2").module(), "cuda")


def test_a_stored_fusion_survives_convert_and_revert():
    """That release moved the activation into the Linear, and left an Identity."""
    model = LOADERS["modules.pt"](FOLDER / "modules.pt")
    assert_gives_the_stored_result(po.revert(po.convert(model)), "cpu")
