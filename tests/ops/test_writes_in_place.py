"""A tensor that torch does not save may be changed in place, though our backward pass reads it."""

import contextlib
import copy
import math

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import paddle_ops as po

from support.accuracy import outputs_and_gradients, relative_error
from support.launches import our_operators
from support.tensors import randn

WAYS = {
    "plain": lambda function: function,
    "checkpoint": lambda function: lambda x: checkpoint(function, x, use_reentrant=False),
    "reentrant": lambda function: lambda x: checkpoint(function, x, use_reentrant=True),
}
every_way = pytest.mark.parametrize("way", WAYS)


class CastingRMSNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(64))

    def forward(self, x):
        wide = x.float()
        return self.weight * (wide * (wide.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt()).to(x.dtype)


class HandWrittenLayerNorm(CastingRMSNorm):
    def forward(self, x):
        x = x - x.mean(-1, keepdim=True)
        return self.weight * x / (x.pow(2).mean(-1, keepdim=True) + 1e-6).sqrt()


def gradient_of(function, x, way):
    x = x.detach().requires_grad_()
    WAYS[way](function)(x).float().sin().sum().backward()
    return x.grad


@every_way
@pytest.mark.parametrize(
    ("make", "dtype", "autocast"),
    [
        (lambda: CastingRMSNorm().bfloat16(), torch.bfloat16, False),
        (HandWrittenLayerNorm, torch.float32, False),
        (lambda: nn.LayerNorm(64), torch.bfloat16, True),
    ],
    ids=["rms", "layer", "autocast"],
)
def test_a_residual_may_be_added_to_a_norms_input(make, dtype, autocast, way, computing_device):
    if autocast and computing_device == "cpu":
        pytest.skip("the CPU's autocast does not cast a norm's input")
    stock, x = make().to(computing_device), randn(50, 64, dtype=dtype, device=computing_device)
    ours = po.convert(copy.deepcopy(stock))

    def block_with(norm):
        def block(x):
            x = x * 0.5
            with torch.autocast(computing_device, torch.bfloat16, enabled=autocast):
                x += norm(x).tanh()
            return x

        return block

    got, want = (gradient_of(block_with(norm), x, way) for norm in (ours, stock))
    assert relative_error(got, want.double()) < 4 * max(torch.finfo(dtype).eps, 1e-6)
    assert our_operators(block_with(ours), x) == ["layer_norm_forward"]


WRITES = {
    "method": lambda x: x.div_(4),
    "data": lambda x: x.data.div_(4),
    "view": lambda x: x[:, 1].zero_(),
    "out": lambda x: torch.neg(x.detach(), out=x.detach()),
    "resize": lambda x: x.untyped_storage().resize_(0),
}


@every_way
@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("overrides", [False, True])
def test_logits_may_be_changed_after_the_loss(write, overrides, way, computing_device):
    def loss_of(x):
        logits, target = x.clone(), torch.zeros(1, dtype=torch.int64, device=computing_device)
        loss = (functional if overrides else po).cross_entropy(logits, target)
        WRITES[write](logits)
        return loss

    x = torch.tensor([[0, math.log(3)]], device=computing_device, requires_grad=True)
    with po.override() if overrides else contextlib.nullcontext():
        WAYS[way](loss_of)(x).backward()
    assert x.grad[0].tolist() == pytest.approx([-0.75, 0.75])


@every_way
@pytest.mark.parametrize("name", ["LSTM", "GRU", "RNN"])
def test_a_recurrent_layers_output_may_be_changed(name, way, computing_device):
    layer, x = getattr(nn, name)(8, 16, 2).to(computing_device), randn(5, 3, 8, device=computing_device)
    want = gradient_of(lambda x: layer(x)[0].relu() * 3, x, "plain")
    po.convert(layer)
    torch.testing.assert_close(gradient_of(lambda x: layer(x)[0].relu_().mul(3), x, way), want)


def test_a_linears_strided_input_may_be_changed(computing_device):
    """torch saves a copy of it."""
    stock, x = nn.Linear(8, 8).to(computing_device), randn(3, 5, 8, device=computing_device)
    ours = po.convert(copy.deepcopy(stock))
    for linear in (ours, stock):
        hidden = x.detach().requires_grad_().clone().transpose(0, 1)
        hidden += linear(hidden)
        hidden.square().sum().backward()
    torch.testing.assert_close(ours.weight.grad, stock.weight.grad)


def logits_and_loss(device, rows=4):
    logits = randn(rows, 1000, device=device).requires_grad_().clone()
    return logits, po.cross_entropy(logits, torch.zeros(rows, dtype=torch.int64, device=device))


def test_the_written_tensor_keeps_its_address(computing_device):
    """A CUDA graph, or another library, may hold that address."""
    logits, loss = logits_and_loss(computing_device)
    address = logits.const_data_ptr() if hasattr(logits, "const_data_ptr") else torch._C._data_address(logits)
    logits.mul_(2)
    assert logits.data_ptr() == address and loss.requires_grad


def test_a_tensor_that_outlives_its_graph_is_as_any_other(computing_device):
    logits, loss = logits_and_loss(computing_device)
    want, logits = logits.tolist(), logits.detach()
    del loss
    assert not torch._C._is_cow_tensor(logits)
    assert logits.resize_(8, 1000)[:4].tolist() == want


@pytest.mark.gpu
def test_nothing_is_copied_until_it_is_written():
    logits, loss = logits_and_loss("cuda", 4096)
    logits, before = logits.detach(), torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    assert logits[0].argmax().item() < 1000 and logits.sum().isfinite()
    assert torch.cuda.max_memory_allocated() - before < logits.nbytes / 4
    logits.div_(4)
    assert torch.cuda.memory_allocated() - before == pytest.approx(logits.nbytes, rel=0.1)
    del loss
    assert torch.cuda.memory_allocated() <= before


def rescaled_loss(x):
    logits = x * 2
    loss = po.cross_entropy(logits, torch.zeros(len(x), dtype=torch.int64, device=x.device))
    return loss + logits.div_(4).mean()


def stock_results(x, seeds=None):
    target = torch.zeros(len(x), dtype=torch.int64, device=x.device)
    return outputs_and_gradients(lambda x: functional.cross_entropy(x * 2, target) + x.mean() / 2, [x], seeds)


@pytest.mark.gpu
def test_the_copy_is_made_on_the_writers_stream():
    x, stream = randn(64, 1000), torch.cuda.Stream()
    want, seeds = stock_results(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(10**8)
        got, _ = outputs_and_gradients(rescaled_loss, [x], seeds)
    torch.cuda.synchronize()
    torch.testing.assert_close(got, want)


@pytest.mark.gpu
def test_a_cuda_graph_holds_the_copy():
    x, seeds, graph = randn(64, 1000), [torch.ones((), device="cuda")], torch.cuda.CUDAGraph()
    outputs_and_gradients(rescaled_loss, [x], seeds)
    with torch.cuda.graph(graph):
        got, _ = outputs_and_gradients(rescaled_loss, [x], seeds)
    x.normal_()
    graph.replay()
    torch.testing.assert_close(got, stock_results(x, seeds)[0])


@pytest.mark.gpu
def test_record_stream_still_holds_the_memory_back():
    torch.cuda.empty_cache()
    (logits, loss), stream = logits_and_loss("cuda", 4096), torch.cuda.Stream()
    want = logits.sum().item()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(10**9)
        total = logits.detach().sum()
    logits.record_stream(stream)
    del logits, loss
    others = [torch.zeros(4096, 1000, device="cuda") for _ in range(4)]
    torch.cuda.synchronize()
    assert total.item() == want and not others[0].any()
