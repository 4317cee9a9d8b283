"""Modules of ours beside torch's."""

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence
from torch.utils._pytree import tree_leaves

import paddle_ops as po

every_layer = pytest.mark.parametrize("name", ["GRU", "LSTM", "RNN"])


def twins(name, *args, **kwargs):
    """Ours and torch's, from the same seed."""
    made = []
    for namespace in (po.nn, torch.nn):
        torch.manual_seed(1)
        made.append(getattr(namespace, name)(*args, **kwargs))
    return made


def results(module, leaves, *args):
    outputs = tree_leaves(module(*args), is_leaf=lambda x: isinstance(x, PackedSequence))
    outputs = [x.data if isinstance(x, PackedSequence) else x for x in outputs]
    loss = sum(
        (output * torch.arange(output.numel()).cos().view(output.shape).to(output)).sum()
        for output in outputs
    )
    return outputs, torch.autograd.grad(loss, [*leaves, *module.parameters()])


def assert_close(got, want):
    """An element that nearly cancels has the rounding error of the largest."""
    for ours, stock in zip(tree_leaves(got), tree_leaves(want), strict=True):
        torch.testing.assert_close(ours, stock, rtol=1e-4, atol=1e-5 * max(1, stock.abs().max().item()))


class ZeroBias(nn.Linear):
    def reset_parameters(self):
        super().reset_parameters()
        nn.init.zeros_(self.bias)


class NamedGRU(nn.GRU):
    label = "encoder"


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp = nn.Sequential(
            nn.Linear(6, 16), nn.GELU(), ZeroBias(16, 16), nn.ReLU(inplace=True), nn.Linear(16, 8)
        )
        self.gru, self.cell = NamedGRU(8, 8, 2), nn.GRUCell(8, 8)
        self.norm, self.doubled = nn.LayerNorm(8), Doubled(8, 8)
        self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 8)
        self.second.weight = self.first.weight
        self.softmax, self.log_softmax = nn.Softmax(-1), nn.LogSoftmax(0)

    def forward(self, x):
        states, last = self.gru(self.mlp(x))
        state = self.doubled(self.norm(self.cell(states[-1], last[0])))
        return self.log_softmax(self.second(self.softmax(self.first(state))))
