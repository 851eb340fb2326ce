"""Decide which stores go in which part: a large store has its own, and small ones share one.

A large store that may be divided is split over many parts. They are written in parallel, and
`base=` reuses those that have not changed.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import TypeVar

from archiver.container.format.manifest import STREAM_NAME
from archiver.container.format.records import OWN_PART_BYTES, Chunk
from archiver.container.write.plans import Piece, StorePlan

T = TypeVar("T")

_PART_BYTES = 16 << 20
"""Of a part that small stores share, or that holds a share of a divided store."""

Entry = tuple[list[Chunk], Piece]
"""A piece, with the list that gets its record."""


@dataclass
class PartPlan:
    """A part that is yet to be written."""

    entries: Iterable[Entry]
    size: int | None
    """About how large it is, or None for a stream of unknown length."""
    exact: bool = False
    """As in `StorePlan`."""
    name: str = ""
    keeps_pieces: bool = False
    """Whether its pieces are cheap to hold, and their functions may be called again."""
    is_share: bool = False
    """Whether it is one of several for a store. Its pieces have been made already."""
    is_streamed: bool = False
    """Whether it is a share of a store whose size was not known in advance."""


class PartPlanner:
    def __init__(self) -> None:
        self._shares: list[tuple[list[Chunk], list[Chunk]]] = []
        self.waiting: list[Entry] = []
        """Small stores that do not yet fill a part."""
        self._waiting_size = 0

    def plan_parts(
        self, planned: list[tuple[StorePlan, list[Chunk]]], flush: bool
    ) -> Iterator[PartPlan]:
        own: list[Iterable[PartPlan]] = []
        for plan, chunks in planned:
            is_stream = plan.kind == "stream"
            if plan.parts:
                if (size := plan.expected_bytes) >= OWN_PART_BYTES:
                    own.append(self._divided(plan.parts, chunks, keeps_pieces=True))
                    continue
                plan = plan._replace(size=size, pieces=chain.from_iterable(plan.parts))
            if plan.divisible and (plan.size is None or plan.size > _PART_BYTES):
                shares = _shares(plan.pieces)
                own.append(self._divided(shares, chunks, is_streamed=plan.size is None))
                continue
            if is_stream or plan.size is None or plan.size >= OWN_PART_BYTES:
                name = STREAM_NAME if is_stream else ""
                own.append(
                    [PartPlan(_entries(plan, chunks), plan.size, plan.exact, name, plan.exact)]
                )
                continue
            self.waiting += _entries(plan, chunks)
            self._waiting_size += plan.size
            if self._waiting_size >= _PART_BYTES:
                yield self._shared()
        if flush and self.waiting:
            yield self._shared()
        yield from chain.from_iterable(own)

    def _divided(
        self,
        shares: Iterable[Sequence[Piece]],
        chunks: list[Chunk],
        *,
        keeps_pieces: bool = False,
        is_streamed: bool = False,
    ) -> Iterator[PartPlan]:
        for pieces in shares:
            records: list[Chunk] = []
            self._shares.append((chunks, records))
            entries, size = [(records, piece) for piece in pieces], sum(p.size for p in pieces)
            yield PartPlan(
                entries, size, keeps_pieces=keeps_pieces, is_share=True, is_streamed=is_streamed
            )
            del pieces, entries  # Free them before the next share is made.

    def join_shares(self) -> None:
        """Complete the records of divided stores, whose parts were written in any order."""
        for chunks, records in self._shares:
            chunks += records
        self._shares.clear()

    def _shared(self) -> PartPlan:
        part = PartPlan(self.waiting, self._waiting_size, keeps_pieces=True)
        self.waiting, self._waiting_size = [], 0
        return part


def _entries(plan: StorePlan, chunks: list[Chunk]) -> Iterator[Entry]:
    for piece in plan.pieces:
        yield chunks, piece


def _shares(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    """Cut where the codec asks, unless the part would be tiny, and where a part is full."""
    share: list[Piece] = []
    size = 0
    for piece in pieces:
        if size >= OWN_PART_BYTES and (piece.starts_part or size + piece.size > _PART_BYTES):
            yield share
            share, size = [], 0
        share.append(piece)
        size += piece.size
    if share:
        yield share


def batches(items: Iterable[T], least_bytes: int, size_of: Callable[[T], int]) -> Iterator[list[T]]:
    """Group items in order. Only the last group may be smaller than `least_bytes`."""
    batch: list[T] = []
    size = 0
    for item in items:
        batch.append(item)
        size += size_of(item)
        if size >= least_bytes:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
