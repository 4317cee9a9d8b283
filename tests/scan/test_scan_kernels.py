"""The recurrent kernels around generated cells: in each strategy, and compiled with no GPU."""

import pytest
import torch

import paddle_ops as po
from benchmarks.scan import CELLS, layer_normed_lstm, light_gru, slstm
from paddle_ops._scan import compiler

from support.launches import kernels, plan_rank
from support.steps import (
    PLANNED_STEPS,
    assert_like_the_loop,
    five_gates,
    fused,
    independent_rnn,
    results_of,
    rms_normed_highway,
    rollout,
    textbook_gru,
)

PASSES = ["ForwardRecurrence", "BackwardRecurrence"]
TEAM = "TeamMatrix<float, FmaProduct<float, 96, MatrixShape{3, true}>, 1, MatrixShape{3, true}>"


def source_of(cell, units=16):
    [source] = po.debug.scan_sources(results_of, fused, cell, (3, 2, units), "meta", torch.float32)
    return source


needs_nvrtc = pytest.mark.skipif(not torch.version.cuda, reason="needs the NVRTC of a CUDA build of torch")


@needs_nvrtc
@pytest.mark.parametrize(
    ("cell", "header", "kernel"),
    [
        *((layer_normed_lstm, "mma/cluster/kernel.cuh", f"mma_cluster<Own, {each}, 6>") for each in PASSES),
        *((five_gates, "mma/grid/kernel.cuh", f"mma_grid<Own, {each}, 512, Split(0)>") for each in PASSES),
        (textbook_gru, "sliced/kernel.cuh", f"persistent<float, Own, {TEAM}, true, BackwardRecurrence>"),
        (rms_normed_highway, "step/gates.cuh", "forward_gates<double, Own, 1>"),
        (slstm, "step/gates.cuh", "backward_gates<bfloat16, Own, 1>"),
    ],
)
def test_nvrtc_compiles_the_generated_source(cell, header, kernel):
    symbol, code = compiler.compile_kernel(source_of(cell, 15), header, kernel, "sm_90a")
    assert symbol in code


@needs_nvrtc
def test_the_cache_is_keyed_on_the_source_and_survives_damage(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    others = ("step/gates.cuh", "forward_gates<float, Own, 1>", "sm_80")
    compiled, compile_kernel = [], compiler.compile_kernel
    monkeypatch.setattr(
        compiler, "compile_kernel", lambda *args: compiled.append(compile_kernel(*args)) or compiled[-1]
    )

    def cached(cell):
        return compiler.cached_kernel(source_of(cell), *others)

    # NVRTC's names of internal symbols vary, so only a kernel from the cache has the same bytes again.
    assert [cached(light_gru)] == compiled
    [file] = tmp_path.glob("*/scan/*")
    file.write_bytes(file.read_bytes()[:-1])
    assert [cached(light_gru), cached(slstm)] == compiled[1:]
    assert cached(light_gru) == compiled[1] and len(compiled) == 3


@pytest.fixture
def matmul_tf32(matmul_flag_restored):
    torch.backends.cuda.matmul.allow_tf32 = True


@pytest.mark.gpu
@pytest.mark.parametrize("cell", CELLS)
def test_the_benchmarks_cells(matmul_tf32, cell, request):
    if cell is slstm:
        reason = "cuBLAS declines TF32 at this size, so the loop is exact where scan is not"
        request.applymarker(pytest.mark.xfail(reason=reason, raises=AssertionError))
    assert_like_the_loop(cell, (20, *CELLS[cell][1:]), "cuda", torch.float32)


@pytest.mark.gpu
@pytest.mark.parametrize("rank", range(3))
@pytest.mark.parametrize(("cell", "batch", "units"), [*PLANNED_STEPS, (light_gru, 40, 640)])
def test_each_of_the_best_plans(matmul_tf32, cell, batch, units, rank, request):
    if cell is light_gru and rank == 0:
        reason = "the few ReLUs that rounding flips give a gradient 2.06 times the loop's error"
        request.applymarker(pytest.mark.xfail(reason=reason, raises=AssertionError))
    lengths = [(7 * sequence + 3) % 20 for sequence in range(batch)]
    with plan_rank(rank):
        assert_like_the_loop(
            cell, (19, batch, units), "cuda", torch.float32, lengths=lengths, reverse=rank == 1
        )


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("cell", "units"),
    [(slstm, 77), (rollout, 300), (layer_normed_lstm, 90), (independent_rnn, 33), (rms_normed_highway, 50)],
)
def test_true_float32_and_16_bits(cell, units, dtype):
    assert_like_the_loop(cell, (12, 7, units), "cuda", dtype)


@pytest.mark.gpu
def test_a_pass_is_one_launch_and_replays_in_a_cuda_graph(matmul_tf32):
    step, init, xs = slstm(lambda *shape, scale=1: scale * torch.randn(shape, device="cuda"), 30, 16, 256)
    [name] = kernels(po.scan, step, init, xs)
    assert name.startswith("scan_persistent")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = po.scan(step, init, xs)
    xs.normal_()
    graph.replay()
    torch.testing.assert_close(results, po.scan(step, init, xs), rtol=0, atol=0)
