"""Load and restore the steps of a `Checkpoints`. `recovery.py` chooses the step."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import Any, TypeVar

from archiver import api
from archiver.checkpoints.per_rank import own_values, skipped_message
from archiver.checkpoints.ranks import Ranks
from archiver.checkpoints.recovery import Recovery
from archiver.checkpoints.run import Run
from archiver.checkpoints.steps import Step, checked_step, is_described_by
from archiver.checkpoints.turns import Turn
from archiver.container.encryption.keys import identities
from archiver.container.read import detached
from archiver.container.read.reader import Read
from archiver.container.signing.keys import public_keys
from archiver.errors import ArchiveNotFoundError, UsageError
from archiver.pickling.load.contents import Contents
from archiver.pickling.load.options import LoadOptions
from archiver.pickling.load.trust import listed
from archiver.runtime.progress import Meter
from archiver.runtime.threads import run_all
from archiver.storage.base import replaced_error

_T = TypeVar("_T")
_CALLER = 4
"""The stack level of the user's code, from a method that `restore` or `load` has called."""


class StepLoader:
    """One call that reads steps. `options` are those of `archiver.load`."""

    def __init__(self, run: Run, options: dict[str, Any]) -> None:
        self._run, self._folder = run, run.folder
        self._options = {"storage_options": run.options.storage_options, **options}

    def restore(self) -> tuple[int, Any] | None:
        ranks = self._run.ranks

        def read(step: Step) -> tuple[Any, list[str]]:
            state, skipped = self._load_whole(step), list[str]()
            if ranks.size > 1 and self._folder.has_changed(step):
                raise replaced_error(self._run.path(step.number))
            if step.may_have_per_rank:
                state = own_values(state, ranks, skipped)
            return state, skipped

        if (found := self.recover("restore", ranks, read)) is None:
            return None
        step, (state, skipped) = found
        self._warn_of_skipped(step, skipped)
        return step, state

    def restore_into(self, state: Any, step: int | None, *, strict: bool) -> int | None:
        from archiver.checkpoints.restoring import Restoring

        if self._options.get("like") is not None or self._options.get("placeholders"):
            name = "placeholders" if self._options.get("placeholders") else "like"
            raise UsageError(
                f"{self._run.url}: restore_into takes no {name}=. Use restore({name}=...)."
            )

        def read(found: Step) -> Restoring:
            rest = self._options.copy()
            opening = [*map(rest.pop, ("storage_options", "signed_by", "decrypt_with"))]
            opening.append(rest.pop("max_objects", None))
            checked = LoadOptions(**rest)
            with (
                self._verifying_lazy(found.number),
                closing(Contents(self._run.path(found.number), *opening)) as contents,
                closing(Meter(checked.progress, "Loading")) as meter,
            ):
                location, manifest = self._folder.location(found.number), contents.manifest
                if manifest and not is_described_by(found, manifest, location):
                    raise replaced_error(location.url)
                restoring = Restoring(contents, checked, self._run.ranks, strict)
                restoring.read(state, meter)
            return restoring

        found = self.recover("restore_into", self._run.ranks, read, step, Restoring.finish)
        if found is None:
            return None
        number, restoring = found
        self._warn_of_skipped(number, restoring.skipped)
        restoring.casts.warn(self._folder.location(number).url, stacklevel=3)
        return number

    def load(self, step: int | None) -> Any:
        if step is None:
            if found := self.recover("load", Ranks(), self._load_whole):
                return found[1]
            raise ArchiveNotFoundError(
                f"{self._run.url}: no checkpoint has been saved here. Check the path, or use "
                "restore(), which returns None in this case."
            )
        try:
            return self._run.turns.read(partial(self._load, step))
        except ArchiveNotFoundError:
            known = [each.number for each in self._run.turns.read(self._folder.steps)]
            if step in known:
                raise
            raise self._folder.no_such_step(step, sorted(known)) from None

    def recover(
        self,
        name: str,
        ranks: Ranks,
        read: Callable[[Step], _T],
        step: int | None = None,
        finish: Callable[[_T], object] | None = None,
    ) -> tuple[int, _T] | None:
        """Call `read` on the latest step that is not damaged, and return the step and the result.

        Args:
            name: The name of the user's call, which must be the same on all ranks.
            ranks: The ranks that must agree on the step.
            read: Reads a step. If it finds damage, it is called again for an older step.
            step: The only step to try.
            finish: Gets the result, once all ranks have read the step.
        """

        def work(*_: Turn) -> tuple[int, _T] | None:
            with ranks.call(name):
                # Read iterators and key files once, since there may be several loads.
                options["trusted"] = listed(options.get("trusted"))
                options["signed_by"] = public_keys(options.get("signed_by"))
                options["decrypt_with"] = self._keys()
                only = None if step is None else checked_step(step)
                found = recovery.run(only, is_signed=bool(options["signed_by"]))
                if found and finish:
                    finish(found[1])
                return found

        run, options, recovery = self._run, self._options, Recovery(self._folder, ranks, read)
        # A collective call must not mix its messages with those of another thread.
        is_collective = run.is_collective and ranks is run.ranks
        found = run.turns.take(work) if is_collective else run.turns.read(work)
        for message in recovery.warnings:
            warnings.warn(message, stacklevel=_CALLER)
        return found

    def _warn_of_skipped(self, step: int, skipped: list[str]) -> None:
        if skipped:
            url = self._folder.location(step).url
            warnings.warn(skipped_message(url, skipped, self._run.ranks.size), stacklevel=_CALLER)

    def _keys(self) -> Any:
        return identities(self._options.get("decrypt_with")) or self._run.keys

    def _load(self, step: int) -> Any:
        return api.load(self._run.path(step), **{**self._options, "decrypt_with": self._keys()})

    def _load_whole(self, step: Step) -> Any:
        with self._verifying_lazy(step.number):
            return self._load(step.number)

    @contextmanager
    def _verifying_lazy(self, step: int) -> Iterator[None]:
        """Verify what dask arrays will read later, while an older step can still be used."""
        location = self._folder.location(step)
        earlier = detached.open_readers(location.url)
        yield
        lazy = detached.open_readers(location.url) if self._options.get("verify", True) else {}
        new = lazy.keys() - earlier.keys()
        checks = (partial(reader.read, map(Read, lazy[reader])) for reader in new)
        run_all(checks, location.storage.threads)
