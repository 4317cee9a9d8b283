import re

import pytest
import torch
from torch.utils._pytree import tree_map

import paddle_ops as po
from paddle_ops.__main__ import _main


def test_each_op_is_checked(capsys):
    assert _main() == 0
    printed = capsys.readouterr().out
    assert f"torch {torch.__version__}" in printed
    assert re.search(r"Built for: .*sm_\d+" if torch.version.cuda else "Built for: the CPU only", printed)
    times = r" +\S+ +\d+ +\d+ +[\d.]+x" if torch.cuda.is_available() else ""
    assert re.findall(rf"^(\w+) +ok +0\.0\d+{times}", printed, re.M) == [
        "gru",
        "softmax",
        "layer_norm",
        "cast",
        "fc",
    ]


@pytest.mark.parametrize(
    ("function", "op"),
    [
        ("gru", "gru"),
        ("softmax", "softmax"),
        ("layer_norm", "layer_norm"),
        ("cast", "cast"),
        ("linear", "fc"),
    ],
)
def test_a_result_that_is_wrong_in_every_type_fails(capsys, monkeypatch, function, op):
    right = getattr(po, function)
    monkeypatch.setattr(po, function, lambda *args: tree_map(lambda result: result * 1.02, right(*args)))
    assert _main() == 1
    assert re.findall(r"^(\w+) +WRONG", capsys.readouterr().out, re.M) == [op]
