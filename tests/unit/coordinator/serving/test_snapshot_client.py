import pytest

from coordinator.serving.snapshot_client import TransferRate

GB = 10**9


def test_queued_transfer_does_not_lower_rate():
    rate = TransferRate()
    rate.add_sample(GB, seconds=0.5)
    rate.add_sample(GB, seconds=60)
    assert rate.estimate_seconds(2 * GB) == pytest.approx(1)


def test_repeated_slow_transfers_lower_rate():
    rate = TransferRate()
    for _ in range(4):
        rate.add_sample(GB, seconds=5)
    assert rate.estimate_seconds(2 * GB) == pytest.approx(10)


def test_small_transfers_are_ignored():
    rate = TransferRate()
    expected = rate.estimate_seconds(GB)
    for _ in range(4):
        rate.add_sample(1 << 20, seconds=5)
    assert rate.estimate_seconds(GB) == expected
