"""Plans are pure functions of the shape and the card, so these need no GPU."""

import itertools

import pytest
import torch

from paddle_ops._extension import extension

plans = extension.plans
NO_CLUSTERS = [0] * 17
CARDS = {
    "P100": plans.Card(60, 56, 48 << 10, NO_CLUSTERS),
    "V100": plans.Card(70, 80, 96 << 10, NO_CLUSTERS),
    "T4": plans.Card(75, 40, 64 << 10, NO_CLUSTERS),
    "A100": plans.Card(80, 108, 163 << 10, NO_CLUSTERS),
    "RTX4090": plans.Card(89, 128, 99 << 10, NO_CLUSTERS),
    "H100": plans.Card(90, 132, 227 << 10, [0, 0, 66, 39, 30, 22, 17, 15, 15, 9] + [7] * 7),
    "H100_slice": plans.Card(90, 16, 227 << 10, [0, 0, 8, 5, 4, 3, 2, 2, 2] + [0] * 8),
    "H100_from_8.0_PTX": plans.Card(80, 132, 227 << 10, NO_CLUSTERS),
}
cards = pytest.mark.parametrize("card", CARDS.values(), ids=CARDS)
DTYPES = [torch.bfloat16, torch.float32, torch.float64]
WIDTHS = sorted(
    {max(1, (base << shift) + extra) for base in (2, 3) for shift in range(21) for extra in (-1, 0, 1)}
)


def assert_launchable(shape, card):
    assert 0 < shape.grid < 2**31
    assert 0 < shape.block <= 1024
    assert shape.shared_bytes <= card.shared_per_block
    assert shape.grid % shape.cluster == 0
    assert shape.cluster == 1 or card.resident_clusters[shape.cluster] > 0


@cards
@pytest.mark.parametrize("backward", [False, True])
def test_row_plans_cover_the_matrix(card, backward):
    for rows, width, dtype in itertools.product([1, 7, 1025, 100_000], WIDTHS, DTYPES):
        softmax = plans.softmax(card, rows, width, 1, dtype, backward)
        for plan in (softmax, plans.layer_norm(card, rows, width, dtype, backward)):
            assert_launchable(plan["shape"], card)
            assert plan["shape"].block == plan["lanes"] * plan["rows_per_block"]
            assert plan["shape"].block % 32 == 0
            assert plan["slice_packs"] <= plan["lanes"] * plan["packs"]
            last_start = max(row * width % plan["width"] for row in range(plan["width"]))
            assert plan["slices"] * plan["slice_packs"] * plan["width"] >= last_start + width

            rows_at_once = plan["shape"].grid // plan["slices"] * plan["rows_per_block"]
            keeps_its_columns = plan is not softmax and backward and rows_at_once * width % plan["width"] == 0
            assert rows_at_once >= rows or keeps_its_columns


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
        assert plan["tiles"] * plan["across"] * plan["width"] >= outer * inner
        assert plan["slices"] * plan["slice_length"] >= length


@pytest.mark.parametrize("offset", [0, 1, 3])
def test_cast_stays_vectorised_at_any_size_and_offset(offset):
    for count in [1001, 2**32 + 3]:
        assert count - 8 < 4 * plans.cast(count, torch.float16, torch.float32, offset)["packs"] <= count


@cards
def test_fc_fuses_few_rows_in_both_layouts(card):
    for transposed, strategy in [(True, "few_rows_dot"), (False, "few_rows_scale")]:
        for k, n, width in [(4096, 4096, 8), (1023, 1001, 1)]:
            plan = plans.fc(card, 1, k, n, torch.bfloat16, transposed)
            assert (plan["strategy"], plan["width"]) == (strategy, width)
            assert_launchable(plan["shape"], card)
        assert plans.fc(card, 4096, 768, 3072, torch.bfloat16, transposed)["strategy"] == "gemm"


@cards
@pytest.mark.parametrize("backward", [False, True])
def test_every_gru_plan_fits(card, backward):
    sizes = itertools.product([1, 5, 300, 100_000], [1, 31, 33, 256, 391, 1024, 5000], [1, 2], DTYPES)
    for batch, hidden, directions, dtype in sizes:
        ranked = plans.gru(card, 100, batch, hidden, directions, dtype, True, True, backward)
        persistent = [plan for plan in ranked if plan["strategy"] != "stepwise"]
        assert len(persistent) == len(ranked) - 1
        for plan in persistent:
            assert_launchable(plan["shape"], card)
            assert plan["units"] * plan["blocks"] >= hidden
            assert plan["jobs"] // directions * plan["columns"] >= batch
            assert plan["columns"] * plan["units"] <= plan["shape"].block * plan["width"]
            assert card.capability >= 80 or not plan["tensor_cores"]
            assert plan["shape"].cooperative == (plan["strategy"] == "grid")
            assert not plan["shape"].cooperative or plan["shape"].grid <= card.sm_count


@cards
def test_gru_is_persistent_from_capability_7(card):
    best = plans.gru(card, 1000, 1, 256, 1, torch.float32, True, True, False)[0]
    assert best["strategy"] == (
        "cluster" if card.capability >= 90 else "grid" if card.capability >= 70 else "stepwise"
    )


def test_gru_keeps_full_precision_when_tf32_is_off():
    assert not any(
        plan["tensor_cores"]
        for plan in plans.gru(CARDS["H100"], 100, 64, 256, 1, torch.float32, False, True, False)
    )


def test_gru_holds_1024_units_in_16_bits():
    for name, backward in itertools.product(["A100", "H100"], [False, True]):
        assert (
            plans.gru(CARDS[name], 256, 16, 1024, 1, torch.bfloat16, True, True, backward)[0]["strategy"]
            == "grid"
        )
