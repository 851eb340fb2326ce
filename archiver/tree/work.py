"""Keep a walk of a tree in proportion to the stored bytes, however its values share one another."""

from __future__ import annotations

from archiver import limits
from archiver.pickling.load.contents import Contents

NODE_STEPS = 20
"""What it takes to describe one value. A step is one item of a container."""
_STEPS_PER_BYTE = 32
_MOST_INFLATION = 16


class Work:
    """The steps of one walk, over one archive or several."""

    def __init__(self, *archives: Contents) -> None:
        self._url, self._steps = archives[0].url, 0
        most = limits.WALK_STEPS.most + _STEPS_PER_BYTE * sum(map(_size, archives))
        self._limit = limits.WALK_STEPS._replace(most=most)

    def spend(self, steps: int) -> None:
        self._steps += steps
        self._limit.check(self._steps, self._url)


def _size(contents: Contents) -> int:
    stored = contents.stored_size
    return max(stored, min(contents.stream_size, _MOST_INFLATION * stored))
