import re

import pytest
import torch
from torch.utils._pytree import tree_map

import paddle_ops as po
from paddle_ops import __main__ as command

OPS = [name for name in po.__all__ if hasattr(torch.ops.paddle_ops, name) or name == "scan"]


def test_each_op_is_checked(capsys):
    assert command._main() == 0
    printed = capsys.readouterr().out
    assert f"torch {torch.__version__}" in printed
    assert re.search(r"Built for: .*sm_\d+" if torch.version.cuda else "Built for: the CPU only", printed)
    time = r" +\S+ +\d+" if torch.cuda.is_available() else ""
    assert len(OPS) == 19 and sorted(re.findall(rf"^(\w+) +ok +0\.0\d+{time}", printed, re.M)) == OPS


@pytest.mark.parametrize("op", OPS)
def test_a_result_that_is_wrong_in_every_type_fails(capsys, monkeypatch, op):
    right, cases = getattr(po, op), command._cases
    monkeypatch.setattr(
        po, op, lambda *args, **options: tree_map(lambda result: result * 1.02, right(*args, **options))
    )
    monkeypatch.setattr(command, "_cases", lambda *arguments: {op: cases(*arguments)[op]})
    assert command._main() == 1
    assert re.findall(r"^(\w+) +WRONG", capsys.readouterr().out, re.M) == [op]
