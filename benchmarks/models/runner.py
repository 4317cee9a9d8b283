"""Holds one model's contenders to float64, and then times them in wall time and in GPU time."""

import contextlib
import copy
import importlib.util
import statistics
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import paddle_ops as po
from benchmarks.harness.runner import errors, peak_megabytes
from benchmarks.harness.timing import eager_microseconds
from benchmarks.models.liger import with_liger
from benchmarks.models.zoo import WORKLOADS, Decoder, Workload

STEPS_PER_LOOP = 3  # with no synchronisation in between, as in training
TURNS = 5
SLACK = 1e-3  # TF32's rounding unit, which cuDNN and our GRU spend differently

PEERS = {"convert": "eager", "convert+override": "eager", "convert+compile": "torch.compile"}

Step = Callable[[], list[Tensor]]


def run_step(workload: Workload, model: nn.Module, seed: Tensor, overrides: bool = False) -> list[Tensor]:
    """The output and, in training, every parameter's gradient."""
    with po.override() if overrides else contextlib.nullcontext(), torch.set_grad_enabled(workload.trains):
        with torch.autocast("cuda", torch.bfloat16, enabled=workload.autocast):
            output = model(*workload.inputs)
        parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        grads = torch.autograd.grad(output, parameters, seed.to(output.dtype)) if workload.trains else []
    return [output.detach(), *grads]


def joined(results: list[Tensor]) -> list[Tensor]:
    """The output, and all gradients as one vector: alone, some are nothing but rounding."""
    return results[:1] + ([torch.cat([grad.flatten() for grad in results[1:]])] if results[1:] else [])


def in_float64(workload: Workload, seed: Tensor) -> list[Tensor]:
    inputs = [x.double() if x.is_floating_point() else x for x in workload.inputs]
    model: Any = copy.deepcopy(workload.model).double()
    for child in model.children():
        if getattr(child, "supports_gradient_checkpointing", False):  # or the large ones would not fit
            child.gradient_checkpointing_enable({"use_reentrant": False})
    return joined(run_step(workload._replace(inputs=inputs, autocast=False), model, seed))


def compiled(model: nn.Module) -> nn.Module:
    model = copy.deepcopy(model)
    if isinstance(model, Decoder):
        model.model.compile()  # its lengths vary
    else:
        # Dynamo remembers the sizes that a function has seen, in any model. The contender that compiles
        # second would get dynamic shapes, and slower kernels, where the first had static ones.
        model.compile(dynamic=False)
    return model


def kernel_milliseconds(step: Step) -> float:
    """How long the GPU is busy. Where this is far below the wall time, the host sets the pace."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        step()
        torch.cuda.synchronize()
    # The raw events: torch takes many seconds to make its own out of a recurrent model's launches.
    events = profile.profiler.kineto_results.events()
    kernels = sorted(
        (event.start_ns(), event.end_ns()) for event in events if event.device_type().name == "CUDA"
    )
    busy = reached = 0
    for start, end in kernels:  # they may overlap
        busy, reached = busy + max(0, end - max(reached, start)), max(reached, end)
    return busy / 1e6


def measure(name: str, with_compile: bool) -> list[dict[str, object]]:
    warnings.filterwarnings("ignore", ".*Profiler clears events")
    torch.manual_seed(0)
    with torch.device("cuda"):
        workload = WORKLOADS[name]()
    stock = workload.model
    with torch.no_grad():
        seed = torch.randn_like(stock(*workload.inputs), dtype=torch.float32)
    exact = in_float64(workload, seed)
    torch.cuda.empty_cache()

    converted = po.convert(copy.deepcopy(stock))
    steps = {
        "eager": partial(run_step, workload, stock, seed),
        "convert": partial(run_step, workload, converted, seed),
        "convert+override": partial(run_step, workload, converted, seed, overrides=True),
    }
    if name in ("llama", "qwen3") and importlib.util.find_spec("liger_kernel"):
        for label, fuses_head in [("liger", False), ("liger, fused head", True)]:
            steps[label] = partial(run_step, workload, with_liger(stock, name, fuses_head), seed)
    if with_compile:
        steps["torch.compile"] = partial(run_step, workload, compiled(stock), seed)
        steps["convert+compile"] = partial(run_step, workload, compiled(converted), seed)
    found = {label: errors(joined(step()), exact) for label, step in steps.items()}
    for label in steps.keys() & PEERS:
        peer = PEERS[label]
        if not all(
            ours <= 2 * theirs + SLACK for ours, theirs in zip(found[label], found[peer], strict=True)
        ):
            raise ArithmeticError(f"{name}: {label} has errors {found[label]}, and {peer} {found[peer]}")

    microseconds = eager_microseconds(list(steps.values()), STEPS_PER_LOOP, TURNS)
    times = {label: each / 1e3 for label, each in zip(steps, microseconds, strict=True)}
    # In turns too, since the card's clock falls as it warms.
    turns = [{label: kernel_milliseconds(step) for label, step in steps.items()} for _ in range(TURNS)]
    return [
        {
            "model": name,
            "contender": label,
            "ms": times[label],
            "speedup": times["eager"] / times[label],
            "kernel_ms": statistics.median(turn[label] for turn in turns),
            "peak_mb": peak_megabytes(step),
            "error": max(found[label]),
        }
        for label, step in steps.items()
    ]
