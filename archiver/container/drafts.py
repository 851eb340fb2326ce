"""Share stores out among parts: a large store has its own, and small ones share."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from archiver.container.manifest import STREAM_NAME
from archiver.container.stores import OWN_PART_BYTES, Chunk, Piece, StorePlan

_SHARED_PART_BYTES = 16 << 20

Entry = tuple[list[Chunk], Piece]
"""A piece, with the list that gets its record."""


@dataclass
class Draft:
    """A part that is yet to be written."""

    entries: Iterable[Entry]
    size: int | None
    """About how large it is, or None for a stream of unknown length."""
    exact: bool = False
    """As in `StorePlan`."""
    name: str = ""
    keeps_pieces: bool = False
    """Whether its pieces are cheap to hold, and their functions may be called again."""


class Drafter:
    def __init__(self) -> None:
        self.waiting: list[Entry] = []
        """Small stores that do not yet fill a part."""
        self._waiting_size = 0

    def drafts(self, planned: list[tuple[StorePlan, list[Chunk]]], flush: bool) -> Iterator[Draft]:
        own = []
        for plan, chunks in planned:
            is_stream = plan.kind == "stream"
            if is_stream or plan.size is None or plan.size >= OWN_PART_BYTES:
                name = STREAM_NAME if is_stream else ""
                own.append(Draft(_entries(plan, chunks), plan.size, plan.exact, name, plan.exact))
                continue
            self.waiting += _entries(plan, chunks)
            self._waiting_size += plan.size
            if self._waiting_size >= _SHARED_PART_BYTES:
                yield self._shared()
        if flush and self.waiting:
            yield self._shared()
        yield from own

    def _shared(self) -> Draft:
        draft = Draft(self.waiting, self._waiting_size, keeps_pieces=True)
        self.waiting, self._waiting_size = [], 0
        return draft


def _entries(plan: StorePlan, chunks: list[Chunk]) -> Iterator[Entry]:
    for piece in plan.pieces:
        yield chunks, piece
