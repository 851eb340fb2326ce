"""`Checkpoints`: save numbered steps, keep some, and restore the newest whole one."""

from __future__ import annotations

import operator
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import closing, contextmanager
from dataclasses import replace
from datetime import datetime, timedelta, timezone
from functools import partial
from types import TracebackType
from typing import TYPE_CHECKING, Any, TypeVar

from archiver import api
from archiver.checkpoints import retention
from archiver.checkpoints.per_rank import check_places, noting_pickled, own_values, skipped_message
from archiver.checkpoints.ranks import Ranks
from archiver.checkpoints.recovery import Recovery
from archiver.checkpoints.retention import Best, Mode, Policy
from archiver.checkpoints.steps import (
    Step,
    StepFolder,
    is_described_by,
    latest_of,
    step_name,
    with_known_metrics,
)
from archiver.checkpoints.turns import Turn, Turns, finished
from archiver.codecs.core import registry, table
from archiver.container.encryption.envelope import audience
from archiver.container.encryption.keys import (
    DecryptWith,
    EncryptTo,
    identities,
)
from archiver.container.files.opening import Format
from archiver.container.format.records import Metadata
from archiver.container.read import detached
from archiver.container.read.reader import Read
from archiver.container.signing.keys import SignWith, private_key, public_keys
from archiver.container.write.remote import KnownParts
from archiver.container.write.reuse import warn_of_plain_text
from archiver.container.write.writer import forked_error
from archiver.errors import (
    ArchiveError,
    ArchiveNotFoundError,
    ConflictError,
    UsageError,
    printable,
)
from archiver.names import public
from archiver.pickling.load.contents import Contents
from archiver.pickling.load.options import LoadOptions
from archiver.pickling.load.trust import listed
from archiver.pickling.save.host_copy import HostCopy
from archiver.pickling.save.metadata import checked_metadata
from archiver.pickling.save.options import DumpOptions
from archiver.pickling.save.planner import plan
from archiver.pickling.save.snapshot import Snapshot
from archiver.runtime import reentry
from archiver.runtime.exiting import is_exiting
from archiver.runtime.gc_pause import transferring
from archiver.runtime.progress import Meter, Progress
from archiver.runtime.threads import run_all
from archiver.storage import PathOrFile, StorageOptions, locate, pin
from archiver.storage.base import replaced_error

if TYPE_CHECKING:
    from archiver.checkpoints.distributed.saving import SharedSave

_T = TypeVar("_T")
_TICK = timedelta(microseconds=1)


@public("archiver.checkpoints")
class Checkpoints:
    """A folder of steps, each an ordinary archive, on any back end.

    Args:
        path: The folder, as a path or a URL. It is made by the first save.
        keep: Policies, whose union is kept. Without any, every step is.
        incremental: Whether a save links, or copies on the server, the parts that have not
            changed since the latest step.
        process_group: A group of `torch.distributed`. Every rank of it must then make this object,
            and make the same calls of `save`, `restore`, `restore_into` and `prune`. The ranks
            write one archive for each step, with whole tensors.
        decrypt_with: A private key for encrypted steps. It serves `restore` and `load`, reads the
            steps' metrics, and lets the first save reuse the latest step.
        public_metrics: With `encrypt_to`, leave the metrics readable by anyone. `Best` needs either
            this or `decrypt_with`.

    The other options are those of `archiver.dump`, and apply to every save. Every method may be
    called from any thread, and from a signal handler.
    """

    def __init__(
        self,
        path: PathOrFile,
        keep: Policy | Iterable[Policy] | None = None,
        *,
        incremental: bool = True,
        process_group: Any = None,
        format: Format | None = None,
        metadata: Mapping[str, Any] | None = None,
        compression: str | None = None,
        sign_with: SignWith = None,
        encrypt_to: EncryptTo = None,
        decrypt_with: DecryptWith = None,
        public_metrics: bool = False,
        durable: bool = True,
        progress: Progress = False,
        storage_options: StorageOptions = None,
    ) -> None:
        root = locate(path, storage_options, durable=durable)
        self._root = (str(path) if root.storage.remote else pin(root.path)).rstrip("/")
        self._keys = identities(decrypt_with)
        self._folder = StepFolder(root, self._keys)
        self._policies = retention.checked_policies(keep)
        self._incremental = incremental
        self._options = DumpOptions(
            format=format,
            metadata=checked_metadata(metadata),
            compression=compression,
            key=private_key(sign_with),
            audience=audience(encrypt_to, self._keys, public_metrics),
            durable=durable,
            progress=progress,
            storage_options=storage_options,
        )
        retention.check_metrics_readable(self._policies, self._options.audience, root.url)
        self._turns, self._host_copy = Turns(), HostCopy()
        self._ranks, self._known_parts = Ranks(), KnownParts()
        self._is_collective = process_group is not None
        if self._is_collective:
            # `saving` too, since a signal handler cannot finish an import.
            from archiver.checkpoints.distributed import group, saving  # noqa: F401

            if format == "zip":
                raise UsageError(f"{root.url}: ranks cannot share a zip. Leave out format=.")
            self._options = replace(self._options, format="directory")
            self._ranks = group.Group(process_group, root.url)
        _import_codecs()

    def path(self, step: int) -> str:
        """Return where a step's archive is, or would be."""
        return f"{self._root}/{step_name(_checked_step(step))}"

    def steps(self) -> list[int]:
        """Return the committed steps in numeric order. Raise if they cannot be listed."""
        return sorted(step.number for step in self._listing())

    def metrics(self) -> dict[int, dict[str, float]]:
        """Return `{step: metrics}` for the committed steps, in numeric order.

        A step that was saved without metrics, or whose manifest cannot be read, has `{}`.

        Raises:
            StorageError: The steps cannot be listed.
            DecryptionError: A step's metrics are encrypted, and `decrypt_with` does not open them.
        """
        return dict(sorted((step.number, dict(step.metrics)) for step in self._with_metrics()))

    def best(self, metric: str, mode: Mode = "min") -> int | None:
        """Return the step with the lowest `metric`, or the highest.

        Return None if no step has it, with a warning unless there are no steps at all.
        """
        policy, steps = Best(1, metric, mode), self._with_metrics()
        found = min(retention.kept([policy], steps), default=None)
        if found is None and steps:
            names = sorted({name for step in steps for name in step.metrics})
            cause = "It is NaN" if metric in names else f"They have the metrics {printable(names)}"
            warnings.warn(
                f"{self._folder.root.url}: no step has a number for the metric {metric!r}, so "
                f"best() is None, and load(None) gives the latest step. {cause}. Check what is "
                "passed to save() as metrics=.",
                stacklevel=2,
            )
        return found

    def _listing(self) -> list[Step]:
        return self._turns.read(self._folder.steps)

    def _with_metrics(self) -> list[Step]:
        return with_known_metrics(self._listing())

    def save(
        self,
        step: int,
        state: Any,
        *,
        metrics: Mapping[str, Any] | None = None,
        metadata: Mapping[str, Any] | None = None,
        background: bool = False,
    ) -> Future[None]:
        """Save a step, replacing one of that number, and then apply the policies.

        It first waits for the save before it. If that one failed, this raises its error and saves
        nothing.

        In a signal handler that has stopped another save, this waits for the commit even with
        `background`, and leaves an earlier failure and the policies to the stopped save.

        Args:
            step: A whole number from 0.
            state: Anything that `archiver.dump` takes.
            metrics: Numbers by name, for `Best`, `best` and `metrics`.
            metadata: JSON values that are added, for this step, to the constructor's `metadata`.
            background: Return as soon as the state has been copied aside.

        Returns:
            A future that is done when the step has been committed.

        Raises:
            UnpicklableError: A part of the state cannot be saved.
            StorageError: The disk or the server failed.
            UsageError: A value that is not in a `PerRank` differs between the ranks.
            RankError: Another rank has failed or died.
        """
        describe = partial(self._describe, datetime.now(timezone.utc), step, metrics, metadata)
        if self._is_collective:
            return self._turns.take(partial(self._save_together, describe, state, background))
        return self._turns.take(partial(self._save, *describe(), state, background))

    def _describe(
        self, time: datetime, step: Any, metrics: Any, metadata: Any
    ) -> tuple[Step, Metadata]:
        called = Step(time, _checked_step(step), retention.checked_metrics(metrics))
        return called, {**self._options.metadata, **checked_metadata(metadata)}

    def _save(
        self, step: Step, metadata: Metadata, state: Any, background: bool, turn: Turn
    ) -> Future[None]:
        is_reentered = reentry.depth.get()
        if not is_reentered:
            self._turns.raise_failure()
        url = self._folder.location(step.number).url
        with noting_pickled() as marked, plan(state, url, metadata) as snapshot:
            check_places(marked, state, url)
            if turn.process != os.getpid():
                raise forked_error(url)
            if not background or is_reentered or is_exiting():
                with transferring([each.size for each in snapshot.stores]):
                    self._write(step, snapshot, turn)
                return finished()
            snapshot = snapshot.detach(self._host_copy)
        return turn.start(partial(self._write, step, snapshot, turn), self._turns)

    def _save_together(
        self,
        describe: Callable[[], tuple[Step, Metadata]],
        state: Any,
        background: bool,
        turn: Turn,
    ) -> Future[None]:
        """All messages go through a thread, so that a signal cannot stop one rank between two."""
        from archiver.checkpoints.distributed.saving import SharedSave

        shared = SharedSave(self._ranks, self._folder, self._known_parts, turn)
        is_inline = reentry.depth.get() or is_exiting()
        turn.overtakes = []  # The steps are in the order in which the ranks agree on them.
        with shared.deferring_errors():
            if not reentry.depth.get():
                self._turns.raise_failure()
            shared.take(state, *describe())

        def work(release: Callable[[], object]) -> None:
            with self._ranks.call("save"), shared.planned():
                if background and not is_inline:
                    shared.detach(self._host_copy)
                    release()
                if shared.snapshot:
                    self._write(shared.step, shared.snapshot, turn, shared)
                else:
                    shared.write_shards()

        if is_inline:
            work(lambda: None)
        elif background:
            return turn.delegate(work, self._turns)
        else:
            turn.delegate(work, self._turns)
        return finished()

    def _write(
        self, step: Step, snapshot: Snapshot, turn: Turn, shared: SharedSave | None = None
    ) -> None:
        steps = self._folder.steps(cached=True)
        latest = latest_of([each for each in steps if each.number not in turn.overtaken_by])
        if latest:  # The times order the steps, so they must rise even if the clock is behind.
            earliest = latest.created + _TICK * (1 + len(turn.overtakes))
            step = step._replace(created=max(step.created, earliest))
        base = latest.number if latest and self._incremental else None
        if latest and latest.is_encrypted and not self._options.audience:
            base = None
            warn_of_plain_text(self._folder.location(step.number).url, f"step {latest.number}")
        try:
            step = self._commit(step, snapshot, base, turn, shared)
        except ArchiveError:
            if step.number not in turn.overtaken_by:
                raise
        for earlier in turn.overtakes:
            earlier.overtaken_by.add(step.number)
        try:
            others = (each for each in steps if each.number != step.number)
            self._prune(turn, self._folder.steps() if turn.overtaken_by else [*others, step])
        except ArchiveError as error:
            message = f"step {step.number} was saved, but older ones remain: {error}"
            warnings.warn(message, stacklevel=6)

    def _commit(
        self,
        step: Step,
        snapshot: Snapshot,
        base: int | None,
        turn: Turn,
        shared: SharedSave | None,
    ) -> Step:
        def yield_to_later_call() -> None:
            if step.number in turn.overtaken_by:
                raise ConflictError(f"{container.url}: a later call has saved this step.")

        options = self._options
        if reentry.depth.get():  # The stopped save may be inside the callback or the bar.
            options = replace(options, progress=False)
        self._folder.make_room(step.number)
        container = options.container(self.path(step.number))
        container.before_commit = shared.check_caller if shared else yield_to_later_call
        with options.writer(container, None if base is None else self.path(base)) as writer:
            if shared:
                shared.write_shards(writer, base)
            snapshot.write(writer, step.created, metrics=step.metrics)
        return self._folder.note(step._replace(nbytes=writer.nbytes))

    def prune(self) -> None:
        """Apply the policies now. `save` does so itself; this is for steps that others wrote."""

        def work(turn: Turn) -> None:
            with self._ranks.call("prune"):
                if self._ranks.gather():
                    self._prune(turn, self._folder.steps())

        self._turns.take(work)

    def _prune(self, turn: Turn, steps: list[Step]) -> None:
        """Apply the policies. The last readable one of `steps` is never removed."""
        if reentry.depth.get():  # The stopped save may be using the steps that we would remove.
            return
        self._folder.sweep()
        best = [policy for policy in self._policies if isinstance(policy, Best)]
        known = with_known_metrics if best else list
        if to_delete := retention.expired(self._policies, known(steps)):
            # Another process may have saved them again, or removed the steps that we rely on.
            self._folder.forget(to_delete | retention.kept(best, steps))
            retention.warn_of_unknown_metrics(best, steps)
            overtaken_by = turn.overtaken_by.copy()
            to_delete &= retention.expired(self._policies, known(self._folder.steps(cached=True)))
            for number in sorted(to_delete):
                is_being_read = detached.open_readers(self._folder.location(number).url)
                if not is_being_read and turn.overtaken_by == overtaken_by:
                    self._folder.remove(number)

    def restore(self, **options: Any) -> tuple[int, Any] | None:
        """Return the latest step and its state, or None if nothing was ever saved.

        A damaged step is passed over, with a warning. With a process group, every rank gets the
        same step, with whole tensors and its own `PerRank` values.

        Args:
            options: Those of `archiver.load`.

        Raises:
            CorruptArchiveError: Every step is damaged.
            UntrustedError: The state needs names that are not in `trusted`.
        """

        def read(step: Step) -> tuple[Any, list[str]]:
            state, skipped = self._load_whole(step.number, options), list[str]()
            if self._ranks.size > 1 and self._folder.has_changed(step):
                raise replaced_error(self.path(step.number))
            if step.may_have_per_rank:
                state = own_values(state, self._ranks, skipped)
            return state, skipped

        found = self._recover("restore", self._ranks, read, options)
        if found is None:
            return None
        step, (state, skipped) = found
        self._warn_of_skipped(step, skipped)
        return step, state

    def restore_into(
        self, state: Any, *, step: int | None = None, strict: bool = True, **options: Any
    ) -> int | None:
        """Fill a state in place from the latest step that is not damaged.

        Tensors and arrays are overwritten, and each rank reads only what its shards hold. An object
        with `load_state_dict`, such as a module or an optimizer, is given its saved state. Any
        other value is replaced in its dict or list.

        Args:
            state: Usually a dict with the keys that were saved. It may leave out top-level keys.
            step: The step to read, instead of the latest.
            strict: False allows keys that only the step or only the state has.
            options: Those of `archiver.load`, except `like` and `placeholders`.

        Returns:
            The step, or None if nothing was ever saved. The state is then unchanged.

        Raises:
            MismatchError: Keys, shapes or dtypes do not fit. This rank's state is unchanged.
            CorruptArchiveError: Every step is damaged. The state may be partly filled.
            ArchiveNotFoundError: `step` was given, and is not there.
        """
        from archiver.checkpoints.restoring import Restoring

        if options.get("like") is not None or options.get("placeholders"):
            name = "placeholders" if options.get("placeholders") else "like"
            raise UsageError(
                f"{self._folder.root.url}: restore_into takes no {name}=. Use restore({name}=...)."
            )

        def read(found: Step) -> Restoring:
            rest = {"storage_options": self._options.storage_options, **options}
            opening = [*map(rest.pop, ("storage_options", "signed_by", "decrypt_with"))]
            opening.append(rest.pop("max_objects", None))
            checked = LoadOptions(**rest)
            with (
                self._verifying_lazy(found.number, options),
                closing(Contents(self.path(found.number), *opening)) as contents,
                closing(Meter(checked.progress, "Loading")) as meter,
            ):
                location, manifest = self._folder.location(found.number), contents.manifest
                if manifest and not is_described_by(found, manifest, location):
                    raise replaced_error(location.url)
                restoring = Restoring(contents, checked, self._ranks, strict)
                restoring.read(state, meter)
            return restoring

        found = self._recover("restore_into", self._ranks, read, options, step, Restoring.finish)
        if found is None:
            return None
        self._warn_of_skipped(found[0], found[1].skipped)
        return found[0]

    def _recover(
        self,
        name: str,
        ranks: Ranks,
        read: Callable[[Step], _T],
        options: dict[str, Any],
        step: int | None = None,
        finish: Callable[[_T], object] | None = None,
    ) -> tuple[int, _T] | None:
        """Read the latest step that is not damaged. `options` are made ready for many loads."""

        def work(*_: Turn) -> tuple[int, _T] | None:
            with ranks.call(name):
                options["trusted"] = listed(options.get("trusted"))
                options["signed_by"] = public_keys(options.get("signed_by"))
                options["decrypt_with"] = identities(options.get("decrypt_with")) or self._keys
                only = None if step is None else _checked_step(step)
                found = recovery.run(only, is_signed=bool(options["signed_by"]))
                if found and finish:
                    finish(found[1])
                return found

        recovery = Recovery(self._folder, ranks, read)
        # A collective call must not mix its messages with those of another thread.
        is_collective = self._is_collective and ranks is self._ranks
        found = self._turns.take(work) if is_collective else self._turns.read(work)
        for message in recovery.warnings:
            warnings.warn(message, stacklevel=3)
        return found

    def _warn_of_skipped(self, step: int, skipped: list[str]) -> None:
        if skipped:
            url = self._folder.location(step).url
            warnings.warn(skipped_message(url, skipped, self._ranks.size), stacklevel=3)

    def load(self, step: int | None = None, **options: Any) -> Any:
        """Return the state of a step, as `archiver.load` does. One rank may call this alone.

        Args:
            step: By default, the latest that is not damaged.
            options: Those of `archiver.load`.

        Raises:
            ArchiveNotFoundError: There is no such step.
        """
        if step is None:
            read = lambda step: self._load_whole(step.number, options)  # noqa: E731
            if found := self._recover("load", Ranks(), read, options):
                return found[1]
            raise ArchiveNotFoundError(
                f"{self._folder.root.url}: no checkpoint has been saved here. Check the path, or "
                "use restore(), which then returns None."
            )
        try:
            return self._turns.read(partial(self._load, step, options))
        except ArchiveNotFoundError:
            if step in (known := self.steps()):
                raise
            raise self._folder.no_such_step(step, known) from None

    def _load(self, step: int, options: dict[str, Any]) -> Any:
        options = {"storage_options": self._options.storage_options, **options}
        options["decrypt_with"] = identities(options.get("decrypt_with")) or self._keys
        return api.load(self.path(step), **options)

    def _load_whole(self, step: int, options: dict[str, Any]) -> Any:
        with self._verifying_lazy(step, options):
            return self._load(step, options)

    @contextmanager
    def _verifying_lazy(self, step: int, options: dict[str, Any]) -> Iterator[None]:
        """Verify what dask arrays will read later, while an older step can still take its place."""
        location = self._folder.location(step)
        earlier = detached.open_readers(location.url)
        yield
        lazy = detached.open_readers(location.url) if options.get("verify", True) else {}
        new = lazy.keys() - earlier.keys()
        checks = (partial(reader.read, map(Read, lazy[reader])) for reader in new)
        run_all(checks, location.storage.threads)

    def wait(self) -> None:
        """Wait for the save in flight, and raise its error if it failed."""
        self._turns.wait()

    def close(self) -> None:
        """Wait, and free the memory that background saves use."""
        try:
            self.wait()
        finally:
            self._host_copy.release()

    def __enter__(self) -> Checkpoints:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Checkpoints({self._folder.root.url!r}, keep={self._policies})"


def _import_codecs() -> None:
    """Import now what the usual state needs, since a signal handler cannot finish an import."""
    for package in ("numpy", "torch", "jax"):
        for name in table.REDUCER_MODULES[package] if package in sys.modules else ():
            registry.module(name)


def _checked_step(step: Any) -> int:
    try:
        number = operator.index(step)
    except TypeError:
        number = -1
    if isinstance(step, bool) or not 0 <= number < 2**63:
        raise UsageError(
            f"a step is a whole number from 0, not {step!r}. Pass it before the state."
        )
    return number
