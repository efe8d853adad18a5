"""How a worker looks at its engine thread."""

import subprocess
import sys
from types import SimpleNamespace

import torch.distributed as dist

from latentserve.worker.compiles import CompileWatch
from tests.fleet import wait_until

WALK_A_BUSY_THREAD = """
import gc, os, random, threading, time
from latentserve.worker.stacks import calls_of

class Cycle:
    def __init__(self):
        self.itself = self

    def __del__(self):
        time.sleep(1e-4)  # releases the GIL, as freeing a tensor does

def small(depth):
    return random.choice((small, large))(depth - 1) if depth else time.sleep(0)

def large(depth):
    a = b = c = d = depth
    return random.choice((small, large))(depth - 1) if depth else time.sleep(0)

def work():
    while True:
        small(random.randrange(30))

gc.freeze()
thread = threading.Thread(target=work, daemon=True)
thread.start()
seen, end = set(), time.monotonic() + 3
while time.monotonic() < end:
    Cycle()
    gc.set_threshold(gc.get_count()[0] + random.randrange(1, 30))  # a collection falls due in the walk
    seen |= {name for name, _ in calls_of(thread)}
    time.sleep(0)
os._exit(0 if "large" in seen and gc.isenabled() else 1)
"""


def test_a_running_threads_stack_is_read_without_a_crash():
    assert subprocess.run([sys.executable, "-c", WALK_A_BUSY_THREAD], timeout=60).returncode == 0


def test_a_rank_still_knows_of_its_own_compile_when_the_store_fails():
    calls = []

    def add(key, amount):
        calls.append(amount)
        raise dist.DistNetworkError("the store has gone")

    watch = CompileWatch(SimpleNamespace(add=add), lambda: len(calls) < 3, lambda: False)
    made = watch._seen_at
    wait_until(lambda: len(calls) == 3, 30)
    assert watch._seen_at > made
