"""`Checkpoints`, the public class. `saver.py` and `loader.py` do its work."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Iterable, Mapping
from concurrent.futures import Future
from dataclasses import replace
from types import TracebackType
from typing import Any

from archiver.checkpoints import retention
from archiver.checkpoints.loader import StepLoader
from archiver.checkpoints.ranks import Ranks
from archiver.checkpoints.retention import Best, Mode, Policy
from archiver.checkpoints.run import Run
from archiver.checkpoints.saver import StepSaver
from archiver.checkpoints.steps import Step, StepFolder, with_known_metrics
from archiver.codecs.core import registry, table
from archiver.container.encryption.envelope import audience
from archiver.container.encryption.keys import DecryptWith, EncryptTo, identities
from archiver.container.files.opening import Format
from archiver.container.signing.keys import SignWith, private_key
from archiver.errors import UsageError, printable
from archiver.names import public
from archiver.pickling.save.metadata import checked_metadata
from archiver.pickling.save.options import DumpOptions
from archiver.runtime.progress import Progress
from archiver.storage import PathOrFile, StorageOptions, locate, pin


@public("archiver.checkpoints")
class Checkpoints:
    """A folder that holds the numbered steps of a run. Each step is an ordinary archive.

    Every method may be called from any thread, and from a signal handler. Use the object in a
    `with` block, or call `close`, so that a failure of the last background save is raised.

    Args:
        path: The folder, as a path or a URL. The first save creates it.
        keep: A policy or a list of them, such as `[Latest(3), Best(1, "loss")]`. A step is kept if
            any policy keeps it. By default, every step is kept.
        incremental: Whether a save reuses the parts that have not changed since the latest step.
        process_group: A group of `torch.distributed`. Every rank of it must then make this object,
            and make the same calls of `save`, `restore`, `restore_into` and `prune`. The ranks
            write one archive for each step, with whole tensors.
        format: As in `archiver.dump`. With a process group, it cannot be `"zip"`.
        metadata: JSON values that are stored with every step.
        compression: As in `archiver.dump`.
        sign_with: A private key that signs every step.
        encrypt_to: The public keys to which every step is encrypted.
        decrypt_with: A private key for encrypted steps. It is used to load them, to read their
            metrics, and to let the first save reuse parts of the latest step.
        public_metrics: With `encrypt_to`, leave the metrics readable by anyone. `Best` needs either
            this or `decrypt_with`.
        durable: As in `archiver.dump`.
        progress: As in `archiver.dump`.
        storage_options: Options for the back end of the URL, for saves and for loads.

    Raises:
        UsageError: An argument is not valid, or `Best` could not read the encrypted metrics.
        RankError: The ranks could not connect to each other.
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
        pinned = (str(path) if root.storage.remote else pin(root.path)).rstrip("/")
        keys, policies = identities(decrypt_with), retention.checked_policies(keep)
        options = DumpOptions(
            format=format,
            metadata=checked_metadata(metadata),
            compression=compression,
            key=private_key(sign_with),
            audience=audience(encrypt_to, keys, public_metrics),
            durable=durable,
            progress=progress,
            storage_options=storage_options,
        )
        retention.check_metrics_readable(policies, options.audience, root.url)
        ranks, is_collective = Ranks(), process_group is not None
        if is_collective:
            # `saving` too, since a signal handler cannot finish an import.
            from archiver.checkpoints.distributed import group, saving  # noqa: F401

            if format == "zip":
                raise UsageError(
                    f"{root.url}: several ranks cannot write one zip. Leave out format=, and make "
                    "a zip of a step with archiver.copy."
                )
            options = replace(options, format="directory")
            ranks = group.Group(process_group, root.url)
        folder = StepFolder(root, keys)
        self._run = Run(pinned, folder, policies, options, keys, ranks, is_collective)
        self._saver = StepSaver(self._run, incremental=incremental)
        _import_codecs()

    def path(self, step: int) -> str:
        """Return the path or URL of a step's archive, whether or not it exists.

        Args:
            step: The number of the step.

        Returns:
            A path that `archiver.open` and the other calls take.

        Raises:
            UsageError: `step` is not a whole number from 0.
        """
        return self._run.path(step)

    def steps(self) -> list[int]:
        """List the steps that have been saved. It first waits for a background save.

        Returns:
            Their numbers, in numeric order.

        Raises:
            StorageError: The folder cannot be listed.
            PathInUseError: The path is a file or one archive, and not a folder of steps.
        """
        return sorted(step.number for step in self._listing())

    def metrics(self) -> dict[int, dict[str, float]]:
        """Read the metrics of the steps that have been saved.

        Returns:
            `{step: metrics}`, in numeric order. A step that was saved without metrics, or whose
                manifest cannot be read, has `{}`.

        Raises:
            StorageError: The folder cannot be listed.
            DecryptionError: A step's metrics are encrypted, and `decrypt_with` does not open them.
        """
        steps = with_known_metrics(self._listing())
        return dict(sorted((step.number, dict(step.metrics)) for step in steps))

    def best(self, metric: str, mode: Mode = "min") -> int | None:
        """Find the step with the best value of a metric.

        Args:
            metric: A name that was passed to `save` in `metrics`.
            mode: `"min"` if the lowest value is the best, and `"max"` if the highest is.

        Returns:
            The number of the step. It is None if no step has the metric, and you then get a
                warning unless there are no steps at all.

        Raises:
            UsageError: `mode` is neither `"min"` nor `"max"`.
            StorageError: The folder cannot be listed.
            DecryptionError: A step's metrics are encrypted, and `decrypt_with` does not open them.
        """
        policy, steps = Best(1, metric, mode), with_known_metrics(self._listing())
        found = min(retention.kept([policy], steps), default=None)
        if found is None and steps:
            names = sorted({name for step in steps for name in step.metrics})
            cause = "It is NaN" if metric in names else f"They have the metrics {printable(names)}"
            warnings.warn(
                f"{self._run.url}: no step has a number for the metric {metric!r}, so "
                f"best() is None, and load(None) gives the latest step. {cause}. Check what is "
                "passed to save() as metrics=.",
                stacklevel=2,
            )
        return found

    def _listing(self) -> list[Step]:
        return self._run.turns.read(self._run.folder.steps)

    def save(
        self,
        step: int,
        state: Any,
        *,
        metrics: Mapping[str, Any] | None = None,
        metadata: Mapping[str, Any] | None = None,
        background: bool = False,
    ) -> Future[None]:
        """Save a step, and then delete the steps that `keep` does not keep.

        A step of the same number is replaced. This first waits for the previous save. If that
        failed in the background, this raises its error and saves nothing.

        In a signal handler that has interrupted another save, this returns only when the step is
        saved, even with `background`. It then deletes no steps, and raises no earlier error.

        Args:
            step: A whole number from 0.
            state: Anything that `archiver.dump` takes.
            metrics: Numbers by name, for `Best`, `best` and `metrics`.
            metadata: JSON values that are added, for this step, to the constructor's `metadata`.
            background: Return as soon as the state has been copied, and write it on a thread.

        Returns:
            A future that is done when the step has been saved.

        Raises:
            UnpicklableError: A part of the state cannot be saved.
            StorageError: The disk or the server failed.
            UsageError: `step`, `metrics` or `metadata` is not valid, or a value that is not in a
                `PerRank` differs between the ranks.
            RankError: Another rank has failed or died.
        """
        return self._saver.save(step, state, metrics, metadata, background=background)

    def prune(self) -> None:
        """Delete the steps that `keep` does not keep.

        `save` does this by itself. Call it if other code writes steps to `path(step)`.

        Raises:
            StorageError: The folder cannot be listed, or a step cannot be deleted.
            DecryptionError: `Best` needs metrics that `decrypt_with` does not open.
            RankError: Another rank has failed or died.
        """
        self._saver.prune()

    def restore(self, **options: Any) -> tuple[int, Any] | None:
        """Load the latest step that is not damaged.

        A damaged step is skipped, with a warning. With a process group, every rank gets the same
        step, with whole tensors and its own `PerRank` values.

        Args:
            **options: Those of `archiver.load`.

        Returns:
            The number of the step and its state, or None if no step has been saved.

        Raises:
            CorruptArchiveError: Every step is damaged.
            UntrustedError: The state needs names that are not in `trusted`.
            SignatureError: `signed_by` was given, and that key has not signed the step.
            DecryptionError: The step is encrypted, and `decrypt_with` does not open it.
            StorageError: The disk or the server failed.
            RankError: Another rank has failed or died.
        """
        return StepLoader(self._run, options).restore()

    def restore_into(
        self, state: Any, *, step: int | None = None, strict: bool = True, **options: Any
    ) -> int | None:
        """Fill a state in place from the latest step that is not damaged.

        Tensors and arrays are overwritten, and each rank reads only what its shards hold. They
        keep their dtypes, and a cast that can lose precision or range gives a warning. An object
        with `load_state_dict`, such as a module or an optimizer, is given its saved state. Any
        other value is replaced in its dict or list.

        Args:
            state: Usually a dict with the keys that were saved. It may leave out top-level keys.
            step: The step to read, instead of the latest.
            strict: False allows keys that only the step or only the state has.
            **options: Those of `archiver.load`, except `like` and `placeholders`.

        Returns:
            The number of the step, or None if no step has been saved. The state is then unchanged.

        Raises:
            MismatchError: Keys, shapes or dtypes do not fit. This rank's state is unchanged.
            CorruptArchiveError: Every step is damaged. The state may be partly filled.
            ArchiveNotFoundError: `step` was given, and does not exist.
            ArchiveError: Any other error that `restore` raises.
        """
        return StepLoader(self._run, options).restore_into(state, step, strict=strict)

    def load(self, step: int | None = None, **options: Any) -> Any:
        """Load the state of a step, as `archiver.load` does. One rank may call this alone.

        Args:
            step: The number of the step. By default, the latest step that is not damaged.
            **options: Those of `archiver.load`.

        Returns:
            The state that was saved.

        Raises:
            ArchiveNotFoundError: There is no such step, or no step at all.
            ArchiveError: Any other error that `archiver.load` raises.
        """
        return StepLoader(self._run, options).load(step)

    def wait(self) -> None:
        """Wait until the running save has finished.

        Raises:
            ArchiveError: A background save has failed. Its own error is raised, once.
        """
        self._run.turns.wait()

    def close(self) -> None:
        """Wait for the running save, and free the memory that background saves use.

        Raises:
            ArchiveError: A background save has failed. Its own error is raised, once.
        """
        try:
            self.wait()
        finally:
            self._saver.release()

    def __enter__(self) -> Checkpoints:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Checkpoints({self._run.url!r}, keep={self._run.policies})"


def run_of(checkpoints: Checkpoints) -> Run:
    """Return the settings of a `Checkpoints`, for the adapters in this package."""
    return checkpoints._run


def _import_codecs() -> None:
    """Import now what the usual state needs, since a signal handler cannot finish an import."""
    for package in ("numpy", "torch", "jax"):
        for name in table.REDUCER_MODULES[package] if package in sys.modules else ():
            registry.module(name)
