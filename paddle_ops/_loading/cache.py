"""Compiles the binding for a torch other than the one it came with, once, into the user's cache."""

import fcntl
import hashlib
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Sequence
from pathlib import Path


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "paddle_ops")


def binding_for(sources: Path, torch_build: Sequence[object]) -> Path:
    """The compiled library. `torch_build` tells builds of torch apart, and starts with the version."""
    version = str(torch_build[0])
    cache = cache_folder()
    folder = cache / f"torch-{version}-{_digest(sources, torch_build)}"
    library = folder / "_C.so"
    if library.exists():
        return library

    _require_compiler(version)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        # The system releases this lock when its holder dies. torch's own lock is a file that would stay.
        with open(folder / "lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not library.exists():
                _compile(sources, library, version)
    except OSError as error:
        raise ImportError(
            f"paddle_ops cannot compile its binding for torch {version} into {cache} ({error.strerror}): "
            "set XDG_CACHE_HOME to a folder that you can write to."
        ) from None
    return library


def _digest(sources: Path, torch_build: Sequence[object]) -> str:
    digest = hashlib.sha256(repr([*torch_build, sysconfig.get_config_var("EXT_SUFFIX")]).encode())
    for file in sorted(sources.rglob("*")):
        if file.suffix in (".h", ".cpp", ".py"):
            digest.update(file.read_bytes())
    return digest.hexdigest()[:16]


def _require_compiler(version: str) -> None:
    needs = f"paddle_ops must compile its binding for torch {version}, but"
    compiler = shlex.split(os.environ.get("CXX") or "c++")[0]
    if not shutil.which(compiler):
        raise ImportError(f"{needs} finds no `{compiler}`: install a C++ compiler such as g++, or set CXX.")
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        raise ImportError(f"{needs} finds no Python.h: install Python's headers, such as python3-dev.")


def _compile(sources: Path, library: Path, version: str) -> None:
    """In a folder of its own, since the compiler of a killed import may still be writing to the last."""
    folder, log = library.parent, library.with_name("log.txt")
    for abandoned in folder.glob("partial-*"):
        shutil.rmtree(abandoned, ignore_errors=True)
    print(
        f"paddle_ops: compiling its binding for torch {version}, once, which takes a minute or two.",
        file=sys.stderr,
        flush=True,
    )
    with tempfile.TemporaryDirectory(prefix="partial-", dir=folder) as work:
        # The script must find this torch, however it came to be on the path.
        result = subprocess.run(
            [sys.executable, sources / "binding.py", work],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        log.write_bytes(result.stdout)
        if result.returncode != 0:
            raise ImportError(
                f"paddle_ops does not compile beside torch {version} (see {log}): "
                "upgrade paddle_ops, or go back to the torch that you had."
            )
        Path(work, library.name).replace(library)  # atomic, so nobody loads half of it
