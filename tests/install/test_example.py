import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import paddle_ops as po
from examples import own_cell
from examples.char_lm import read_text

ROOT = Path(__file__).parents[2]
TORCHRUN = ("-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2")


def run(*arguments, launcher=()):
    command = [sys.executable, *launcher, "-m", "examples.char_lm", *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


@pytest.mark.parametrize("launcher", [(), TORCHRUN], ids=["alone", "torchrun"])
def test_both_runs_learn_the_same(launcher):
    result = run("--steps", 30, launcher=launcher)
    assert result.returncode == 0, result.stderr
    stock, ours = (
        float(re.search(rf"^{name} +([\d.]+)", result.stdout, re.M)[1]) for name in ("torch", "paddle_ops")
    )
    assert ours < 3.5  # an untrained model scores about 4.6
    assert abs(ours - stock) < 0.01
    expected = (
        ["cast_", "gru_persistent", "layer_norm_grad", "fc_", "softmax_"]
        if torch.cuda.is_available()
        else ["No GPU"]
    )
    assert all(word in result.stdout for word in expected)


def test_unusable_text_is_explained(tmp_path):
    (tmp_path / "short.txt").write_text("hello")
    assert "The text needs more than" in run("--text", tmp_path / "short.txt").stderr
    assert "Cannot read" in run("--text", tmp_path / "missing.txt").stderr


def test_a_byte_order_mark_is_not_a_character(tmp_path):
    for encoding in ("utf-8", "utf-8-sig"):
        (tmp_path / "text.txt").write_text("naïve", encoding=encoding)
        assert read_text(tmp_path / "text.txt") == "naïve"


def test_a_hand_written_cell_learns_the_same_both_ways():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    looped, scanned = (own_cell.train(scan, 150, device)[0] for scan in (own_cell.loop, po.scan))
    assert scanned < 0.02  # a constant answer scores 0.167
    assert abs(scanned - looped) < 0.005
