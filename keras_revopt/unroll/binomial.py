"""Binomial checkpointing (Griewank and Walther 2000) over leaves: equal stretches of steps.

To be reversed, a leaf must start at the latest snapshot. The run's start is a snapshot that takes
no room, so `slots` snapshots do the work of that paper's `slots`, beside the leaf in hand.
"""

import functools
from math import comb

import numpy as np


def replays(leaves: int, slots: int) -> int:
    """The most times that any leaf is run to reach a later one."""
    if slots <= 1:
        return leaves - 1
    count = 0
    while comb(slots + count, slots) < leaves:
        count += 1
    return count


def forward_runs(leaves: int, slots: int) -> int:
    """How many leaves the schedule runs forwards in all, the first pass included."""
    count = replays(leaves, slots)
    return leaves + count * leaves - comb(slots + count, slots + 1)


@functools.lru_cache(maxsize=16)
def schedule(leaves: int, slots: int) -> np.ndarray:
    """Rows of `(start, stop, reverse)`, in leaves, each starting at the latest snapshot.

    With `reverse` 0: run to `stop` and take a snapshot. With 1: run that one leaf while recording,
    go back through it, and drop the snapshot.
    """
    actions, pending = [], [(0, leaves, slots)]
    while pending:
        start, count, free = pending.pop()
        if count == 1:
            actions.append((start, start + 1, 1))
            continue
        times = replays(count, free)
        stride = min(comb(free + times - 1, free), count - comb(free + times - 2, free - 1))
        actions.append((start, start + stride, 0))
        pending += [(start, stride, free), (start + stride, count - stride, free - 1)]
    return np.array(actions, np.int32)
