"""The benchmark of random cases, with small sizes and a made-up clock."""

import csv
import dataclasses
import itertools

import pytest
import torch

from benchmarks import never_slower
from benchmarks.cases import random_cases
from benchmarks.harness import runner, timing
from benchmarks.never_slower import Timed

pytestmark = pytest.mark.usefixtures("matmul_flag_restored")


@pytest.fixture
def small_and_untimed(monkeypatch):
    """Every pass takes us 30 us, and torch 20."""
    size, times = random_cases.size, itertools.cycle([30.0, 20.0])
    monkeypatch.setattr(random_cases, "size", lambda generator, largest: size(generator, min(largest, 12)))
    monkeypatch.setattr(timing, "MOST_SETS", 8)
    monkeypatch.setattr(timing, "device_microseconds", lambda calls: next(times))
    monkeypatch.setattr(runner, "peak_megabytes", lambda call: 0.0)


def names(op, seed, count):
    return [drawn.case.name for drawn in random_cases.draw(op, seed, count)]


@pytest.mark.parametrize("op", random_cases.DRAWS)
def test_a_seed_fixes_the_cases(op):
    assert names(op, 1, 10) == names(op, 1, 20)[:10]
    assert not set(names(op, 1, 10)) & set(names(op, 2, 10))


@pytest.mark.parametrize("op", random_cases.DRAWS)
def test_the_cases_cover_each_dtype_and_layout(op):
    drawn = " ".join(names(op, 0, 400))
    words = [",float16", ",bfloat16", ",float32", ",float64", "gradient=sliced"]
    words += [f",{layout}" for layout in ("contiguous", *random_cases.ROW_LAYOUTS)]
    assert [word for word in words if word not in drawn] == []


def test_each_layout_keeps_the_values_and_has_its_own_place_for_them():
    values = torch.randn(2, 3, 4, 5)
    tensors = [lay_out(values) for lay_out in random_cases.LAYOUTS.values()]
    assert all(torch.equal(tensor, values) for tensor in tensors)
    assert len({(tensor.stride(), tensor.storage_offset()) for tensor in tensors}) == len(tensors)


def test_a_case_has_the_layouts_that_its_name_gives(small_and_untimed):
    for case, _ in random_cases.draw("add_norm", 0, 100):
        *_, of_inputs, of_gradient = case.name.split(",")
        x, residual, *_ = case.make_inputs()
        layouts = [*of_inputs.split("/"), of_gradient.removeprefix("gradient=")]
        for tensor, layout in zip([x, residual, case.make_gradient(x)], layouts, strict=True):
            expected = random_cases.LAYOUTS[layout](tensor.new_empty(tensor.shape))
            assert (tensor.stride(), tensor.storage_offset()) == (
                expected.stride(),
                expected.storage_offset(),
            )


@pytest.mark.parametrize("op", random_cases.DRAWS)
def test_each_pass_is_checked_and_written(op, small_and_untimed, tmp_path):
    draws = random_cases.draw(op, 0, 4)
    assert never_slower.run({op: draws}, tmp_path / "times.csv") == 0
    rows = list(csv.reader((tmp_path / "times.csv").read_text().splitlines()))
    assert rows[1:] == [[op, case.name, each, "30.0", "20.0"] for case, _ in draws for each in case.passes]


def test_a_wrong_result_is_reported_and_the_other_cases_are_timed(small_and_untimed, tmp_path, capsys):
    first, second = random_cases.draw("linear", 0, 2)
    contenders = first.case.make_contenders()
    contenders["paddle_ops"] = lambda *inputs: contenders["torch"](*inputs) * 1.05
    wrong = first._replace(case=dataclasses.replace(first.case, make_contenders=lambda: contenders))
    assert never_slower.run({"linear": [wrong, second]}, tmp_path / "times.csv") == 1
    printed = capsys.readouterr().out
    assert f"FAILED linear {first.case.name}: wrong result" in printed
    assert "1 of 1 cases lose" in printed


def test_the_summary_counts_a_case_once_and_gives_the_worst_first():
    times = {
        "within a microsecond": [(2.0, 1.0), (10, 20)],
        "within a tenth": [(110, 100), (100, 110)],
        "one pass": [(10, 20), (40, 20)],
        "both passes": [(20, 10), (30, 10)],
    }
    cases = [
        [Timed("op", name, each, *pair) for each, pair in zip(["forward", "both"], pairs, strict=True)]
        for name, pairs in times.items()
    ]
    assert never_slower.summary("op", cases).splitlines() == [
        "op: 2 of 4 cases lose (50.0%). Time over torch's: 3.00 at worst, 1.25 as a geometric mean",
        "   3.00  30.0 us, torch 10.0  both passes both",
        "   2.00  40.0 us, torch 20.0  one pass both",
    ]
