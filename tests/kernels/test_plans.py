"""Plans are pure functions of the shape and the card, so these need no GPU."""

import itertools

import pytest
import torch

from support.cards import CARDS, DTYPES, WIDTHS, assert_launchable, card_with, cards, plans


def assert_covers_a_row(plan, width):
    assert plan["slice_packs"] <= plan["lanes"] * plan["packs"]
    assert (plan["slices"] - 1) * plan["slice_packs"] < width // plan["width"]
    assert plan["slices"] * plan["slice_packs"] >= width // plan["width"]
    assert width % plan["width"] == 0 or plan["lanes"] >= plan["width"], "too few lanes for an edge"


@cards
@pytest.mark.parametrize("backward", [False, True])
def test_row_plans_cover_the_matrix(card, backward):
    for rows, width, dtype in itertools.product([1, 7, 1025, 100_000], WIDTHS, DTYPES):
        softmax = plans.softmax(card, rows, width, 1, dtype, backward)
        norms = [
            plans.layer_norm(card, rows, width, dtype, backward, has_residual=each) for each in (False, True)
        ]
        for plan in (softmax, *norms):
            shape, strategy = plan["shape"], plan["strategy"]
            assert_launchable(shape, card)
            assert shape.block == plan["lanes"] * plan["rows_per_block"]
            assert shape.block % 32 == 0
            assert_covers_a_row(plan, width)
            assert shape.cooperative == (strategy == "grid")
            assert strategy != "grid" or plan["slices"] <= shape.block
            assert strategy != "grid" or shape.grid * shape.block <= 1024 * card.cooperative_sms
            assert strategy != "tile" or (plan["lanes"] <= 32 and plan["tile_rows"] % 8 == 0)

            rows_at_once = shape.grid // plan["slices"] * (plan["tile_rows"] or plan["rows_per_block"])
            if plan is softmax or not backward:
                assert rows_at_once >= rows or strategy == "grid"
            else:
                assert rows_at_once >= rows or rows_at_once * width % plan["width"] == 0, "columns would move"
                is_ragged = width % plan["width"] != 0
                if plan["rows_per_block"] > 1 or (is_ragged and plan["slices"] == 1):
                    partial_bytes = 2 * plan["rows_per_block"] * width * max(4, dtype.itemsize)
                    assert shape.shared_bytes >= partial_bytes, "no room to stage the partial rows"


@cards
def test_a_norm_at_a_models_width_keeps_an_sm_busy(card):
    """An SM holds 1,024 threads, and with under 2,800 packs in flight falls short of its share of memory."""
    for width in range(384, 8192 + 1, 128):
        plan = plans.layer_norm(card, 10_000, width, torch.bfloat16, False)
        assert 1024 // plan["lanes"] * width // 8 >= 2800


@cards
def test_a_block_takes_a_whole_group_where_that_is_small(card):
    for channels, pixels, dtype in itertools.product([1, 3, 10, 700], [8, 64, 1000, 3072], DTYPES):
        plan = plans.group_norm(card, 64, 32 * channels, pixels, False, dtype, 32)
        assert (plan["strategy"] == "whole_groups") == (channels * pixels * dtype.itemsize <= 256 << 10)
        if plan["strategy"] == "whole_groups":
            assert_covers_a_row(plan, pixels)
            assert plan["shape"].block == plan["lanes"] * plan["rows_per_block"] <= 512
            assert (plan["shape"].grid, plan["shape"].block % 32) == (64 * 32, 0)


@cards
def test_one_vocabulary_row_gets_a_cluster_or_1024_threads(card):
    plan = plans.softmax(card, 1, 32000, 1, torch.float32, False)
    if card.capability >= 90:
        assert plan["strategy"] == "cluster"
    else:
        assert (plan["strategy"], plan["shape"].block) == ("block", 1024)


@cards
def test_column_plans_cover_the_tensor(card):
    for outer, length, inner in itertools.product([1, 1000], [1, 19, 8192, 10**6], [2, 3, 64, 1001, 1 << 16]):
        plan = plans.softmax(card, outer, length, inner, torch.float16, False)
        assert_launchable(plan["shape"], card)
        if plan["strategy"] == "tile":
            assert plan["tile_rows"] % inner == plan["tile_rows"] * length % 8 == 0
            assert plan["shape"].grid * plan["tile_rows"] >= outer * inner
            continue
        assert plan["tiles"] * plan["across"] * plan["width"] >= outer * inner
        assert plan["slices"] * plan["slice_length"] >= length


@cards
@pytest.mark.parametrize("backward", [False, True])
def test_column_blocks_are_whole_warps_of_whole_groups(card, backward):
    """The norms' and the loss's shuffles rely on it."""
    for outer, length, inner, dtype in itertools.product(
        [1, 3, 1000], [1, 9, 19, 100, 8192], [2, 3, 20, 1001], DTYPES
    ):
        for plan in (
            plans.cross_entropy(card, outer, length, inner, dtype, backward),
            plans.layer_norm(card, outer, length, dtype, backward, inner),
        ):
            assert_launchable(plan["shape"], card)
            assert plan["across"].bit_count() == 1 and plan["shape"].block in range(32, 257, 32)
            assert plan["tiles"] * plan["across"] * plan["width"] >= outer * inner
            assert (
                (plan["slices"] - 1) * plan["slice_length"] < length <= plan["slices"] * plan["slice_length"]
            )


@cards
def test_stream_plans_cover_the_matrix(card):
    for rows, width, dtype in itertools.product([1, 7, 1025], WIDTHS, DTYPES):
        plan = plans.cross_entropy(card, rows, width, 1, dtype, False)
        assert_launchable(plan["shape"], card)
        assert plan["shape"].block in range(32, 257, 32)
        assert plan["splits"] <= min(plan["slices"], plan["lanes"])
        assert_covers_a_row(plan, width)


@pytest.mark.parametrize("offset", [0, 1, 3])
def test_cast_stays_vectorised_at_any_size_and_offset(offset):
    for count in [1001, 2**32 + 3]:
        assert count - 8 < 4 * plans.cast(count, torch.float16, torch.float32, offset)["packs"] <= count


@cards
@pytest.mark.parametrize("transposed", [False, True])
def test_every_fc_plan_fits(card, transposed):
    sizes = [1, 9, 64, 200, 1001, 4096, 70_000]
    for m, k, n, dtype in itertools.product(sizes, sizes, sizes, DTYPES):
        ranked = plans.fc(card, m, k, n, dtype, transposed, "relu")
        own = [plan for plan in ranked if plan["strategy"] != "gemm"]
        assert len(own) == len(ranked) - 1
        for plan in own:
            assert_launchable(plan["shape"], card)
            if plan["strategy"] == "dots":
                assert min(m, n) == 1
                assert plan["shape"].grid * plan["shape"].block >= m * n * plan["lanes"]
                continue
            rows, columns = (n, m) if plan["strategy"] == "few_columns" else (m, n)
            assert plan["row_tiles"] * plan["tile_rows"] >= rows
            assert plan["column_tiles"] * plan["tile_columns"] >= columns
            skinny = plan["strategy"].startswith("few")
            depth = plan["steps"] * (64 if skinny else 128) // dtype.itemsize
            assert (plan["splits"] - 1) * depth < k <= plan["splits"] * depth
            assert skinny or (card.has_wgmma and plan["stages"] >= min(2, plan["steps"]))


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("name", "shape", "dtype", "strategies"),
    [
        ("A100", (4, 4096, 4096), torch.bfloat16, {"few_rows"}),
        ("T4", (8, 2048, 1000), torch.float32, {"few_rows"}),
        ("H100", (65536, 256, 1), torch.float32, {"dots", "few_columns"}),
        ("T4", (65536, 256, 1), torch.float16, {"dots"}),
        ("H100", (32, 4096, 4096), torch.bfloat16, {"few_rows", "split_tiles"}),
        ("H100", (16, 4096, 32000), torch.bfloat16, {"split_tiles", "persistent_tiles"}),
        ("H100", (4096, 768, 3072), torch.bfloat16, {"persistent_tiles"}),
        ("H100", (4096, 768, 3072), torch.float32, {"gemm"}),
        ("A100", (4096, 768, 3072), torch.bfloat16, {"gemm"}),
    ],
)
def test_fc_strategies(name, shape, dtype, strategies, transposed):
    assert plans.fc(CARDS[name], *shape, dtype, transposed, "relu")[0]["strategy"] in strategies


def test_estimates_follow_the_cards_bandwidth_and_its_sms():
    def fc(card, *shape):
        return plans.fc(card, *shape, torch.bfloat16, True, "identity")[0]["microseconds"]

    def gru(card, batch, hidden):
        ranked = plans.rnn(card, 10, batch, hidden, 1, torch.float64, False, True, False, 0)
        return ranked[0]["microseconds"]

    whole, slow_memory, few_sms = (
        card_with(80, *rest) for rest in [(128, 99, 2000), (128, 99, 1000), (64, 99, 2000)]
    )
    streams, multiplies = (1, 16384, 16384), (8192, 8192, 8192)
    for estimate, memory_bound, compute_bound in [
        (fc, streams, multiplies),
        (gru, (1 << 22, 8), (4096, 8192)),
    ]:
        ratios = [
            estimate(card, *problem) / estimate(whole, *problem)
            for problem in (memory_bound, compute_bound)
            for card in (slow_memory, few_sms)
        ]
        assert ratios == pytest.approx([2, 1, 1, 2], rel=0.3)


@cards
@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("cell", ["gru", "lstm", "rnn"])
def test_every_recurrent_plan_fits(card, backward, cell):
    sizes = itertools.product([1, 5, 300, 100_000], [1, 31, 33, 256, 391, 1024, 5000], [1, 2], DTYPES)
    for batch, hidden, directions, dtype in sizes:
        ranked = plans.rnn(card, 100, batch, hidden, directions, dtype, True, True, backward, 0, cell=cell)
        persistent = [plan for plan in ranked if plan["strategy"] != "stepwise"]
        assert len(persistent) == len(ranked) - 1
        for plan in persistent:
            assert_launchable(plan["shape"], card)
            assert plan["units"] * plan["blocks"] >= hidden
            assert plan["jobs"] // directions * plan["columns"] >= batch
            at_once = 8 if plan["strategy"] == "mma_grid" else plan["columns"]  # its tiles take turns
            assert at_once * plan["units"] <= plan["shape"].block * plan["width"]
            assert card.capability >= 80 or not plan["tensor_cores"]
            assert plan["shape"].cooperative == plan["strategy"].endswith("grid")
            assert not plan["shape"].cooperative or plan["shape"].grid <= card.cooperative_sms


@cards
@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("gates", [1, 2, 5])
def test_a_cell_that_is_not_compiled_in_has_plans_that_fit(card, backward, gates):
    """It has an extra input, four states and a constant."""
    shape = (gates, gates, 1, 5, 1, gates + 4, 0, False)
    for batch, hidden, dtype in itertools.product([1, 300], [16, 100, 256], [torch.float32, torch.float16]):
        ranked = plans.rnn(card, 100, batch, hidden, 1, dtype, True, True, backward, 0, shape=shape)
        persistent = [plan for plan in ranked if plan["strategy"] != "stepwise"]
        assert bool(persistent) == (card.capability >= 70)
        for plan in persistent:
            assert_launchable(plan["shape"], card)


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("layers", [2, 4])
def test_a_small_stack_has_a_plan_of_one_launch(backward, layers):
    for batch, hidden in itertools.product([1, 16, 500], [32, 50, 100, 256]):
        problem = (100, batch, hidden, 1, torch.float16, True, True, backward, hidden)
        best = plans.rnn(CARDS["H100"], *problem, cell="lstm", layers=layers)[0]
        assert_launchable(best["shape"], CARDS["H100"])
        assert best["shape"].grid == layers * best["jobs"] * best["blocks"]
        assert best["chunk_rows"] >= best["columns"]


@cards
def test_gru_is_persistent_from_capability_7(card):
    best = plans.rnn(card, 1000, 1, 256, 1, torch.float32, True, True, False, 0)[0]
    by_capability = {6: ["stepwise"], 7: ["grid"], 8: ["mma_grid"]}
    assert best["strategy"] in by_capability.get(card.capability // 10, ["mma", "cluster"])


def test_two_steps_do_not_repay_several_waves_of_teams_loading_their_weights():
    def strategy(steps):
        ranked = plans.rnn(CARDS["H100"], steps, 440, 512, 1, torch.bfloat16, False, True, False, 16)
        return ranked[0]["strategy"]

    assert (strategy(2), strategy(200)) == ("fused", "cluster")


def test_gru_keeps_full_precision_when_tf32_is_off():
    assert not any(
        plan["tensor_cores"]
        for plan in plans.rnn(CARDS["H100"], 100, 64, 256, 1, torch.float32, False, True, False, 0)
    )


def test_gru_holds_1024_units_in_16_bits():
    for name, backward in itertools.product(["A100", "H100"], [False, True]):
        best = plans.rnn(CARDS[name], 256, 16, 1024, 1, torch.bfloat16, True, True, backward, 0)[0]
        assert best["strategy"] == "mma_grid"


@pytest.mark.parametrize(
    ("name", "has_them"), [("V100", False), ("T4", False), ("A100", True), ("B200", True)]
)
def test_tensor_cores_are_priced_only_on_cards_that_have_them(name, has_them):
    card = CARDS[name]

    def gemm_times(dtype, tf32):
        ranked = [
            plans.fc(card, 4096, 4096, 4096, dtype, True, "relu", tf32),
            plans.rnn(card, 100, 4096, 2048, 1, dtype, tf32, True, False, 0),
            plans.rnn_step(card, 4096, 2048, dtype, tf32, True, "gru"),
        ]
        kinds = ("gemm", "stepwise", "gemms")
        return [plan["microseconds"] for each in ranked for plan in each if plan["strategy"] in kinds]

    exact = gemm_times(torch.float32, False)
    for dtype in (torch.float32, torch.bfloat16):
        gains = [slow / fast for slow, fast in zip(exact, gemm_times(dtype, True), strict=True)]
        assert [gain > 2 for gain in gains] == [has_them] * 3


@cards
def test_a_norms_backward_pass_reserves_only_the_two_stages_that_it_uses(card):
    plan = plans.layer_norm(card, 10**5, 4096, torch.half, True)
    stage_bytes = plan["rows_per_block"] * 2 * 4096 * torch.half.itemsize
    assert plan["shape"].shared_bytes // stage_bytes == 2
