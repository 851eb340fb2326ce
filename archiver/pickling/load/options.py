"""The options of `load`. Public functions list them, and internal code takes this record."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from archiver.pickling.load.trust import Trusted, listed
from archiver.runtime.progress import Progress


@dataclass(frozen=True, kw_only=True)
class LoadOptions:
    trusted: Trusted = ()
    select: Any = None
    like: Any = None
    mmap: bool = False
    verify: bool = True
    device: Any = None
    rename: Mapping[str, Any] | None = None
    placeholders: bool = False
    withheld: frozenset[str] = frozenset()
    """Names that no profile covers in this load, because the file has another use for them."""
    progress: Progress = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "trusted", listed(self.trusted))  # It may be an iterator.
        if self.like is not None and self.select is None:
            object.__setattr__(self, "select", ())  # Like a selection, it builds only some nodes.

    def for_nested(self) -> LoadOptions:
        """Return the options for an archive inside a store, which is always loaded whole."""
        return LoadOptions(
            trusted=self.trusted, verify=self.verify, device=self.device, rename=self.rename
        )
