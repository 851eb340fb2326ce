"""`Party`: who sends and receives."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from archiver.errors import UsageError, shown
from archiver.names import public


@public("archiver.federation")
@dataclass(frozen=True, eq=False, repr=False)
class Party:
    """A role, such as "guest", and an id. The ids `9999` and `"9999"` are the same party's."""

    role: str
    party_id: int | str

    def __post_init__(self) -> None:
        is_id = isinstance(self.party_id, Integral | str) and not isinstance(self.party_id, bool)
        if not isinstance(self.role, str) or not is_id:
            raise UsageError(f"{self!r}: a role is text, and an id is a whole number or text.")

    def __eq__(self, other: object) -> bool:
        return texts_of(self) == texts_of(other) if isinstance(other, Party) else NotImplemented

    def __hash__(self) -> int:
        return hash(texts_of(self))

    def __repr__(self) -> str:
        return f"Party({self.role!r}, {self.party_id!r})"


def texts_of(party: Party) -> tuple[str, str]:
    number = party.party_id
    return checked_text(party.role), checked_text(
        number if isinstance(number, str) else f"{number:d}"
    )


def checked_text(value: Any, what: str = "") -> str:
    """Return a plain str, also for a member of an enum of them."""
    if not isinstance(value, str):
        raise UsageError(f"{what}={shown(value)} is not text. Use str().")
    return str.__str__(value)


def checked_parties(parties: Any, what: str) -> list[Party]:
    listed = list(parties) if isinstance(parties, Iterable) else None
    if listed is None or not all(isinstance(party, Party) for party in listed):
        raise UsageError(
            f"{what} must hold only parties, as [Party('host', 10000)] does, and is "
            f"{shown(parties)}."
        )
    return listed


def listing(parties: Iterable[Party]) -> str:
    return ", ".join(map(repr, parties))
