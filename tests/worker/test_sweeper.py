import os
import subprocess
import sys

from levelfleet.cluster.programs import ALLOCATOR_SETTINGS

# Four threads each leave 20 MB at the end of an arena, and a cycle holds 20 MB more.
SCRIPT = """
import gc, threading, psutil
from levelfleet.worker.memory import Sweeper

def size():
    return psutil.Process().memory_info().rss / 1e6

def join_all():
    while others := threading.enumerate()[1:]:
        others[0].join()

def use(together):
    block = b"x" * 20_000_000
    together.wait()

def task():
    cycle = [b"x" * 20_000_000]
    cycle.append(cycle)
    together = threading.Barrier(4)
    threads = [threading.Thread(target=use, args=(together,)) for _ in range(4)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]

gc.disable()
before, sweeper = size(), Sweeper()
sweeper.start_task(task)
join_all()
swept = size()
task()
print(swept - before, size() - swept)
"""


def test_a_tasks_memory_is_given_back_and_the_next_one_keeps_its_buffers_again():
    environment = os.environ | ALLOCATOR_SETTINGS | {"MALLOC_ARENA_MAX": "6"}
    output = subprocess.check_output([sys.executable, "-c", SCRIPT], env=environment)
    left, kept = map(float, output.split())
    assert left < 5 and kept > 60
