"""Scripted and traced models give the stock model's results, without paddle_ops."""

import copy
import subprocess
import sys

import pytest
import torch
from torch import nn

import paddle_ops as po

from support import needs_torchscript
from support.deployed import (
    Functions,
    Masked,
    MaskedLstm,
    Others,
    Packer,
    Paddles,
    Resetting,
    Stepper,
    Tagger,
    assert_close,
    inputs,
    masked_inputs,
    twins,
)

pytestmark = pytest.mark.filterwarnings(
    "ignore::torch.jit.TracerWarning", "ignore:.*(deprecated|contiguous chunk)"
)

LOAD_ALONE = """
import sys, torch
sys.modules["paddle_ops"] = None
torch.backends.cudnn.allow_tf32 = False
for name, (arguments, want) in torch.load("cases.pt").items():
    torch.testing.assert_close(torch.jit.load(f"{name}.pt")(*arguments), want, rtol=1e-4, atol=1e-5, msg=name)
"""


@needs_torchscript
@pytest.mark.parametrize("how", ["script", "trace"])
def test_torchscript_files_load_without_paddle_ops(how, device, tmp_path):
    """With grad mode on, and then at another length and batch."""
    before = {"reset_after": False, "activation": "relu", "bidirectional": True}
    stock_packer = Packer(nn.GRU(6, 8, 2)).to(device)
    models = {
        "stepper": (*twins(Stepper, device), inputs),
        "packer": (po.convert(copy.deepcopy(stock_packer)), stock_packer, masked_inputs),
        "masked": (Masked(po.nn.GRU(6, 8, 2)), None, masked_inputs),
        "resetting": (Resetting(po.nn.GRU(6, 8, **before)), None, masked_inputs),
        "others": (*twins(Others, device), inputs),
        "masked_lstm": (MaskedLstm(num_layers=2, proj_size=5), None, masked_inputs),
        "masked_rnn": (Masked(po.nn.RNN(6, 8, bidirectional=True)), None, masked_inputs),
        "functions": (po.convert(Functions()), None, inputs),
    }
    if how == "script":
        models["packed_before"] = (Packer(po.nn.GRU(6, 8, **before)), None, masked_inputs)
    else:
        models["paddles"] = (Paddles(), None, inputs)
    cases = {}
    for name, (ours, stock, make) in models.items():
        classes = list(map(type, ours.to(device).modules()))
        (torch.jit.script(ours) if how == "script" else torch.jit.trace(ours, make(device))).save(
            tmp_path / f"{name}.pt"
        )
        assert list(map(type, ours.modules())) == classes
        arguments = make(device, steps=9, batch=4)
        cases[name] = arguments, (stock or ours)(*arguments)
    torch.save(cases, tmp_path / "cases.pt")
    result = subprocess.run([sys.executable, "-c", LOAD_ALONE], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@needs_torchscript
def test_a_gru_with_a_hook_traces_and_a_scripted_one_reverts(device):
    (ours, stock), [x] = twins(Tagger, device), inputs(device)
    with ours.gru.register_forward_hook(lambda *_: None):
        assert_close(torch.jit.trace(ours, x)(x), stock(x))
    torch.jit.script(ours)
    assert_close(torch.jit.script(po.revert(ours))(x), stock(x))
