"""No memory outlives its step, whatever ends the step."""

import contextlib
import functools
import gc

import pytest
import torch
from torch.autograd.graph import saved_tensors_hooks
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import paddle_ops as po

from support.ops import OPS
from support.tensors import randn

CALLS = OPS | {
    "linear_relu": (lambda x, w: po.linear(x, w, None, "relu"), [(9, 4), (5, 4)]),
    "GRU": (lambda x: po.nn.GRU(4, 3, 2, device=x.device)(x), [(3, 2, 4)]),
    "LSTM": (lambda x: po.nn.LSTM(4, 3, 3, dropout=0.5, device=x.device)(x), [(3, 2, 4)]),
    "GRUCell": (lambda x: po.nn.GRUCell(4, 3, device=x.device)(x), [(2, 4)]),
}
SELECTIVE = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])


class PlantedError(Exception):
    pass


def backward(results):
    sum(result.sum() for result in tree_leaves(results)).backward()


def failing_at(count):
    """A hook that passes `count` tensors, and then raises."""
    left = iter(range(count))

    def hook(tensor):
        if next(left, None) is None:
            raise PlantedError
        return tensor.detach()

    return hook


def with_failing_hooks(fn, tensors):
    for count in range(12):
        for hooks in [(failing_at(count), torch.Tensor.detach), (torch.Tensor.detach, failing_at(count))]:
            with contextlib.suppress(PlantedError), saved_tensors_hooks(*hooks):
                backward(fn(*tensors))


def with_failing_gradient(fn, tensors):
    inputs = [tensor * 1 for tensor in tensors]
    inputs[0].register_hook(failing_at(0))
    with pytest.raises(PlantedError):
        backward(fn(*inputs))


def nested(fn, tensors):
    inner = functools.partial(checkpoint, fn, use_reentrant=False)
    backward(checkpoint(inner, *tensors, use_reentrant=False))


STEPS = {
    "plain": lambda fn, tensors: backward(fn(*tensors)),
    "no_backward": lambda fn, tensors: checkpoint(fn, *tensors, use_reentrant=False),
    "checkpoint": lambda fn, tensors: backward(checkpoint(fn, *tensors, use_reentrant=False)),
    "reentrant": lambda fn, tensors: backward(checkpoint(fn, *tensors, use_reentrant=True)),
    "selective": lambda fn, tensors: backward(
        checkpoint(fn, *tensors, use_reentrant=False, context_fn=SELECTIVE)
    ),
    "nested": nested,
    "failing_hooks": with_failing_hooks,
    "failing_gradient": with_failing_gradient,
}


def run_step(name, step, device):
    """Returns what tells whether its inputs are gone, as they are only once its whole graph is."""
    fn, shapes = CALLS[name]
    tensors = [randn(*shape, device=device).requires_grad_() for shape in shapes]
    STEPS[step](lambda x, *others: fn(x * 2, *others), tensors)
    return [StorageWeakRef(tensor.untyped_storage()) for tensor in tensors]


def settle(device):
    """Autograd's thread holds a failed pass a moment longer than its caller waits, but not past the next."""
    torch.ones(1, device=device, requires_grad=True).sum().backward()
    gc.collect()


@pytest.mark.parametrize("name", CALLS)
def test_a_step_frees_its_graph(name, kernel_device):
    storages = {step: run_step(name, step, kernel_device) for step in STEPS}
    settle(kernel_device)
    assert [step for step, own in storages.items() if not all(each.expired() for each in own)] == []


def test_torchs_layer_norm_on_the_cpu_frees_its_graph():
    storages = [storage for step in STEPS for storage in run_step("layer_norm", step, "cpu")]
    gc.collect()
    assert all(storage.expired() for storage in storages)


@pytest.mark.gpu
@pytest.mark.parametrize("name", CALLS)
def test_memory_is_flat_over_many_steps(name):
    allocated = []
    for rounds in (2, 20):
        for step in [*STEPS] * rounds:
            run_step(name, step, "cuda")
        settle("cuda")
        allocated.append(torch.cuda.memory_allocated())
    assert allocated[1] <= allocated[0]


@pytest.mark.gpu
def test_bert_base_trains_with_gradient_checkpointing_in_flat_memory():
    transformers = pytest.importorskip("transformers")
    with torch.device("cuda"):
        model = po.convert(transformers.BertForMaskedLM(transformers.BertConfig())).train()
        tokens = torch.randint(30000, (8, 128))
    model.gradient_checkpointing_enable({"use_reentrant": False})
    optimizer, losses, allocated = torch.optim.AdamW(model.parameters(), 1e-4), [], []
    gc.collect()
    for _ in range(50):
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        allocated.append(torch.cuda.memory_stats()["requested_bytes.all.current"])
    assert len(set(allocated[1:])) == 1
    assert losses[-1] < losses[0] - 2
