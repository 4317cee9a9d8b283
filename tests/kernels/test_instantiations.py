"""Every kernel that was compiled runs, and is accurate."""

import re

import pytest
import torch

from paddle_ops._loading import CORE, extension

from support.launches import card
from support.paths import cast_every_pair, each_strategy_once, every_kernel, every_strategy, launch, over


@pytest.mark.gpu
@over(every_kernel())
def test_accuracy(path):
    path.oracle(path.make_inputs()).check(path.ours, path.eps)


@pytest.mark.gpu
@over(each_strategy_once())
def test_each_strategy_once(path):
    """`make quick` runs this alone."""
    path.oracle(path.make_inputs()).check(path.ours, path.eps)


@pytest.fixture(scope="module")
def every_launch():
    if not card().has_wgmma:
        pytest.skip("only Hopper, with a 9.0 build, can run every kernel")
    start = extension.start_recording()
    try:
        cast_every_pair()
        for path in every_kernel():
            launch(path)
    finally:
        launches = extension.stop_recording(start)
    return launches


@pytest.mark.gpu
def test_no_kernel_is_left_unrun(every_launch):
    # The names under which the core registers its kernels. All but two are templates.
    symbols = re.findall(rb"_ZN10paddle_ops\w+Ev\w+(?=\0)", CORE.read_bytes())
    compiled = {symbol.decode() for symbol in symbols}
    launched = {launch.symbol for launch in every_launch if launch.kernel != "packed_tables"} - {None}
    assert not launched - compiled, "the search of the binary missed these"
    unrun = "\n".join(sorted(map(torch._C._demangle, compiled - launched)))
    assert not unrun, (
        f"add a path to tests/support/paths.py for each of these, or stop compiling it:\n{unrun}"
    )


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("planner", "kernels"), [("rows", "softmax|layer_norm"), ("fc", "fc_.*tiles"), ("rnn", ".*_persistent_")]
)
def test_static_shared_memory_is_within_what_the_plans_leave(every_launch, planner, kernels):
    own = [each for each in every_launch if re.match(kernels, each.kernel) and each.shape.shared_bytes]
    assert 0 < max(each.static_shared_bytes for each in own) <= extension.plans.static_shared_bytes()[planner]


@pytest.mark.parametrize(
    ("op", "strategies"),
    [
        ("softmax", "tile warp block cluster grid two_pass columns_block columns_cluster columns_twice"),
        ("layer_norm", "tile warp block cluster grid two_pass"),
        ("add_norm", "tile warp block cluster grid two_pass"),
        ("channel_norm", "columns_block columns_cluster columns_twice"),
        (
            "cross_entropy",
            "stream_warp stream_block stream_walks stream_split columns_block columns_cluster columns_twice",
        ),
        (
            "group_norm",
            "whole_groups stream_warp stream_block stream_walks stream_split "
            "columns_block columns_cluster columns_twice",
        ),
        ("linear_loss", "warp warp_chunks block cluster grid two_pass"),
        ("gated", "few_rows few_rows_split apart"),
        ("fc", "dots few_rows few_columns split_tiles persistent_tiles gemm"),
        *(
            (cell, "warp block cluster mma_lone mma_masked mma_grid grid stepwise")
            for cell in ("gru", "lstm", "rnn")
        ),
    ],
)
def test_the_hazards_meet_each_strategy_in_each_pass(op, strategies):
    for index in (0, -1):
        met = [path.strategies[index] for path in every_strategy() if path.op == op]
        assert [name for name in strategies.split() if not any(each.startswith(name) for each in met)] == []


@pytest.mark.parametrize("op", ["gru", "lstm", "rnn"])
def test_the_hazards_meet_the_strategies_that_have_no_backward_pass(op):
    met = {path.strategies[0] for path in every_strategy() if path.op == op}
    assert met >= {"fused", "mma_wide_masked", "mma_wide_projects_masked"}
