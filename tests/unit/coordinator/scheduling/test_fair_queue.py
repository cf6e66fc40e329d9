"""Tests of the order in which keys get slots."""

from dataclasses import replace
from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

from coordinator.scheduling.fair_queue import get_queue_limit, order_queue, record_assignment
from coordinator.scheduling.state import ModelState, QueuedRequest


def serve_queue(owners, slot_count):
    """Return the requests in the order in which they start, if the oldest running one always ends first."""
    model = ModelState("m", tuple(QueuedRequest(index, 0, owner=owner) for index, owner in enumerate(owners)))
    started = []
    state = SimpleNamespace(get_running_requests=lambda _: started[max(0, len(started) - slot_count + 1) :])
    while model.queue:
        request = order_queue(state, model)[0]
        model = record_assignment(state, model, request)
        model = replace(model, queue=tuple(other for other in model.queue if other is not request))
        started.append(request)
    return started


@given(owners=st.lists(st.sampled_from([b"a", b"a", b"a", b"b", b"c"]), max_size=40), slot_count=st.integers(1, 5))
def test_no_key_waits_for_another_keys_backlog(owners, slot_count):
    started = serve_queue(owners, slot_count)
    for owner in set(owners):
        positions = [index for index, request in enumerate(started) if request.owner == owner]
        assert [started[index].sequence_number for index in positions] == [
            index for index, other in enumerate(owners) if other == owner
        ]
        assert all(later - earlier <= 3 for earlier, later in zip([-1, *positions], positions, strict=False))


def test_queue_limit_is_divided_among_many_keys():
    def get_limit(key_count):
        return get_queue_limit(
            ModelState("m", tuple(QueuedRequest(0, 0, owner=b"%d" % n) for n in range(key_count))), b"0", 64
        )

    assert [get_limit(count) for count in (0, 1, 4, 8, 1000)] == [64, 64, 64, 32, 1]
