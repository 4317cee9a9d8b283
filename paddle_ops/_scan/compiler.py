"""Compiles one of the recurrent kernels around a generated cell, with the NVRTC that torch brings."""

import functools
import hashlib
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from paddle_ops._interop.routing import formula_of
from paddle_ops._loading import SOURCES
from paddle_ops._loading.cache import cache_folder


def _checked(results: Sequence[Any]) -> Any:
    status, *values = results
    if status != 0:
        raise RuntimeError(f"paddle_ops cannot build a scan's kernel: {status!r}")
    return values[0] if values else None


def _program(source: str, header: str) -> str:
    includes = "".join(f'#include "ops/rnn/{name}"\n' for name in (header, "cells/own.cuh"))
    cell = f"namespace paddle_ops::rnn {{\n{source}using Own = OwnCell<Arithmetic>;\n}}\n"
    return f"{includes}{cell}using namespace paddle_ops;\nusing namespace rnn;\n"


def compile_kernel(source: str, header: str, kernel: str, architecture: str) -> tuple[bytes, bytes]:
    """The kernel's symbol, and its machine code."""
    from cuda.bindings import nvrtc
    from cuda.pathfinder import find_nvidia_header_directory

    options = ["-std=c++20", f"-arch={architecture}", "-default-device", f"-I{SOURCES}"]
    options.append(f"-I{find_nvidia_header_directory('cudart')}")  # for the 16-bit types
    program = _checked(nvrtc.nvrtcCreateProgram(_program(source, header).encode(), b"scan.cu", 0, [], []))
    try:
        _checked(nvrtc.nvrtcAddNameExpression(program, kernel.encode()))
        if nvrtc.nvrtcCompileProgram(program, len(options), [each.encode() for each in options])[0] != 0:
            log = bytearray(_checked(nvrtc.nvrtcGetProgramLogSize(program)))
            nvrtc.nvrtcGetProgramLog(program, log)
            raise RuntimeError(f"paddle_ops cannot compile a scan's kernel:\n{log[:-1].decode()}")
        code = bytearray(_checked(nvrtc.nvrtcGetCUBINSize(program)))
        _checked(nvrtc.nvrtcGetCUBIN(program, code))
        return _checked(nvrtc.nvrtcGetLoweredName(program, kernel.encode())), bytes(code)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


@functools.cache
def _digest_of_tools() -> bytes:
    from cuda.bindings import nvrtc

    digest = hashlib.sha256(repr(nvrtc.nvrtcVersion()).encode() + Path(__file__).read_bytes())
    for header in sorted([*SOURCES.rglob("*.h"), *SOURCES.rglob("*.cuh")]):
        digest.update(header.read_bytes())
    return digest.digest()


def cached_kernel(*arguments: str) -> tuple[bytes, bytes]:
    """As `compile_kernel`. A file starts with the digest of its rest, so a damaged one is compiled again."""
    file = cache_folder() / "scan" / hashlib.sha256(_digest_of_tools() + repr(arguments).encode()).hexdigest()
    try:
        digest, _, content = file.read_bytes().partition(b"\n")
    except OSError:
        digest = content = b""
    if digest != hashlib.sha256(content).hexdigest().encode():
        content = b"\n".join(compile_kernel(*arguments))
        _store(file, hashlib.sha256(content).hexdigest().encode() + b"\n" + content)
    symbol, _, code = content.partition(b"\n")
    return symbol, code


def _store(file: Path, content: bytes) -> None:
    """Processes that race write the same kernel, and none sees half a file. The cache is optional."""
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=file.parent, delete=False) as partial:
            partial.write(content)
        os.replace(partial.name, file)
    except OSError:
        pass


@formula_of("scan_kernel")
@functools.cache
def _load(source: str, header: str, kernel: str, device: int, is_sm90a: bool) -> int:
    """The handle that the core launches. Its library stays loaded."""
    from cuda.bindings import driver

    architecture = "sm_{}{}".format(*torch.cuda.get_device_capability(device))
    symbol, code = cached_kernel(
        source, header, kernel, architecture + "a" * (is_sm90a and architecture == "sm_90")
    )
    library = _checked(driver.cuLibraryLoadData(code, [], [], 0, [], [], 0))
    return int(_checked(driver.cuLibraryGetKernel(library, symbol)))
