"""Make Lightning write and read its checkpoints as archives."""

from __future__ import annotations

import inspect
import os
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import wraps
from pathlib import Path
from typing import Any, TypeVar

from archiver import api
from archiver.container.encryption.envelope import audience
from archiver.container.encryption.keys import DecryptWith, EncryptTo, identities
from archiver.container.files.removal import remove_archive
from archiver.container.signing.keys import SignedBy, SignWith, private_key, public_keys
from archiver.errors import MissingLibraryError, SignatureError, UsageError, storage_errors
from archiver.pickling.load.trust import Trusted, listed
from archiver.pickling.save import planner
from archiver.pickling.save.options import DumpOptions
from archiver.storage import StorageOptions, locate, pin
from archiver.storage.base import Location

try:
    import torch
    from lightning.fabric.utilities.data import AttributeDict
    from lightning.pytorch import strategies
    from lightning.pytorch.core.saving import _load_state
    from lightning.pytorch.plugins.io import CheckpointIO
    from lightning.pytorch.utilities.migration.utils import _pl_migrate_checkpoint
except ModuleNotFoundError as error:
    raise MissingLibraryError(
        f"{__name__} needs Lightning ({error}). Install object-archiver[lightning]."
    ) from error

__all__ = ["ArchiverIO", "load_module"]

_Module = TypeVar("_Module")
_Path = str | os.PathLike[str]
_SHARDED_MARK = "meta.pt"
"""The file by which Lightning knows a folder of shards."""


class ArchiverIO(CheckpointIO):
    """A plugin that makes Lightning's `Trainer` save each checkpoint as an archive.

    Pass it in `plugins=`. Checkpoints that `torch.save` wrote earlier still load.

    Args:
        trusted: The classes and functions that a checkpoint may use, as in `archiver.load`.
        compression: As in `archiver.dump`.
        sign_with: A private key that signs every checkpoint.
        encrypt_to: The public keys to which every checkpoint is encrypted.
        signed_by: Public keys. Only checkpoints that one of them has signed are loaded.
        decrypt_with: A private key for encrypted checkpoints.
        durable: As in `archiver.dump`.
        storage_options: Options for the back end of a URL.

    Raises:
        UsageError: An argument is not valid.
    """

    def __init__(
        self,
        *,
        trusted: Trusted = (),
        compression: str | None = None,
        sign_with: SignWith = None,
        encrypt_to: EncryptTo = None,
        signed_by: SignedBy = None,
        decrypt_with: DecryptWith = None,
        durable: bool = True,
        storage_options: StorageOptions = None,
    ) -> None:
        super().__init__()
        self._trusted, self._signed_by = listed(trusted), public_keys(signed_by)
        self._decrypt_with = identities(decrypt_with)
        self._options = DumpOptions(
            compression=compression,
            key=private_key(sign_with),
            audience=audience(encrypt_to),
            durable=durable,
            storage_options=storage_options,
        )

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: _Path, storage_options: Any = None
    ) -> None:
        """Save a checkpoint as an archive. Lightning calls this.

        Args:
            checkpoint: The state of the trainer.
            path: A path or a URL.
            storage_options: If given, these replace the options of the constructor.

        Raises:
            UnpicklableError: A part of the checkpoint cannot be saved.
            StorageError: The disk or the server failed.
        """
        _pin_working_folder()
        storage_options = storage_options or self._options.storage_options
        planner.dump(checkpoint, path, replace(self._options, storage_options=storage_options))

    def load_checkpoint(
        self, path: _Path, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        """Load a checkpoint. Lightning calls this.

        Args:
            path: A path or a URL.
            map_location: The device for the tensors. With None or a function, it is the CPU.
            weights_only: Ignored. Only the constructor's `trusted` grants trust.

        Returns:
            The state of the trainer.

        Raises:
            UntrustedError: The checkpoint needs names that are not in `trusted`.
            ArchiveError: Any other error that `archiver.load` raises.
        """
        _pin_working_folder()
        device = "cpu" if map_location is None or callable(map_location) else map_location
        # AttributeDict holds hyperparameters, and is a dict with no code of its own to run.
        trusted = self._trusted is True or [*self._trusted, AttributeDict]
        options = self._options.storage_options
        return api.load(
            path,
            trusted=trusted,
            device=device,
            signed_by=self._signed_by,
            decrypt_with=self._decrypt_with,
            storage_options=options,
        )

    def remove_checkpoint(self, path: _Path) -> None:
        """Delete a checkpoint. Lightning calls this. Other files in its folder stay.

        Args:
            path: A path or a URL.

        Raises:
            StorageError: The disk or the server failed.
        """
        if os.path.islink(path):  # `save_last="link"` makes one.
            os.unlink(path)
            return
        _pin_working_folder()
        location = locate(path, self._options.storage_options, durable=self._options.durable)
        with storage_errors(location.url, "remove the checkpoint"):
            remove_archive(location)
            _remove_shards(location)

    def _must_read(self, path: Path) -> bool:
        """Whether a checkpoint is one that Lightning cannot read, or must not read unchecked."""
        is_sharded = (path / _SHARDED_MARK).is_file()
        if is_sharded and self._signed_by:
            raise SignatureError(
                f"{path}: Lightning wrote this folder of shards by itself, so it is not signed. "
                "Make the strategy save full checkpoints, or leave out signed_by=."
            )
        if is_sharded or self._signed_by:
            return not is_sharded
        _pin_working_folder()
        with api.open(path) as archive:
            return archive.version is not None


def _remove_shards(location: Location) -> None:
    """Remove a folder that a strategy wrote by itself, in torch's format. A user's files stay."""
    storage, path = location
    if _SHARDED_MARK in (names := storage.entries(path)):
        shards = [name for name in names if name.endswith((".distcp", ".metadata"))]
        for name in (_SHARDED_MARK, *shards):
            storage.delete(location.child(name))
        storage.remove_folder(path)


def _plugin_of(strategy: Any) -> ArchiverIO | None:
    plugin = strategy.checkpoint_io
    plugin = getattr(plugin, "checkpoint_io", plugin)  # It may be in an `AsyncCheckpointIO`.
    return plugin if isinstance(plugin, ArchiverIO) else None


def _refusing_plain_text(
    save: Callable[..., Any], skips_plugin: Callable[[Any], bool], remedy: str
) -> Callable[..., Any]:
    """Wrap the `save_checkpoint` of a strategy that may write by itself, and so not encrypt."""

    @wraps(save)
    def save_checkpoint(strategy: Any, *args: Any, **kwargs: Any) -> Any:
        plugin = _plugin_of(strategy)
        if plugin and plugin._options.audience and skips_plugin(strategy):
            raise UsageError(
                f"{type(strategy).__name__} writes its shards without the plugin, so they would "
                f"not be encrypted. Nothing was saved. {remedy}, or leave out encrypt_to=."
            )
        return save(strategy, *args, **kwargs)

    return save_checkpoint


def _reading_archives(load: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap the `load_checkpoint` of a strategy that writes through its plugin, but reads by itself.

    There is no hook for that. If the plugin is ours, the strategy gets a copy in torch's format.
    """

    @wraps(load)
    def load_checkpoint(strategy: Any, checkpoint_path: _Path, *args: Any, **kwargs: Any) -> Any:
        if (plugin := _plugin_of(strategy)) is None:
            return load(strategy, checkpoint_path, *args, **kwargs)
        with ExitStack() as stack:
            path, copy = Path(checkpoint_path), None
            if strategy.is_global_zero and plugin._must_read(path):
                # Beside the checkpoint, since that is a place which all ranks can read.
                with storage_errors(str(path), "put a temporary copy beside the checkpoint"):
                    folder = tempfile.TemporaryDirectory(".tmp", ".archiver-", path.parent, True)
                    copy = Path(stack.enter_context(folder), "copy")
                    torch.save(plugin.load_checkpoint(path), copy)
            if (copy := strategy.broadcast(copy)) is None:
                return load(strategy, checkpoint_path, *args, **kwargs)
            # What is in the copy has passed `trusted`. Early releases have no `weights_only`.
            names = inspect.signature(load).parameters.keys() & {"weights_only"}
            checkpoint = load(strategy, copy, **dict.fromkeys(names, False))
            strategy.barrier()
            return checkpoint

    return load_checkpoint


for _name in ("FSDPStrategy", "ModelParallelStrategy"):
    if _strategy := getattr(strategies, _name, None):
        _strategy.load_checkpoint = _reading_archives(_strategy.load_checkpoint)

for _name, _skips_plugin, _remedy in (
    ("FSDPStrategy", lambda it: it._state_dict_type != "full", 'Pass state_dict_type="full"'),
    (
        "ModelParallelStrategy",
        lambda it: it._save_distributed_checkpoint,
        "Pass save_distributed_checkpoint=False",
    ),
    ("DeepSpeedStrategy", lambda it: True, "Use another strategy"),
):
    if _strategy := getattr(strategies, _name, None):
        _strategy.save_checkpoint = _refusing_plain_text(
            _strategy.save_checkpoint, _skips_plugin, _remedy
        )


def _pin_working_folder() -> None:
    """Lightning makes paths absolute, and a `$` in the part that it adds is not a variable."""
    with suppress(FileNotFoundError):
        pin(os.getcwd())


def load_module(
    cls: type[_Module],
    path: _Path,
    *,
    trusted: Trusted = (),
    strict: bool | None = None,
    signed_by: SignedBy = None,
    decrypt_with: DecryptWith = None,
    storage_options: StorageOptions = None,
    **hyperparameters: Any,
) -> _Module:
    """Build a module from a checkpoint, in place of `cls.load_from_checkpoint`.

    That method does not use plugins, so it cannot read an archive.

    Args:
        cls: A subclass of `LightningModule`.
        path: The path or URL of a checkpoint that the `Trainer` has saved.
        trusted: The classes and functions that the checkpoint may use, as in `archiver.load`.
        strict: False allows keys that only the checkpoint or only the module has.
        signed_by: Public keys, of which one must have signed the checkpoint.
        decrypt_with: A private key for an encrypted checkpoint.
        storage_options: Options for the back end of the URL.
        **hyperparameters: Values that replace the saved hyperparameters.

    Returns:
        The module, on the CPU.

    Raises:
        UsageError: The file is not a checkpoint of the `Trainer`.
        UntrustedError: The checkpoint needs names that are not in `trusted`.
        ArchiveError: Any other error that `archiver.load` raises.
    """
    plugin = ArchiverIO(
        trusted=trusted,
        signed_by=signed_by,
        decrypt_with=decrypt_with,
        storage_options=storage_options,
    )
    checkpoint = plugin.load_checkpoint(path)
    if not isinstance(checkpoint, dict) or "pytorch-lightning_version" not in checkpoint:
        url = locate(path, storage_options).url
        raise UsageError(f"{url}: this is not a Trainer's checkpoint. Read it with archiver.load.")
    checkpoint = _pl_migrate_checkpoint(checkpoint)
    module: Any = cls
    checkpoint.setdefault(module.CHECKPOINT_HYPER_PARAMS_KEY, {}).update(hyperparameters)
    return _load_state(module, checkpoint, strict=strict, **hyperparameters)
