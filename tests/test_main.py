import re

import torch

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


def test_a_wrong_result_fails(capsys, monkeypatch):
    monkeypatch.setattr(po, "softmax", lambda x: x.softmax(-1) * (x.dtype == torch.float64))
    assert _main() == 1
    assert re.findall(r"^(\w+) +WRONG", capsys.readouterr().out, re.M) == ["softmax"]
