"""Archives as the storage of `torch.distributed.checkpoint`.

Each rank writes its own parts, and one manifest commits them all. The result is an ordinary
archive of the nested state dict, with whole tensors.
"""

from archiver.errors import MissingLibraryError

try:
    from archiver.checkpoints.distributed.reader import Reader
    from archiver.checkpoints.distributed.writer import Writer
except ModuleNotFoundError as error:
    raise MissingLibraryError(
        f"{__name__} needs torch ({error}). Install object-archiver[torch]."
    ) from error

__all__ = ["Reader", "Writer"]
