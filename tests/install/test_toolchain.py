"""The build's choices of a compiler and of architectures."""

import subprocess
import sys
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from build_support import toolchain

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("architectures", "targets"),
    [
        ("7.5 8.0", "sm_75 sm_80"),
        ("9.0", "sm_90a"),
        ("8.0;9.0+PTX;9.0a", "sm_80 sm_90a compute_90"),
        ("Blackwell", "sm_100 sm_120 compute_120"),
        ("Ampere;12.0f", "sm_80 sm_86 compute_86 sm_120f"),
    ],
)
def test_architectures(architectures, targets):
    assert toolchain.targets_of(architectures) == targets.split()


def test_an_unknown_architecture_is_named():
    with pytest.raises(SystemExit, match='but holds "sm_80"'):
        toolchain.targets_of("7.5;sm_80")


@pytest.fixture
def fake_nvcc(tmp_path, monkeypatch):
    """Makes the only nvcc in sight one of CUDA 12 and this minor version."""
    nvcc = tmp_path / "bin" / "nvcc"
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.setattr(Path, "is_file", lambda path: path == nvcc)

    def make(minor, known=(100, 80, 90)):
        nvcc.parent.mkdir()
        steps = f"#$ TOP={tmp_path}\n-D__CUDACC_VER_MAJOR__=12 -D__CUDACC_VER_MINOR__={minor} "
        listed = " ".join(f"compute_{number}" for number in known)
        nvcc.write_text(f"#!/bin/sh\necho '{steps}' >&2\necho {listed}\n")
        nvcc.chmod(0o755)

    return make


@pytest.mark.parametrize(("minor", "major", "needed"), [(4, 12, "12.5"), (9, 13, "13.0")])
def test_an_unfit_nvcc_is_refused(fake_nvcc, minor, major, needed):
    fake_nvcc(minor)
    with pytest.raises(SystemExit, match=f"needs nvcc {needed} or a later"):
        toolchain.require_toolkit(major)


NVCC_12_6 = (50, 60, 61, 70, 75, 80, 86, 87, 89, 90)
NVCC_12_8 = (*NVCC_12_6, 100, 101, 120)
NVCC_13 = (75, 80, 86, 87, 89, 90, 100, 110, 103, 120, 121)


@pytest.mark.parametrize(
    ("known", "cards", "targets"),
    [
        (NVCC_13, {(9, 0), (8, 0)}, "sm_80 sm_90a"),
        (NVCC_13, {(8, 6)}, "sm_86 compute_86"),
        (NVCC_13, {(6, 1), (8, 9)}, "sm_89 compute_89"),
        (NVCC_13, set(), "sm_75 sm_80 sm_90a compute_90"),
        (NVCC_13, {(6, 1)}, "sm_75 sm_80 sm_90a compute_90"),
        (NVCC_12_6, {(12, 0)}, "sm_90a compute_90"),
        (NVCC_12_6, {(9, 0), (12, 0)}, "sm_90a compute_90"),
        (NVCC_12_8, {(10, 3)}, "sm_100 compute_100"),
        (NVCC_12_8, {(11, 0), (12, 1)}, "sm_100 compute_100 sm_120 compute_120"),
    ],
)
def test_each_visible_card_gets_code_that_nvcc_knows(fake_nvcc, known, cards, targets):
    fake_nvcc(5, known)
    assert toolchain.targets_of(toolchain.require_toolkit(12).architectures_for(cards)) == targets.split()


@pytest.mark.parametrize(("product", "compiler"), [("sdist", []), ("wheel", ["cuda-toolkit"])])
def test_a_build_that_sees_no_torch_asks_for_a_supported_one(product, compiler):
    hook = f"backend.get_requires_for_build_{product}"
    code = f"import backend, sys; sys.modules['torch'] = None; print(*{hook}())"
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT / "build_support", text=True)
    asked, *others = map(Requirement, printed.split())
    assert asked.name == "torch"
    assert [other.name for other in others] == compiler
    assert list(asked.specifier.filter(["2.10.0", "2.11.0", "3.0.0"])) == ["2.11.0", "3.0.0"]


@pytest.mark.parametrize(("version", "accepted"), [("2.9.1+cu128", False), ("3.0.0a0+git1", True)])
def test_the_build_refuses_only_a_torch_that_is_too_old(version, accepted):
    code = f"import runpy, torch; torch.__version__ = type(torch.__version__)({version!r})\n"
    code += "runpy.run_path('setup.py')"
    result = subprocess.run([sys.executable, "-c", code, "--name"], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == (0 if accepted else 1), result.stderr
    assert (f"but {version} is installed" in result.stderr) != accepted
