"""The limits of real cards, for the planners."""

import pytest
import torch

from paddle_ops._loading import extension

plans = extension.plans
NO_CLUSTERS = [0] * 17
H100_CLUSTERS = [0, 0, 66, 39, 30, 22, 17, 15, 15, 9] + [7] * 7


def card_with(capability, sms, shared_kilobytes, gigabytes_a_second, clusters=NO_CLUSTERS, sm90a=False):
    bandwidth_per_sm = gigabytes_a_second * 1000 // sms
    return plans.Card(capability, sms, shared_kilobytes << 10, clusters, sm90a, bandwidth_per_sm)


CARDS = {
    "P100": card_with(60, 56, 48, 732),
    "V100": card_with(70, 80, 96, 900),
    "T4": card_with(75, 40, 64, 320),
    "A100": card_with(80, 108, 163, 2039),
    "RTX4090": card_with(89, 128, 99, 1008),
    "H100": card_with(90, 132, 227, 3352, H100_CLUSTERS, True),
    "H100_slice": card_with(90, 16, 227, 419, [0, 0, 8, 5, 4, 3, 2, 2, 2] + [0] * 8),
    "H100_from_8.0_PTX": card_with(80, 132, 227, 3352),
    "B200": card_with(100, 148, 227, 8000, H100_CLUSTERS),
    "RTX5090": card_with(120, 170, 99, 1792, [0, 0, 85, 52, 41, 30, 22, 20, 19] + [0] * 8),
    "A100_beside_NCCL": card_with(80, 108, 163, 2039),
    "H100_beside_NCCL": card_with(90, 132, 227, 3352, H100_CLUSTERS, True),
}
for name in ("A100_beside_NCCL", "H100_beside_NCCL"):
    CARDS[name].leave_room_for_collectives()
cards = pytest.mark.parametrize("card", CARDS.values(), ids=CARDS)
DTYPES = [torch.bfloat16, torch.float32, torch.float64]
WIDTHS = sorted(
    {max(1, (base << shift) + extra) for base in (2, 3) for shift in range(21) for extra in (-1, 0, 1)}
)


def assert_launchable(shape, card):
    assert 0 < shape.grid < 2**31
    assert 0 < shape.block <= 1024
    assert shape.shared_bytes <= card.shared_per_block
    assert shape.grid % shape.cluster == 0
    assert shape.cluster == 1 or card.resident_clusters[shape.cluster] > 0
