"""`Party`, a sender or recipient of messages, and the checks of arguments that name parties."""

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
    """One of the organisations that exchange messages.

    Two parties are equal if they have the same role and id.

    Args:
        role: Any text, such as `"guest"` or `"host"`.
        party_id: A whole number or text. `9999` and `"9999"` are the same id.

    Raises:
        UsageError: The role or the id has another type.
    """

    role: str
    party_id: int | str

    def __post_init__(self) -> None:
        is_id = isinstance(self.party_id, Integral | str) and not isinstance(self.party_id, bool)
        if not isinstance(self.role, str) or not is_id:
            raise UsageError(f"{self!r}: role must be text, and party_id a whole number or text.")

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
            f"{what} must hold only parties, such as [Party('host', 10000)], not {shown(parties)}."
        )
    return listed


def listing(parties: Iterable[Party]) -> str:
    return ", ".join(map(repr, parties))
