"""The compiled parts, and the import beside another torch. `.ci/installs` tries real ones."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

import paddle_ops as po
from paddle_ops import _loading
from paddle_ops._loading.cache import binding_for

ROOT = Path(__file__).parents[2]
PACKAGE = Path(po.__file__).parent


def test_the_version_is_the_projects():
    assert f'\nversion = "{po.__version__}"\n' in (ROOT / "pyproject.toml").read_text()


def test_the_core_and_the_binding_meet_only_in_the_api():
    for file in ROOT.glob("csrc/**/*.*"):
        folder = file.relative_to(ROOT / "csrc").parts[0]
        included = set(re.findall(r'^#include ["<](\w+)', file.read_text(), re.M))
        if folder in ("api", "binding"):
            assert not included & {"device", "ops", "rows", "runtime", "cuda", "cuda_runtime"}, file
        if folder != "binding":
            assert not included & {"binding", "torch", "ATen", "c10"}, file


def test_the_core_exports_its_tables_and_needs_no_torch():
    symbols = subprocess.check_output(["nm", "--dynamic", "--demangle", _loading.CORE], text=True)
    assert not re.search(r"\b(at|c10|torch)::", symbols)
    tables = {"api_version", "planners"} | ({"kernels"} if _loading.build["cuda_major"] else set())
    assert set(re.findall(r" [A-Z] paddle_ops_(\w+)", symbols)) == tables
    assert not re.search(r" [A-Z] cuda", symbols), "torch's runtime and ours must not see each other"


def test_a_core_of_another_version_is_refused(tmp_path):
    (tmp_path / "core.c").write_text("int paddle_ops_api_version = -1;")
    subprocess.check_call(["cc", "-shared", "-fPIC", "core.c", "-o", "core.so"], cwd=tmp_path)
    with pytest.raises(RuntimeError, match=r"does not have version \d+"):
        _loading.extension.load_core(str(tmp_path / "core.so"))


# ---- The cache, with a script in the compiler's place.

SCRIPT = """
import os, pathlib, sys, time
library = pathlib.Path(sys.argv[1], "_C.so")
library.write_text("half")
with open(os.environ["XDG_CACHE_HOME"] + "/runs", "a") as runs:
    runs.write("run ")
time.sleep(float(os.environ.get("SECONDS_TO_COMPILE", 0)))
library.write_text("whole")
"""
# By path, since importing the package would load torch.
ASK = """
import pathlib, runpy, sys
print(runpy.run_path(sys.argv[1])["binding_for"](pathlib.Path(sys.argv[2]), ["9.9"]).read_text())
"""


@pytest.fixture
def sources(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (tmp_path / "sources").mkdir()
    (tmp_path / "sources" / "binding.py").write_text(SCRIPT)
    return tmp_path / "sources"


def start_asking(sources, seconds):
    return subprocess.Popen(
        [sys.executable, "-c", ASK, PACKAGE / "_loading/cache.py", sources],
        env=os.environ | {"SECONDS_TO_COMPILE": str(seconds)},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


def test_eight_processes_compile_once(sources):
    processes = [start_asking(sources, 1) for _ in range(8)]
    results, notices = zip(*(process.communicate(timeout=60) for process in processes), strict=True)
    assert results == ("whole\n",) * 8
    assert re.fullmatch("paddle_ops: compiling its binding for torch 9.9.*\n", "".join(notices))
    assert (sources.parent / "runs").read_text() == "run "


def test_a_killed_compilation_is_done_again(sources):
    with start_asking(sources, 60) as killed:
        while killed.poll() is None and not (sources.parent / "runs").exists():
            time.sleep(0.01)
        killed.kill()  # its compiler lives on
    try:
        assert start_asking(sources, 0).communicate(timeout=30)[0] == "whole\n"
    finally:
        os.killpg(killed.pid, signal.SIGKILL)
    assert not list(sources.parent.glob("paddle_ops/*/partial-*"))


def test_each_torch_and_each_release_of_ours_has_its_own(sources):
    libraries = [binding_for(sources, build) for build in (["9.9", "a"], ["9.9", "b"], ["9.9", "a"])]
    (sources / "new.h").write_text("changed")
    assert libraries[0] == libraries[2]
    assert len({*libraries, binding_for(sources, ["9.9", "a"])}) == 3


def test_a_compiled_binding_needs_no_compiler(sources, monkeypatch):
    library = binding_for(sources, ["9.9"])
    monkeypatch.setenv("CXX", "absent++")
    assert binding_for(sources, ["9.9"]) == library
    with pytest.raises(ImportError, match=r"finds no `absent\+\+`: install a C\+\+ compiler"):
        binding_for(sources, ["9.10"])


def test_a_failure_names_its_log(sources):
    (sources / "binding.py").write_text("raise SystemExit('no such member')")
    with pytest.raises(ImportError, match=r"does not compile beside torch 9\.9") as caught:
        binding_for(sources, ["9.9"])
    assert "no such member" in Path(re.search(r"see (.*)\)", str(caught.value))[1]).read_text()


def test_a_cache_that_cannot_be_written(sources, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(sources / "binding.py"))
    with pytest.raises(ImportError, match="set XDG_CACHE_HOME"):
        binding_for(sources, ["9.9"])


# ---- The import, from a copy of the package that was built for something else.


def import_copy(folder, **changes):
    copy = shutil.copytree(PACKAGE, folder / "paddle_ops")
    (copy / "_build" / "facts.json").write_text(json.dumps(_loading.build | changes))
    code = "import paddle_ops as po, sys, torch; x = po.softmax(torch.zeros(2)).tolist()\n"
    code += "print(x, sys.modules['paddle_ops._C'].__file__)"
    return subprocess.run([sys.executable, "-c", code], cwd=folder, capture_output=True, text=True)


def test_another_torch_gets_a_binding_of_its_own(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    result = import_copy(tmp_path, torch=["2.0.0", "", None])
    assert result.stdout.startswith(f"[0.5, 0.5] {tmp_path / 'cache'}"), result.stderr
    assert re.fullmatch("paddle_ops: compiling its binding.*\n", result.stderr)


def test_a_torch_that_is_too_old(tmp_path):
    assert (
        "ImportError: paddle_ops needs torch 99.0 or later"
        in import_copy(tmp_path, oldest_torch="99.0").stderr
    )


@pytest.mark.skipif(not torch.version.cuda, reason="needs a CUDA build of torch")
def test_another_cuda_major_version(tmp_path):
    assert "ImportError: paddle_ops was built for CUDA 1 but" in import_copy(tmp_path, cuda_major=1).stderr
