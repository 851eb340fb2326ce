"""Keep the checkpoints of the Hugging Face `Trainer` as the steps of a `Checkpoints`.

Invariant: a step is made only of a folder that every process has finished writing, and a folder
gets its name `checkpoint-N` from `restore` only when all its files have been verified.
"""

from __future__ import annotations

import json
import os
import re
import shutil
import socket
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import cached_property
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple

from archiver.checkpoints.loader import StepLoader
from archiver.checkpoints.manager import Checkpoints, run_of
from archiver.checkpoints.ranks import Ranks
from archiver.checkpoints.retention import Best
from archiver.checks import malformed
from archiver.codecs.folders.folder import Folder
from archiver.container.encryption.keys import DecryptWith, identities
from archiver.container.signing.keys import SignedBy, public_keys
from archiver.errors import (
    ArchiveNotFoundError,
    ArgumentTypeError,
    CorruptArchiveError,
    MissingLibraryError,
    StorageError,
    UsageError,
    shown,
    storage_errors,
)
from archiver.storage import pin
from archiver.storage.base import ColdStorageError

try:
    import torch.distributed as dist
    from transformers import TrainerCallback
except ModuleNotFoundError as error:
    raise MissingLibraryError(
        f"{__name__} needs transformers and torch ({error}). Install transformers[torch]."
    ) from error

__all__ = ["ArchiverCallback"]

_STATE = "trainer_state.json"
"""The Trainer writes this file last."""
# With push_to_hub, the Trainer publishes all of its output folder but the names that begin with _.
_UPLOADING, _RESTORING = "_archiver-upload-", "_archiver-restore-"
_MOST_BYTES_FROM_A_MACHINE = 16 << 20


class _Upload(NamedTuple):
    folder: Path
    written: int
    """When the Trainer finished the folder, in nanoseconds."""
    links: Path


class ArchiverCallback(TrainerCallback):
    """Saves each checkpoint that a `Trainer` writes as a step, in the background.

    The step is the checkpoint's `Folder`, and its metrics are those logged at that step. A save
    that has failed is raised at the next checkpoint, or at the end of training. With several
    processes, each makes a callback and calls `restore`, and only the first one saves.

    Args:
        checkpoints: Where the steps go. It must have no `process_group`.
        signed_by: Public keys. `restore` reads only steps that one of them has signed.
        decrypt_with: The private key for `restore`. By default, that of `checkpoints`.

    Raises:
        UsageError: `checkpoints` is not a `Checkpoints`, or has a process group.
    """

    def __init__(
        self,
        checkpoints: Checkpoints,
        *,
        signed_by: SignedBy = None,
        decrypt_with: DecryptWith = None,
    ) -> None:
        if not isinstance(checkpoints, Checkpoints):
            raise ArgumentTypeError(
                f"expected a Checkpoints, not {shown(checkpoints)}. Pass "
                "ArchiverCallback(archiver.Checkpoints(path))."
            )
        self._checkpoints, self._run = checkpoints, run_of(checkpoints)
        self._url = self._run.url
        if self._run.is_collective:
            raise UsageError(
                f"{self._url}: the callback works with the Trainer's processes by itself. Make "
                "the Checkpoints without process_group=."
            )
        self._signed_by, self._decrypt_with = public_keys(signed_by), identities(decrypt_with)
        self._upload: _Upload | None = None
        self._handled = 0
        """Checkpoints that were written up to this time are saved, or are of an earlier run."""

    # Restoring

    def restore(self, output_dir: str | os.PathLike[str]) -> str | None:
        """Write the latest undamaged step to `output_dir`, as the Trainer wrote it.

        The Trainer's best checkpoint is brought back too. A folder of the same name is replaced.

        Args:
            output_dir: The `output_dir` of the `TrainingArguments`. It need not exist.

        Returns:
            The folder to pass as `resume_from_checkpoint`, or None if no step was ever saved.

        Raises:
            CorruptArchiveError: Every step is damaged.
            UsageError: The latest step is not a checkpoint of the Trainer.
            SignatureError: `signed_by` was given, and that key has not signed the step.
            DecryptionError: The step is encrypted, and no key opens it.
            StorageError: The disk or the server failed.
        """
        root, ranks = _local(output_dir), self._ranks
        with ranks.call("restore"), _disk_errors(root), ExitStack() as cleanup:
            is_first_here, step, mark = self._is_first_on_machine(root), None, ""
            if ranks.gather() and (step := self._restore_latest(root)) is not None:
                mark = cleanup.enter_context(_scratch(root, _RESTORING)).name
            step, mark = ranks.broadcast((step, mark))
            if step is not None and is_first_here and not (root / mark).exists():
                self._fetch_with_best(step, root)  # This machine has a disk of its own.
            self._wait_for_ranks()
        return None if step is None else str(_folder_of(root, step))

    def _restore_latest(self, root: Path) -> int | None:
        _sweep(root, _RESTORING)
        found = StepLoader(self._run, {}).recover(
            "restore", Ranks(), lambda step: self._fetch_with_best(step.number, root)
        )
        if found is None and any(root.glob(f"checkpoint-*/{_STATE}")):
            warnings.warn(
                f"{self._url}: no step has been saved here, so training starts from the beginning, "
                f"although {root} has checkpoints. To resume from one of those, pass its folder as "
                "resume_from_checkpoint.",
                stacklevel=3,
            )
        return found and found[0]

    def _fetch_with_best(self, step: int, root: Path) -> None:
        """The Trainer records its best checkpoint as a path, which may be another machine's."""
        with self._fetched(step, root) as folder:
            with malformed(self._checkpoints.path(step), _STATE):
                state = json.loads((folder / _STATE).read_bytes())
                name = re.search(
                    r"checkpoint-(\d{1,18})$", state.get("best_model_checkpoint") or ""
                )
            if name:
                is_there = (best := int(name[1])) == step or self._fetch_best(best, root)
                state["best_model_checkpoint"] = str(_folder_of(root, best)) if is_there else None
                (folder / _STATE).write_text(json.dumps(state, indent=2, sort_keys=True) + "\n")

    def _fetch_best(self, step: int, root: Path) -> bool:
        try:
            with self._fetched(step, root):
                return True
        except (ArchiveNotFoundError, ColdStorageError, CorruptArchiveError) as error:
            if _written(_folder_of(root, step)):
                return True
            warnings.warn(
                f"step {step} is the Trainer's best checkpoint, and cannot be restored, so "
                f"load_best_model_at_end will not find it. Keep it with a Best policy. {error}",
                stacklevel=2,
            )
            return False

    @contextmanager
    def _fetched(self, step: int, root: Path) -> Iterator[Path]:
        """Yield a step's files in a scratch folder, and then move them to their place."""
        files = self._checkpoints.load(
            step, signed_by=self._signed_by, decrypt_with=self._decrypt_with
        )
        if not isinstance(files, Folder) or _STATE not in files:
            raise UsageError(
                f"{self._url}: step {step} is not a checkpoint of the Trainer. Give the callback "
                "a Checkpoints whose folder nothing else saves to."
            )
        with _scratch(root, _RESTORING) as scratch:
            files.extract(new := scratch / "new")
            yield new
            with suppress(FileNotFoundError):
                _folder_of(root, step).rename(scratch / "old")
            new.rename(_folder_of(root, step))

    # The Trainer's hooks

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Check the settings, and remove what a killed upload has left. The Trainer calls this."""
        if state.is_hyper_param_search:
            raise UsageError(
                f"{self._url}: the trials of a search would overwrite each other's steps. Leave "
                "the callback out of hyperparameter_search."
            )
        if args.world_size > self._ranks.size:
            raise self._not_connected()
        root = _local(args.output_dir)
        with self._ranks.call("on_train_begin"):
            if self._ranks.gather():
                self._finish_upload()
                _sweep(root, _UPLOADING)
                self._handled = max(map(_written, root.glob("checkpoint-*")), default=0)
                self._check_policies(args)

    def _check_policies(self, args: Any) -> None:
        if args.save_strategy == "no":
            warnings.warn(
                f'{self._url}: with save_strategy="no", the Trainer writes no checkpoints, so '
                'nothing will be saved. Set it to "steps" or "epoch".',
                stacklevel=2,
            )
        if args.load_best_model_at_end and (policies := self._run.policies):
            metric = f"eval_{args.metric_for_best_model.removeprefix('eval_')}"
            needed = Best(1, metric, "max" if args.greater_is_better else "min")
            kept = (Best(1, each.metric, each.mode) for each in policies if isinstance(each, Best))
            if needed not in kept:
                warnings.warn(
                    f"{self._url}: load_best_model_at_end needs the best step after a restart, "
                    f"but keep= may remove it. Add {needed} to keep=.",
                    stacklevel=2,
                )

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Begin to upload the checkpoint that was just written. The Trainer calls this."""
        with self._ranks.call("on_save"):
            self._wait_for_ranks()  # Each process writes some of the files.
            self._save(_local(args.output_dir), state.global_step, state)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Wait for the last upload. The Trainer calls this."""
        root, ranks = _local(args.output_dir), self._ranks
        with ranks.call("on_train_end"):
            # With enable_jit_checkpoint, SIGTERM makes a checkpoint, and no hook tells of it.
            may_miss = ranks.gather() and getattr(args, "enable_jit_checkpoint", False)
            last = (state.global_step - 1, state.global_step) if may_miss else ()
            missed = [step for step in last if _written(_folder_of(root, step)) > self._handled]
            for step in ranks.broadcast(missed):
                self._save(root, step, state)
            if ranks.gather():
                self._finish_upload()

    # Saving

    def _save(self, root: Path, step: int, state: Any) -> None:
        folder, ranks = _folder_of(root, step), self._ranks
        with _disk_errors(root):
            from_others = self._files_of_other_machines(folder)
            if ranks.gather():
                self._finish_upload()
                self._begin_upload(folder, from_others, step, state)
        ranks.broadcast(None)

    def _files_of_other_machines(self, folder: Path) -> dict[str, bytes]:
        """Return, on rank 0, the files that only other disks have, such as the random states."""
        if (ranks := self._ranks).size == 1:
            return {}
        is_first_here = self._is_first_on_machine(folder)
        files = (each for each in folder.rglob("*") if each.is_file()) if is_first_here else ()
        names = {str(each.relative_to(folder)) for each in files}
        ranks.gather()
        own = names - ranks.broadcast(names)
        if sum((folder / name).stat().st_size for name in own) > _MOST_BYTES_FROM_A_MACHINE:
            raise UsageError(
                f"{folder}: {socket.gethostname()} has a large part of this checkpoint that the "
                "first machine cannot see. Put output_dir on a disk that all machines share."
            )
        found = ranks.gather({name: (folder / name).read_bytes() for name in own})
        ranks.broadcast(None)
        return {name: data for each in found for name, data in each.items()}

    def _begin_upload(self, folder: Path, extra: dict[str, bytes], step: int, state: Any) -> None:
        """Save hard links to the files, which the Trainer's rotation does not remove."""
        if not (written := _written(folder)):
            raise StorageError(
                f"{folder}: the Trainer has just saved this checkpoint, but it has no {_STATE}. "
                "Check that nothing else removes files from output_dir."
            )
        links = Path(tempfile.mkdtemp(prefix=_UPLOADING, dir=folder.parent))
        self._upload, self._handled = _Upload(folder, written, links), written
        try:
            _link_tree(folder, links)
            for name, data in extra.items():
                (links / name).parent.mkdir(parents=True, exist_ok=True)
                with suppress(FileExistsError), (links / name).open("xb") as file:
                    file.write(data)
            saved = self._checkpoints.save(
                step,
                Folder(links.absolute()),
                metrics=_metrics_at(step, state.log_history),
                metadata={"trainer": {"epoch": state.epoch, "max_steps": state.max_steps}},
                background=True,
            )
        except BaseException:
            _remove(links)
            raise
        saved.add_done_callback(lambda _: _remove(links))

    def _finish_upload(self) -> None:
        upload, self._upload = self._upload, None
        try:
            self._checkpoints.wait()
        except StorageError:
            # The Trainer may save a step twice, in place. The second save replaces the first.
            if upload is None or _written(upload.folder) in (0, upload.written):
                raise
        if upload:
            _remove(upload.links)

    # Several processes

    @cached_property
    def _ranks(self) -> Ranks:
        if dist.is_available() and dist.is_initialized():
            from archiver.checkpoints.distributed.group import Group

            return Group(dist.group.WORLD, self._url) if dist.get_world_size() > 1 else Ranks()
        if "LOCAL_RANK" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1":
            raise self._not_connected()
        return Ranks()

    def _not_connected(self) -> UsageError:
        return UsageError(
            f"{self._url}: this job has several processes, but torch.distributed has not been "
            "started. Make the TrainingArguments before you call restore."
        )

    def _wait_for_ranks(self) -> None:
        self._ranks.gather()
        self._ranks.broadcast(None)

    def _is_first_on_machine(self, folder: Path) -> bool:
        """Whether no lower rank has this folder on this machine."""
        firsts: dict[tuple[str, Path], int] = {}
        places = self._ranks.gather((socket.gethostname(), folder.resolve()))
        return self._ranks.scatter(
            [firsts.setdefault(each, n) == n for n, each in enumerate(places)]
        )


def _local(output_dir: Any) -> Path:
    """Read the path as the Trainer does, which expands `~` but no variables."""
    if not isinstance(output_dir, str | os.PathLike) or "://" in os.fspath(output_dir):
        raise UsageError(
            f"output_dir must be a folder on a disk, not {shown(output_dir)}. Give a URL to "
            "Checkpoints instead."
        )
    root = Path(os.path.expanduser(output_dir))
    pin(str(root.absolute()))
    return root


def _disk_errors(root: Path) -> AbstractContextManager[None]:
    return storage_errors(str(root), "use the Trainer's output folder")


def _folder_of(root: Path, step: int) -> Path:
    return root / f"checkpoint-{step}"


def _written(folder: Path) -> int:
    """Return when the Trainer finished a checkpoint, or 0 if it has not."""
    with suppress(OSError):
        return (folder / _STATE).stat().st_mtime_ns
    return 0


def _metrics_at(step: int, history: list[dict[str, Any]]) -> dict[str, Any]:
    logs = (each for each in history if each.get("step") == step)
    pairs = (pair for each in logs for pair in each.items())
    return {name: value for name, value in pairs if isinstance(value, Real) and name != "step"}


def _link_tree(source: Path, target: Path) -> None:
    for each in source.iterdir():
        if each.is_dir():
            (target / each.name).mkdir()
            _link_tree(each, target / each.name)
            continue
        try:
            os.link(each.resolve(), target / each.name)
        except OSError:  # Some file systems have no hard links.
            shutil.copyfile(each, target / each.name)


@contextmanager
def _scratch(root: Path, prefix: str) -> Iterator[Path]:
    root.mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix=prefix, dir=root)).absolute()
    try:
        yield folder
    finally:
        _remove(folder)


def _sweep(root: Path, prefix: str) -> None:
    """Remove what a killed process has left."""
    for each in root.glob(f"{prefix}*"):
        _remove(each)


def _remove(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
