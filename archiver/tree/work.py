"""Keep a walk of a tree in proportion to the stored bytes, however its values share one another."""

from __future__ import annotations

from archiver import limits
from archiver.pickling.load.contents import Contents

NODE_STEPS = 20
"""What it takes to describe one value. A step is one item of a container."""
_STEPS_PER_BYTE = 32
_MOST_INFLATION = 16
_FREE_SKIMS_PER_BYTE = 2
_MOST_LISTED = 1_000_000


class Work:
    """The steps of one walk, over one archive or several."""

    def __init__(self, *archives: Contents) -> None:
        self._url, self._steps = archives[0].url, 0
        most = limits.WALK_STEPS.most + _STEPS_PER_BYTE * sum(map(_size, archives))
        self.most = max(most, *(each.max_objects or 0 for each in archives))
        sizes = (min(each.stream_size, each.most_objects) for each in archives)
        self._free_skims = _FREE_SKIMS_PER_BYTE * sum(sizes)

    @classmethod
    def of_listing(cls, contents: Contents) -> Work:
        """Return the work of naming every value, of which a compressed stream can hold many."""
        work = cls(contents)
        work.most = max(work.most, _STEPS_PER_BYTE * min(contents.stream_size, _MOST_LISTED))
        return work

    def spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps > self.most:
            limits.WALK_STEPS._replace(most=self.most).check(self._steps, self._url)

    def skim(self, steps: int) -> None:
        """Count steps that only glance at items, and so are about as quick as parsing them.

        A few passes over the graph are free, since a million equal records take few stored bytes.
        """
        self._free_skims -= steps
        if self._free_skims < 0:
            self.spend(min(steps, -self._free_skims))


def _size(contents: Contents) -> int:
    stored = contents.stored_size
    return max(stored, min(contents.stream_size, _MOST_INFLATION * stored))
