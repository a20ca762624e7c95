import queue
import time
from contextlib import closing

from levelfleet.worker.watchdog import Watchdog


def test_a_busy_thread_that_is_stuck_is_reported_with_its_stack():
    stacks = queue.SimpleQueue()
    with closing(Watchdog(0.05, stacks.put)) as watchdog, watchdog.busy():
        assert "stacks.get(timeout=60)" in stacks.get(timeout=60)


def test_a_thread_that_waits_or_makes_steps_is_left_alone():
    stacks = []
    with closing(Watchdog(0.5, stacks.append)) as watchdog:
        time.sleep(0.7)
        with watchdog.busy():
            for _ in range(70):
                time.sleep(0.01)
                watchdog.feed()
    assert not stacks
