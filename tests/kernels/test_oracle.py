"""The accuracy check itself: faults planted in right results must fail it, on every path."""

import functools

import pytest
import torch

import paddle_ops as po

from support.accuracy import outputs_and_gradients
from support.launches import GUARD_BYTES, POISON, is_intact, poisoned
from support.paths import every_strategy
from support.tensors import randn


def zero_last_column(matrix):
    matrix[:, -1] = 0


def negate_last_row(matrix):
    matrix[matrix.any(1).nonzero()[-1]] *= -1


def shift_one_element(matrix):
    """The one of median size, by half of a typical one."""
    matrix.view(-1)[matrix.flatten().abs().median(0).indices] += typical(matrix) / 2


def typical(tensor):
    return tensor.double().square().mean().sqrt().item()


def planted(fault, results, index):
    """None if the fault changes next to nothing, as zeroing a value near zero does."""
    wrong = results[index].clone(memory_format=torch.contiguous_format)
    fault(wrong.view(-1, [1, *wrong.squeeze().shape][-1]))
    if (wrong - results[index]).abs().max() < typical(results[index]) / 3:
        return None
    return [*results[:index], wrong, *results[index + 1 :]]


@pytest.mark.parametrize("path", every_strategy(), ids=str)
def test_planted_faults_fail(path, device):
    """In the output and in each gradient. Without a GPU, torch's results stand in for the kernels'."""
    unplanted = None
    for _ in range(50):
        oracle = path.oracle(path.make_inputs(functools.partial(randn, device=device)))
        with path.planned():
            right = (
                outputs_and_gradients(path.ours, oracle.inputs, oracle.seeds)[0]
                if device == "cuda"
                else oracle.stock
            )
        oracle.judge(right, path.eps)
        faults = (zero_last_column, negate_last_row, shift_one_element)
        unplanted = unplanted or {(fault, index) for fault in faults for index in range(len(right))}
        for fault, index in list(unplanted):
            if wrong := planted(fault, right, index):
                with pytest.raises(AssertionError, match=f"result {index}"):
                    oracle.judge(wrong, path.eps)
                unplanted.remove((fault, index))
        if not unplanted:
            break
    assert not unplanted


def test_a_result_without_guard_bytes_is_not_intact():
    storage = torch.full((8 + GUARD_BYTES,), POISON, dtype=torch.uint8)
    assert is_intact(storage[:8])
    assert not is_intact(storage[:8].clone())
    storage[-1] = 0
    assert not is_intact(storage[:8])


@pytest.mark.gpu
def test_a_write_past_any_result_is_seen():
    with pytest.raises(AssertionError, match="past its end"), poisoned():
        _, mean, _ = po.layer_norm_forward(randn(3, 8))
        mean.as_strided([4], [1]).zero_()
