import copy
import io

import pytest
import torch
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils._pytree import tree_leaves, tree_map

import paddle_ops as po

from support.accuracy import relative_error
from support.launches import kernels
from support.modules import assert_close, every_layer, results, twins
from support.tensors import randn

MODULES = [
    ("Linear", (12, 7), {}, (5, 12)),
    ("Linear", (12, 7, False), {}, (2, 30, 12)),
    ("LayerNorm", ((3, 12),), {}, (5, 3, 12)),
    ("LayerNorm", (12,), {"bias": False, "eps": 0.1}, (5, 12)),
    ("LayerNorm", (12,), {"elementwise_affine": False}, (5, 12)),
    ("Softmax", (1,), {}, (5, 3, 12)),
    ("Softmax", (), {}, (5, 3, 12)),
    ("LogSoftmax", (-1,), {}, (5, 12)),
    ("GRUCell", (12, 20), {}, (5, 12)),
    ("GRUCell", (12, 20, False), {}, (12,)),
    ("GRU", (12, 20), {}, (6, 12)),
    ("GRU", (12, 20), {"batch_first": True}, (6, 12)),
    ("GRU", (12, 20), {"bidirectional": True}, (1, 3, 12)),
    ("GRU", (12, 72, 2), {"bidirectional": True, "batch_first": True}, (3, 6, 12)),
    ("GRU", (12, 301, 3), {"bias": False, "bidirectional": True}, (6, 3, 12)),
    ("GRU", (12, 20, 6), {"batch_first": True}, (3, 6, 12)),
    ("LSTMCell", (12, 20), {}, (5, 12)),
    ("LSTMCell", (12, 20, False), {}, (12,)),
    ("LSTM", (12, 20), {"batch_first": True}, (6, 12)),
    ("LSTM", (12, 20, 2), {}, (1, 3, 12)),
    ("LSTM", (12, 33, 3), {"bias": False}, (6, 3, 12)),
    ("LSTM", (12, 72, 2), {"bidirectional": True, "batch_first": True}, (3, 6, 12)),
    ("LSTM", (12, 30, 2), {"proj_size": 7, "bidirectional": True}, (40, 3, 12)),
    ("LSTM", (12, 30), {"proj_size": 7, "bias": False}, (2, 12)),
    ("RNNCell", (12, 20), {}, (5, 12)),
    ("RNNCell", (12, 20, False, "relu"), {}, (12,)),
    ("RNN", (12, 72, 2), {"bidirectional": True}, (6, 3, 12)),
    ("RNN", (12, 21, 2, "relu"), {"batch_first": True}, (3, 6, 12)),
]
modules = pytest.mark.parametrize(("name", "args", "kwargs", "shape"), MODULES)


@pytest.mark.filterwarnings("ignore:Implicit dimension")
@modules
def test_same_as_torch(device, name, args, kwargs, shape):
    ours, stock = (module.to(device) for module in twins(name, *args, **kwargs))
    assert isinstance(ours, type(stock))
    assert repr(ours) == repr(stock)
    torch.testing.assert_close(ours.state_dict(), stock.state_dict(), rtol=0, atol=0)
    ours.load_state_dict(stock.state_dict())
    stock.load_state_dict(ours.state_dict())

    leaves = [randn(*shape, device=device).requires_grad_()]
    assert_close(results(ours, leaves, *leaves), results(stock, leaves, *leaves))
    if isinstance(stock, (torch.nn.RNNBase, torch.nn.RNNCellBase)):
        state = stock(*leaves) if name.endswith("Cell") else stock(*leaves)[1]
        state = tree_map(lambda tensor: torch.randn_like(tensor).requires_grad_(), state)
        arguments, leaves = (leaves[0], state), leaves + tree_leaves(state)
        assert_close(results(ours, leaves, *arguments), results(stock, leaves, *arguments))


@pytest.mark.parametrize("lengths", [[7, 4, 4, 1], [2, 7, 1, 5]])
def test_packed_sequence_and_lengths(device, lengths):
    ours, stock = (
        module.to(device) for module in twins("GRU", 5, 40, 2, bidirectional=True, batch_first=True)
    )
    x, hx = leaves = [randn(*shape, device=device).requires_grad_() for shape in [(4, 7, 5), (4, 4, 40)]]

    def pack(padded):
        return pack_padded_sequence(padded, lengths, batch_first=True, enforce_sorted=lengths[0] == 7)

    assert_close(results(ours, leaves, pack(x), hx), results(stock, leaves, pack(x), hx))
    output, h_n = ours(x, hx, lengths=torch.tensor(lengths, device=device))
    packed, stock_h_n = stock(pack(x), hx)
    assert_close((pack(output).data, h_n), (packed.data, stock_h_n))


def test_dropout_between_layers_only_in_training(device):
    ours, stock = (module.to(device) for module in twins("GRU", 5, 40, 2, dropout=0.5))
    x = randn(6, 3, 5, device=device)
    (first, first_state), (second, second_state) = ours(x), ours(x)
    assert not torch.equal(first, second)
    assert torch.equal(first_state[0], second_state[0])
    assert first.count_nonzero() == first.numel()

    ours.eval().flatten_parameters()
    stock.dropout = 0
    assert_close(results(ours, [], x), results(stock, [], x))


def test_options_reach_the_op_and_survive_a_pickle(device):
    options = {"reset_after": False, "activation": "relu", "gate_activation": "tanh"}
    gru, linear = (
        po.nn.GRU(5, 8, device=device, **options),
        po.nn.Linear(5, 8, device=device, activation="silu"),
    )
    stored = io.BytesIO()
    torch.save([gru, linear], stored)
    assert b"paddle_ops.nn._" not in stored.getvalue()
    stored.seek(0)
    x = randn(4, 2, 5, device=device)
    for gru_copy, linear_copy in [torch.load(stored, weights_only=False), copy.deepcopy([gru, linear])]:
        assert torch.equal(gru_copy(x)[0], po.gru(x, None, *gru.parameters(), **options)[0])
        assert torch.equal(linear_copy(x), po.linear(x, *linear.parameters(), "silu"))
    assert "reset_after=False" in repr(gru)
    assert "silu" in repr(linear)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("batch", "hidden"), [(1, 256), (32, 256), (64, 16)])
@every_layer
def test_error_after_2000_steps_is_within_twice_cudnns(tf32, name, dtype, batch, hidden):
    ours, stock = (module.to("cuda", dtype) for module in twins(name, 64, hidden))
    x = randn(2000, batch, 64, dtype=dtype)
    with torch.no_grad():
        exact = copy.deepcopy(stock).double()(x.double())[0][-100:]
        assert relative_error(ours(x)[0][-100:], exact) <= 2 * relative_error(stock(x)[0][-100:], exact)


@pytest.mark.gpu
def test_both_directions_share_a_launch():
    launched = kernels(po.nn.GRU(8, 128, bidirectional=True).cuda(), randn(50, 4, 8))
    assert sum(name.startswith("gru") for name in launched) == 1


def test_resets_take_an_agents_float_flags(computing_device):
    gru, x = po.nn.GRU(4, 8, device=computing_device), randn(6, 3, 4, device=computing_device)
    dones = x[..., 0] > 0
    assert torch.equal(gru(x, resets=dones.float())[0], gru(x, resets=dones)[0])
    assert not torch.equal(gru(x, resets=dones.float())[0], gru(x)[0])
