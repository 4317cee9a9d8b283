"""Small problems that between them reach every kernel that a plan can choose.

They are found by asking the planners, for cards of 16 SMs, on which small inputs reach the kernels meant
for large ones. Run as a script, this launches each of them once, for compute-sanitizer.
"""

import argparse
import contextlib
import functools
import itertools
import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import pytest
import torch
from torch.utils._pytree import tree_leaves

import paddle_ops as po
from paddle_ops._loading import extension
from paddle_ops._ops.recurrence import Options

from support import references
from support.accuracy import Oracle, outputs_and_gradients
from support.launches import plan_rank, setting
from support.steps import PLANNED_STEPS, fused, results_of, textbook_gru
from support.tensors import FLOATS, randn, views_of

plans = extension.plans
SM_COUNT = 16
BANDWIDTH_PER_SM = 25396  # an H100's, in bytes a microsecond
TF32_EPS = 2**-10
HALVES = [torch.float16, torch.bfloat16]
GATES, STATES = {"gru": 3, "lstm": 4, "rnn": 1}, {"gru": 1, "lstm": 2, "rnn": 1}
CAST_TYPES = [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
CAST_TYPES += [torch.float8_e4m3fn, torch.float8_e5m2, *FLOATS]


class SmallCard(NamedTuple):
    capability: int
    shared_kilobytes: int
    sms: int = SM_COUNT

    @functools.cache  # noqa: B019  (there are five)
    def limits(self):
        clusters = [self.sms // size if self.capability >= 90 and size > 1 else 0 for size in range(17)]
        return plans.Card(
            self.capability, self.sms, self.shared_kilobytes << 10, clusters, True, BANDWIDTH_PER_SM
        )

    @contextlib.contextmanager
    def planned(self):
        """A real card that has less than this one keeps its own limits, and so takes other plans."""
        with (
            setting("capability_limit", self.capability),
            setting("sm_limit", self.sms),
            setting("shared_limit", self.shared_kilobytes << 10),
            setting("bandwidth_per_sm", BANDWIDTH_PER_SM),
        ):
            yield


CARDS = [SmallCard(90, 227), SmallCard(80, 99), SmallCard(70, 64), SmallCard(60, 48)]
GRID_CARD = SmallCard(80, 163, sms=66)  # the smallest that holds a team for H = 1024


def softmax(x, dim=-1, log=False, widens=False):
    return (po.log_softmax if log else po.softmax)(x, dim, torch.float32 if widens else None)


def permuted(x, order, function=softmax):
    return function(x.permute(order))


def targets_for(x):
    """From the last class down, with every fifth ignored."""
    rows = torch.arange(x.numel() // x.shape[1], device=x.device).view(x[:, 0].shape)
    return ((-1 - 7 * rows) % x.shape[1]).masked_fill(rows % 5 == 4, -100)


def losses(x, function=po.cross_entropy):
    """Of each row; and their mean, with weights and smoothing."""
    target, weight = targets_for(x), (torch.arange(x.shape[1], device=x.device) % 3 + 1).to(x.dtype)
    return function(x, target, reduction="none"), function(x, target, weight, label_smoothing=0.25).view(1)


def linear_losses(x, linear_weight, linear_bias, function=po.linear_cross_entropy):
    """Of each row; and their sum, with every option."""
    classes = len(linear_weight)
    target = targets_for(x[:, :1].expand(-1, classes))
    weight = (torch.arange(classes, device=x.device) % 3 + 1).to(
        x.dtype
    ) / 256  # so that float16 holds the sum
    options = {"linear_bias": linear_bias, "weight": weight, "label_smoothing": 0.25, "softcap": 3.0}
    total = function(x, linear_weight, target, reduction="sum", **options)
    return function(x, linear_weight, target, reduction="none"), total.view(1)


def our_group_norm(*arguments, activation, widens):
    with torch.autocast("cuda", enabled=widens):
        return po.group_norm(*arguments, activation=activation)


def group_norm(x, *parameters, groups, channels_last, widens=False, function=our_group_norm):
    images = x.movedim(-1, 1) if channels_last else x
    return function(images, groups, *parameters, activation="silu", widens=widens)


def layer_norm(x, weight=None, bias=None, eps=1e-5, widens=False, centres=True, dim=None):
    if not centres:
        return po.rms_norm(x, x.shape[dim or -1], weight, eps, dim=dim)
    with torch.autocast("cuda", enabled=widens):
        return po.layer_norm(x, x.shape[dim or -1], weight, bias, eps, dim=dim)


def add_norm(x, residual, *parameters, centres):
    return (po.add_layer_norm if centres else po.add_rms_norm)(
        x, residual, x.shape[-1], *parameters, eps=1e-5
    )


def linear(x, weight, bias=None, activation=None, layout="NK"):
    if layout == "NK":
        return po.linear(x, weight, bias, activation)
    return po.fc(x, weight, bias, activation, in_num_col_dims=x.dim() - 1)


def masks_for(x):
    steps, batch = (torch.arange(size, device=x.device) for size in x.shape[:2])
    return {"lengths": len(x) - batch % (len(x) + 1), "resets": (steps[:, None] + batch) % 5 == 3}


def uneven_lengths(x):
    """For ten steps, with empty sequences among them."""
    return torch.tensor([3, 10, 0, 7, 0, 1, 10, 9, 2], device=x.device).repeat(x.shape[1])[: x.shape[1]]


def gru(x, *others, masked=False, function=po.gru, **options):
    return function(x, *others, **(masks_for(x) if masked else {}) | options)


def lstm(x, h, c, *parameters, masked=False, function=po.lstm, **options):
    output, states = function(x, (h, c), *parameters, **(masks_for(x) if masked else {}) | options)
    return output, *states


def our_layers(
    mode, x, states, parameters, lengths=None, resets=None, batch_sizes=None, batch_first=False, scales=()
):
    """As `references.layers`. Only the private operator takes a mask, here for a dropout of one half."""
    (count, batch, hidden), (hx, cx) = states[0].shape, [*states, None][:2]
    tensors = (x, hx, cx, list(parameters), lengths, resets, batch_sizes)
    if not len(scales):
        options = (True, count, 0.0, False, batch_first, True, "tanh", "sigmoid")
        return tuple(torch.ops.paddle_ops._rnn_layers(mode, *tensors, batch, *options))
    kept = torch.nn.functional.pad(scales > 0, (0, -hidden % extension.size_multiple(x.itemsize)))
    options = Options(mode.partition("_")[0], count, 1, True, True, batch_first=batch_first, dropout=0.5)
    return torch.ops.paddle_ops._recurrence_forward(*tensors, kept, batch, *options, False)[: 1 + len(states)]


def rnn(x, hx, *parameters, masked=False, function=our_layers, **options):
    output, h_n = function(
        "RNN_TANH", x, [hx[None]], parameters, **(masks_for(x) if masked else {}) | options
    )
    return output, h_n[0]


PACKED_BATCH_SIZES = [9, 9, 8, 6, 6, 6, 3, 2, 2, 1, 1]


def stack(x, *others, mode, layout, drops=False, function=our_layers):
    states, parameters = others[: 1 + (mode == "LSTM")], others[1 + (mode == "LSTM") :]
    options = masks_for(x) if layout == "masked" else {"batch_first": layout == "batch_first"}
    if layout == "packed":
        options["batch_sizes"] = torch.tensor(PACKED_BATCH_SIZES)
    if drops:
        shape = (len(states[0]) - 1, *x.shape[:-1], states[0].shape[2])
        options["scales"] = (torch.arange(math.prod(shape), device=x.device) % 7 < 4).view(shape).to(
            x.dtype
        ) * 2
    return function(mode, x, list(states), parameters, **options)


def cast(x, step=1, function=po.cast):
    return function(x[:, ::step], torch.float64 if x.dtype == torch.float64 else torch.float16)


# By op: ours, and the same in plain torch.
FUNCTIONS: dict[str, tuple[Callable, Callable]] = {
    "softmax": (softmax, references.softmax),
    "permuted": (permuted, functools.partial(permuted, function=references.softmax)),
    "cross_entropy": (losses, functools.partial(losses, function=references.cross_entropy)),
    "linear_loss": (
        linear_losses,
        functools.partial(linear_losses, function=references.linear_cross_entropy),
    ),
    "layer_norm": (layer_norm, references.layer_norm),
    "channel_norm": (layer_norm, references.layer_norm),
    "group_norm": (group_norm, functools.partial(group_norm, function=references.group_norm)),
    "add_norm": (add_norm, references.add_norm),
    "gated": (po.gated_linear, references.gated_linear),
    "fc": (linear, references.linear),
    "gru": (gru, functools.partial(gru, function=references.gru)),
    "lstm": (lstm, functools.partial(lstm, function=references.lstm)),
    "rnn": (rnn, functools.partial(rnn, function=references.layers)),
    "stack": (stack, functools.partial(stack, function=references.layers)),
    "cast": (cast, functools.partial(cast, function=torch.Tensor.to)),
}


@dataclass
class Path:
    op: str
    shapes: list[tuple[int, ...]]  # of the input, and of the other operands
    dtype: torch.dtype
    strategies: list[str]  # of each pass, or whatever else sets its code apart within a kernel
    kernels: list[tuple] = field(default_factory=list)  # what picks their instantiations, beside the types
    options: dict = field(default_factory=dict)
    parameter_dtype: torch.dtype | None = None
    card: SmallCard = CARDS[0]
    rank: int = 0
    tf32: bool = False

    def __str__(self):
        sizes = "x".join(map(str, self.shapes[0]))
        return "-".join([self.op, *self.strategies, sizes, str(self.dtype).removeprefix("torch.")])

    @property
    def eps(self):
        return TF32_EPS if self.tf32 else None

    @contextlib.contextmanager
    def planned(self):
        with self.card.planned(), plan_rank(self.rank), pytest.MonkeyPatch.context() as patch:
            patch.setattr(torch.backends.cudnn, "allow_tf32", self.tf32)
            yield

    def make_inputs(self, fill=randn):
        def make(index, shape):
            is_weight = len(shape) == 2 and index > STATES.get(self.op, 0) and self.op != "add_norm"
            depth = shape[0 if self.options.get("layout") == "KN" else -1]
            dtype = self.parameter_dtype if index > 0 and self.parameter_dtype else self.dtype
            return fill(*shape, dtype=dtype, scale=max(depth, 4) ** -0.5 if is_weight else 1)

        return [make(index, shape) for index, shape in enumerate(self.shapes)]

    def ours(self, *tensors, **changes):
        return FUNCTIONS[self.op][0](*tensors, **(self.options | changes))

    def formula(self, *tensors, **changes):
        return FUNCTIONS[self.op][1](*tensors, **(self.options | changes))

    def oracle(self, tensors, **changes):
        """The seeds lean to one side, so that a bias gradient of one element is not mostly cancellation."""
        formula = functools.partial(self.formula, **changes)
        outputs = formula(*tensors)
        seeds = [torch.randn_like(output) + 0.5 for output in tree_leaves(outputs)]
        return Oracle(formula, tensors, units=2, seeds=seeds)


def covering(paths, traits):
    """The smallest paths that between them have every trait."""
    seen, chosen = set(), []
    for path in sorted(paths, key=lambda path: sum(map(math.prod, path.shapes))):
        if new := set(traits(path)) - seen:
            seen |= new
            chosen.append(path)
    return chosen


def for_each_strategy(paths):
    return covering(
        paths, lambda path: [(path.op, path.dtype, *numbered) for numbered in enumerate(path.strategies)]
    )


def for_each_kernel(paths):
    def traits(path):
        types = (path.op, path.dtype, path.parameter_dtype, path.options.get("widens"))
        return [(types, numbered) for numbered in [*enumerate(path.strategies), *enumerate(path.kernels)]]

    return covering(paths, traits)


def matrices(row_counts, most_elements):
    widths = [(base << shift) + odd for base in (2, 3) for shift in range(1, 22) for odd in (0, 1)]
    shapes = [(max(row_counts), 3), *itertools.product(row_counts, widths)]
    return [shape for shape in shapes if math.prod(shape) <= most_elements]


def row_traits(plan, rows, width):
    ragged = width % plan["width"] != 0
    walks = plan["shape"].grid // plan["slices"] * (plan["tile_rows"] or plan["rows_per_block"]) < rows
    words = [plan["strategy"]] + ["ragged"] * ragged + ["walks"] * walks
    words += ["combined"] * (plan["slices"] > plan["lanes"] and not ragged)
    return "_".join(words), (plan["strategy"] in ("tile", "grid") and plan["strategy"], plan["packs"], ragged)


ROW_COUNTS, MOST_ELEMENTS = (3, 24, 70, 2100), 5 << 20
LENGTHS_AND_INNERS = [(5, 3), (5, 4101), (21, 4101), (500, 3), (500, 8), (3000, 3), (3000, 8), (40_000, 8)]


def column_traits(plan):
    meeting = "block" if plan["slices"] == 1 else "cluster" if plan["shape"].cluster > 1 else "twice"
    return f"columns_{meeting}", ("columns", plan["width"], plan["depth"])


def column_shapes(row_counts, most_elements):
    shapes = [(outer, *sizes) for outer in row_counts for sizes in LENGTHS_AND_INNERS]
    return [shape for shape in shapes if math.prod(shape) <= most_elements]


def softmax_paths(dtype, widens=False, row_counts=ROW_COUNTS, most_elements=MOST_ELEMENTS):
    planned_as = torch.float32 if widens else dtype
    shapes = [(*matrix, 1) for matrix in matrices(row_counts, most_elements)]
    shapes += column_shapes(row_counts, most_elements)
    for card, shape in itertools.product(CARDS[:2], shapes):
        strategies, kernels = [], []
        for backward in (False, True):
            plan = plans.softmax(card.limits(), *shape, planned_as, backward)
            if plan["strategy"] == "columns":
                strategy, kernel = column_traits(plan)
            else:
                strategy, kernel = row_traits(plan, shape[0] * shape[2], shape[1])
            strategies.append(strategy + "_inner" * (shape[2] > 1 and plan["strategy"] == "tile"))
            kernels.append(kernel)
        yield Path("softmax", [shape], dtype, strategies, kernels, {"dim": 1, "widens": widens}, card=card)


def layer_norm_paths(
    dtype, parameter_dtype=None, widens=False, row_counts=ROW_COUNTS, most_elements=MOST_ELEMENTS
):
    planned_as = torch.float32 if widens else dtype
    for card, (rows, width) in itertools.product(CARDS[:2], matrices(row_counts, most_elements)):
        both = (
            plans.layer_norm(card.limits(), rows, width, planned_as, backward) for backward in (False, True)
        )
        strategies, kernels = zip(*(row_traits(plan, rows, width) for plan in both), strict=True)
        shapes = [(rows, width), (width,), (width,)]
        yield Path(
            "layer_norm", shapes, dtype, strategies, kernels, {"widens": widens}, parameter_dtype, card
        )


def add_norm_paths(dtype, row_counts=ROW_COUNTS, most_elements=1 << 20):
    """On layer_norm's kernels, so the longest rows add nothing. Each type takes one of the two norms."""
    centres = dtype.itemsize > 2
    for card, (rows, width) in itertools.product(CARDS[:2], matrices(row_counts, most_elements)):
        both = (
            plans.layer_norm(card.limits(), rows, width, dtype, backward, has_residual=True)
            for backward in (False, True)
        )
        strategies, kernels = zip(*(row_traits(plan, rows, width) for plan in both), strict=True)
        shapes = [(rows, width)] * 2 + [(width,)] * (1 + centres)
        yield Path("add_norm", shapes, dtype, strategies, kernels, {"centres": centres}, card=card)


def channel_norm_paths(
    dtype, parameter_dtype=None, widens=False, row_counts=ROW_COUNTS, most_elements=MOST_ELEMENTS
):
    for card, shape in itertools.product(CARDS[:2], column_shapes(row_counts, most_elements)):
        plan = plans.layer_norm(card.limits(), *shape[:2], dtype, False, inner=shape[2])
        strategy, kernel = column_traits(plan)
        strategy += "_chunks" * (plan["slice_length"] > plan["along"] * plan["depth"])
        # In float16 the bias's gradient would overflow there.
        strategy += "_tall" * (plan["tiles"] > 1024 and dtype != torch.float16)
        shapes, options = [shape, shape[1:2], shape[1:2]], {"dim": 1, "widens": widens}
        yield Path("channel_norm", shapes, dtype, [strategy], [kernel], options, parameter_dtype, card)


def stream_traits(plan, length):
    """For a pass that holds no row, whose plan may also be one of columns."""
    if plan["strategy"] == "columns":
        return column_traits(plan)
    kernel = "single" if plan["width"] == 1 else "ragged" if length % plan["width"] else "whole"
    teams = {
        "split": plan["splits"] > 1,
        "walks": plan["slices"] > 1,
        "block": plan["lanes"] > 32,
        "warp": True,
    }
    return f"stream_{next(filter(teams.get, teams))}_{kernel}", kernel


# Each is ragged, or short, in packs of any width.
PIXEL_COUNTS = (7, 64, 201, 3000, 3001, 12_000, 40_000, 40_001)


def group_norm_paths(dtype, widens=False, batches=(2, 40), most_elements=1 << 20):
    sizes = itertools.product(batches, [(6, 3), (20, 2), (600, 2)], PIXEL_COUNTS)
    for card, (batch, (channels, groups), pixels), last in itertools.product(CARDS[:2], sizes, (False, True)):
        if batch * channels * pixels > most_elements:
            continue
        plan = plans.group_norm(card.limits(), batch, channels, pixels, last, dtype, groups)
        if plan["strategy"] == "whole_groups":
            words = ["walks"] * (plan["slices"] > 1) + ["rounds"] * (
                plan["rows_per_block"] < channels // groups
            )
            strategy, kernel = "_".join(["whole_groups", *words]), "whole_groups"
        else:
            strategy, kernel = stream_traits(plan, pixels)
        # Such a group has more planes than a block has threads.
        strategy += "_wide_groups" * (channels // groups > 256 and pixels == PIXEL_COUNTS[0])
        shapes = [(batch, pixels, channels) if last else (batch, channels, pixels), (channels,), (channels,)]
        options = {"groups": groups, "channels_last": last, "widens": widens}
        parameter_dtype = torch.float32 if widens else None
        yield Path("group_norm", shapes, dtype, [strategy], [kernel], options, parameter_dtype, card)


def linear_loss_paths(dtype, row_counts=(3, 24, 301), most_elements=MOST_ELEMENTS):
    """Under rank 1, the most rows take three chunks."""
    for card, (rows, classes) in itertools.product(CARDS[:2], matrices(row_counts, most_elements)):
        plan = plans.linear_cross_entropy(card.limits(), min(rows, 128), classes, dtype)
        has_tail = classes % plan["width"] != 0
        strategy, kernel = row_traits(plan, min(rows, 128), classes + -classes % plan["width"])
        strategy += "_chunks" * (rows > 128 and plan["slices"] == 1) + "_tail" * (
            has_tail and classes < 1 << 16
        )
        shapes = [(rows, 8), (classes, 8), (classes,)]
        yield Path("linear_loss", shapes, dtype, [strategy], [kernel], card=card, rank=1)


def cross_entropy_paths(dtype, row_counts=ROW_COUNTS, most_elements=MOST_ELEMENTS):
    shapes = [(*matrix, 1) for matrix in matrices(row_counts, most_elements)] + column_shapes(
        row_counts, most_elements
    )
    for card, shape in itertools.product(CARDS[:2], shapes):
        plan = plans.cross_entropy(card.limits(), *shape, dtype, False)
        strategy, kernel = stream_traits(plan, shape[1])
        yield Path("cross_entropy", [shape], dtype, [strategy], [kernel], card=card)


def permuted_paths(dtype):
    for name, shape, order in [
        ("transposed", (3, 70, 2, 66), (2, 0, 3, 1)),
        ("packs", (9, 5, 16), (1, 0, 2)),
        ("elements", (9, 37, 3), (0, 2, 1)),
    ]:
        yield Path("permuted", [shape], dtype, [name], options={"order": order})


FC_SIZES = [(1, 1032, 40), (1, 333, 41), (300, 136, 1), (700, 136, 520), (700, 131, 517)]
FC_SIZES += [
    (m, k + odd, n + odd)
    for m, k, n in [(5, 520, 72), (13, 520, 72), (200, 520, 8), (150, 520, 136)]
    for odd in (0, 3)
]


def fc_paths(dtype, sizes=FC_SIZES):
    for (m, k, n), layout, activation in itertools.product(sizes, ["NK", "KN"], ["silu", None]):
        shapes = [(m, k), (n, k) if layout == "NK" else (k, n), (n,)]
        ranked = plans.fc(CARDS[0].limits(), m, k, n, dtype, layout == "NK", activation or "identity")
        is_meant_for = {"dots": True, "few_rows": 1 < m < n, "few_columns": 1 < n < m}
        for rank, plan in enumerate(ranked):
            strategy, odd = plan["strategy"], k % 8 != 0
            if not is_meant_for.get(strategy, min(m, n) > 1):
                continue
            words = ["column"] * (n == 1) + ["split"] * (plan["splits"] > 1) + ["odd"] * odd
            name = "_".join([strategy, layout, *words])
            tile = (plan["tile_rows"], plan["tile_columns"] if strategy.endswith("tiles") else 0)
            walks = plan["row_tiles"] * plan["column_tiles"] > plan["shape"].grid
            kernels = [(strategy, layout, odd, tile, walks), (activation, odd)]
            yield Path(
                "fc", shapes, dtype, [name], kernels, {"activation": activation, "layout": layout}, rank=rank
            )


GATED_SIZES = [(1, 1032, 41), (5, 520, 72), (13, 520, 75), (5, 523, 72), (150, 136, 137)]


def gated_paths(dtype, sizes=GATED_SIZES):
    for m, k, n in sizes:
        shapes = [(m, k), (n, k), (n, k), (n,), (n,)]
        ranked = [
            plan
            for plan in plans.fc(CARDS[0].limits(), m, k, 2 * n, dtype, True, "silu")
            if plan["strategy"] == "few_rows"
        ]
        if m > 16 or k % 8 or not ranked:
            yield Path("gated", shapes, dtype, ["apart_few" if m <= 16 else "apart"])
            continue
        for rank, plan in enumerate(ranked):
            name = "few_rows" + "_split" * (plan["splits"] > 1) + "_one" * (m == 1)
            yield Path("gated", shapes, dtype, [name], [plan["tile_rows"]], rank=rank)


def tf32_settings(dtype):
    return [False, True] if dtype == torch.float32 else [False]


def recurrent_shapes(cell, steps, batch, size, hidden):
    gates, states = GATES[cell] * hidden, [(batch, hidden)] * STATES[cell]
    return [(steps, batch, size), *states, (gates, size), (gates, hidden), (gates,), (gates,)]


gru_shapes = functools.partial(recurrent_shapes, "gru")

# As (steps, batch, input size, hidden size). Ten steps go round the longest ring of inputs, and one in L2.
RECURRENT_SIZES = [
    (10, 9, 8, 4),
    (10, 9, 16, 8),
    (10, 9, 24, 13),
    (10, 9, 8, 32),
    (10, 9, 8, 64),
    (10, 9, 24, 104),
    (10, 130, 24, 200),
]
FEWEST_TF32_FEATURES = 16  # a signal of fewer stays exact
# The op, and the options that pick a cell of its own.
CELLS = [("gru", {"reset_after": True}), ("gru", {"reset_after": False}), ("lstm", {}), ("rnn", {})]


def recurrent_traits(plan, hidden, reset_after, masked):
    """The name of a plan's way through the code, and what picks its kernel."""
    strategy, is_mma = plan["strategy"], plan["strategy"].startswith("mma")
    words = [strategy] + ["mma"] * (plan["tensor_cores"] and not is_mma) + ["before"] * (not reset_after)
    words += ["counted"] * (strategy == "grid" and not plan["polled"])
    words += ["lone"] * (strategy == "mma" and plan["blocks"] == 1) + ["projects"] * plan["projects"]
    words += ["turns"] * (strategy == "mma_grid" and plan["columns"] > 8)
    is_usual, units = not masked and strategy != "grid", strategy == "warp" and plan["units"]
    team = (reset_after, plan["tensor_cores"], plan["words"], units, is_usual, plan["width"])
    depth = math.ceil(hidden / (256 if strategy == "mma_grid" else 128))
    kernel = plan["kernel"] if strategy == "mma" else (strategy, depth, plan["split"]) if is_mma else team
    return "_".join(words + ["masked"] * masked), kernel


def recurrent_paths(dtype, sizes=RECURRENT_SIZES, cards=CARDS[::2], maskings=(False, True), cells=CELLS):
    for card, size, tf32, (op, options), masked in itertools.product(
        cards, sizes, tf32_settings(dtype), cells, maskings
    ):
        (steps, batch, input_size, hidden), reset_after = size, options.get("reset_after", True)
        input_size = max(input_size, FEWEST_TF32_FEATURES) if tf32 else input_size
        problem = (card.limits(), steps, batch, hidden, 1, dtype, tf32, reset_after)
        passes = [
            plans.rnn(*problem, each, input_size, cell=op, has_lengths=masked) for each in (False, True)
        ]
        for rank in range(max(map(len, passes))):
            traits = (
                recurrent_traits(ranked[rank % len(ranked)], hidden, reset_after, masked) for ranked in passes
            )
            strategies, kernels = map(list, zip(*traits, strict=True))
            kernels.append((strategies[0] != "fused" and "projects" not in strategies[0] and input_size,))
            shapes = recurrent_shapes(op, steps, batch, input_size, hidden)
            yield Path(
                op, shapes, dtype, strategies, kernels, options | {"masked": masked}, None, card, rank, tf32
            )


def mma_paths(dtype, hidden_sizes, card=CARDS[0]):
    sizes = [(10, 9, 24, hidden) for hidden in hidden_sizes]
    paths = recurrent_paths(dtype, sizes, [card], [False])
    return (path for path in paths if any(name.startswith("mma") for name in path.strategies))


gru_paths = functools.partial(recurrent_paths, cells=CELLS[:2])

# The batches and hidden sizes that reach all of each kernel for a single step.
STEPS = {
    "dots": [(1, 16), (1, 13), (3, 16), (3, 13)],
    "wgmma": [(40, 64), (600, 128)],
    "gemms": [(9, 16), (9, 13)],
}
STEPS |= {"tiles": [(40, 64), (40, 61)], "large_tiles": [(140, 64), (140, 61)]}


def step_paths(dtype):
    for (name, sizes), tf32, (op, options) in itertools.product(STEPS.items(), tf32_settings(dtype), CELLS):
        reset_after = options.get("reset_after", True)
        for batch, hidden in sizes:
            ranked = plans.rnn_step(CARDS[0].limits(), batch, hidden, dtype, tf32, reset_after, op)
            names = [plan["strategy"] for plan in ranked]
            if name not in names:
                continue
            words = (
                ["step", name] + ["one"] * (batch == 1) + ["tall"] * (batch > 512) + ["odd"] * (hidden % 2)
            )
            strategy = "_".join(words + ["tf32"] * tf32 + ["before"] * (not reset_after))
            shapes = recurrent_shapes(op, 1, batch, hidden, hidden)
            yield Path(op, shapes, dtype, [strategy], options=options, rank=names.index(name), tf32=tf32)


def tall_paths(dtype):
    """Enough rows for `tall_products`, whose narrow tiles cut each stage into slices."""
    # Over seven steps, the worst of so many bfloat16 elements would hide a planted fault.
    rows = (2, 2103) if dtype == torch.bfloat16 else (7, 601)
    shapes = [("gru", "narrow", 16, 8), ("lstm", "wide", 136, 72)]
    for (op, name, size, hidden), tf32 in itertools.product(shapes, tf32_settings(dtype)):
        strategy = f"tall_{name}" + "_tf32" * tf32
        yield Path(op, recurrent_shapes(op, *rows, size, hidden), dtype, [strategy], tf32=tf32)


def stack_path(dtype, mode, layout, hidden, drops=False, layers=3, rank=1, card=CARDS[0], tf32=False):
    """Layers overlap under any rank but 0: in one launch if they can, and stepwise if nothing else can."""
    cell = mode[:4].strip("_").lower()
    x = {"packed": (sum(PACKED_BATCH_SIZES), 7), "batch_first": (9, 11, 7)}.get(layout, (11, 9, 7))
    shapes = [x, *[(layers, 9, hidden)] * STATES[cell]]
    for size in [7] + [hidden] * (layers - 1):
        shapes += recurrent_shapes(cell, 1, 1, size, hidden)[-4:]
    name = "_".join([cell, layout, "overlapped" if rank else "in_turn"] + ["drops"] * drops)
    options = {"mode": mode, "layout": layout, "drops": drops}
    return Path("stack", shapes, dtype, [name], options=options, rank=rank, card=card, tf32=tf32)


def stack_paths(dtype):
    yield stack_path(dtype, "GRU", "masked", 40, drops=True)
    yield stack_path(dtype, "LSTM", "packed", 13, layers=2)
    yield stack_path(dtype, "LSTM", "batch_first", 72, layers=2)
    yield stack_path(dtype, "RNN_TANH", "batch_first", 13, drops=True, layers=2, rank=0)
    yield stack_path(dtype, "GRU", "packed", 24, layers=2, rank=0, card=CARDS[3])
    yield stack_path(dtype, "LSTM", "masked", 24, drops=True, card=CARDS[3])


def cast_paths(rows=301):
    for name, step in [("flat", 1), ("strided", 2)]:
        yield Path("cast", [(rows, 37)], torch.float32, [name], options={"step": step})


def paths_in(dtype):
    # The longest rows add a kernel that knows only the accumulator's type, and are slow under the sanitizer.
    longest = {"most_elements": 7 << 20} if dtype.itemsize > 2 else {}
    return itertools.chain(
        softmax_paths(dtype),
        permuted_paths(dtype),
        cross_entropy_paths(dtype),
        linear_loss_paths(dtype, **longest),
        layer_norm_paths(dtype, **longest),
        add_norm_paths(dtype),
        channel_norm_paths(dtype),
        group_norm_paths(dtype),
        fc_paths(dtype),
        gated_paths(dtype),
        recurrent_paths(dtype),
        step_paths(dtype),
        tall_paths(dtype),
        stack_paths(dtype),
    )


@functools.cache
def every_strategy():
    """A path for each way through the code, in one 16-bit type and in float32."""
    return for_each_strategy([*paths_in(torch.bfloat16), *paths_in(torch.float32), *cast_paths()])


def each_strategy_once():
    """The fewest of those, in whichever type."""
    return covering(every_strategy(), lambda path: [(path.op, *each) for each in enumerate(path.strategies)])


@functools.cache
def every_kernel():
    """And one for each instantiation too, but for those of `cast_every_pair`."""
    paths = [path for dtype in FLOATS for path in paths_in(dtype)]
    # The type is a run-time option of these kernels, but only float32 has weights in two parts.
    paths += [*mma_paths(torch.float16, (200, 296, 504)), *mma_paths(torch.float32, (72, 200))]
    paths += mma_paths(torch.float16, (296, 520, 1016), GRID_CARD)
    for dtype in HALVES:
        paths += softmax_paths(dtype, widens=True)
        paths += group_norm_paths(dtype, widens=True)
        for norm_paths, widens in itertools.product((layer_norm_paths, channel_norm_paths), (False, True)):
            paths += norm_paths(dtype, torch.float32, widens)
    return for_each_kernel(paths)


def over(paths):
    """Runs a test for each path, which the `path` fixture puts in force."""
    return pytest.mark.parametrize("path", paths, ids=str, indirect=True)


def cast_every_pair():
    for source, target in itertools.permutations(CAST_TYPES, 2):
        x = torch.ones(1001, dtype=source).cuda()
        for view in (x, x[1:], x[::2]):
            po.cast(view, target)
    for dtype in FLOATS:  # to itself, which aligns an operand
        po.layer_norm(torch.ones(1001, dtype=dtype).cuda()[1:], 1000)


def scan_each_plan():
    """But for the GRU of two rounds, whose input meets cuBLAS outside our core."""
    torch.backends.cuda.matmul.allow_tf32 = True
    for (cell, batch, units), rank in itertools.product(PLANNED_STEPS, range(3)):
        if cell is not textbook_gru:
            with plan_rank(rank):
                results_of(fused, cell, (11, batch, units), "cuda", torch.float32)
    torch.backends.cuda.matmul.allow_tf32 = False


def launch(path):
    """On inputs that take one launch each to make. Their mean gives layer_norm its second reduction."""
    x, *others = path.make_inputs(lambda *shape, dtype, scale: torch.rand(shape, dtype=dtype, device="cuda"))
    # All cells read a single step's input alike.
    takes_views = path.op == "rnn" and path.strategies[0].startswith("step_")
    with path.planned():
        for view in [x, *views_of(x)] if takes_views else [x]:
            outputs_and_gradients(path.ours, [view, *others])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--paths", type=re.compile, default="", help="a regular expression for their names")
    parser.add_argument("--skip-gemms", action="store_true", help="zero cuBLAS's results, and do not call it")
    parser.add_argument("--spread-clusters", action="store_true", help="an SM to each block of a large one")
    arguments = parser.parse_args()
    # On a busy machine torch's autograd thread can still hold a tensor when Python exits, and then aborts.
    with (
        setting("skips_gemms", arguments.skip_gemms),
        setting("spreads_large_clusters", arguments.spread_clusters),
        torch.autograd.set_multithreading_enabled(False),
    ):
        if arguments.paths.search("cast"):
            cast_every_pair()
        if arguments.paths.search("scan"):
            scan_each_plan()
        for path in every_kernel():
            if arguments.paths.search(str(path)):
                print(path, flush=True)
                launch(path)
    torch.cuda.synchronize()


if __name__ == "__main__":
    main()
