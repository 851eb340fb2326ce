"""verify and diff: check an archive, or compare two. The exit code gives the result."""

import sys
from typing import Annotated

from typer import Argument

from archiver.cli import reports, terminal
from archiver.cli.application import command
from archiver.cli.failures import CHECK_FAILED, explain
from archiver.cli.options import DecryptWith, Json, SignedBy, StorageSettings
from archiver.cli.values import (
    STANDARD_STREAM,
    opened,
    source_of,
    storage_options_of,
)
from archiver.container.encryption.keys import identities
from archiver.errors import CorruptArchiveError, SignatureError, UsageError
from archiver.storage import options_by_path


@command("verify", "checkpoint.zip", "model.zip --signed-by alice.pub")
def _verify(
    path: Annotated[
        str, Argument(metavar="PATH", help="An archive: a path, a URL, or - for stdin.")
    ],
    signed_by: SignedBy = None,
    decrypt_with: DecryptWith = None,
    storage: StorageSettings = None,
    as_json: Json = False,
) -> None:
    """Check an archive for damage, and list what is lost.

    Every byte is read and compared with its digest. An encrypted archive can be checked without its
    key. The exit code is 1 if the archive is damaged, or lacks the signature of --signed-by.
    """
    from archiver.inspection import damage

    source, options = source_of(path), storage_options_of(storage)
    try:
        with opened(path, options, signed_by, decrypt_with) as contents:
            found = damage.check(contents, terminal.shows_progress())
    except SignatureError as error:
        found = damage.refused(source, options, explain(error))
    except CorruptArchiveError as error:
        found = damage.unreadable(source, options, explain(error))
    terminal.report(found, as_json, reports.damage)
    sys.exit(0 if found["ok"] else CHECK_FAILED)


@command("diff", "step-100.zip step-200.zip")
def _diff(
    old: Annotated[str, Argument(metavar="A", help="The old archive or file, or - for stdin.")],
    new: Annotated[str, Argument(metavar="B", help="The new archive or file, or - for stdin.")],
    signed_by: SignedBy = None,
    decrypt_with: DecryptWith = None,
    storage: StorageSettings = None,
    as_json: Json = False,
) -> None:
    """List what was added, removed or changed from A to B.

    The exit code is 1 if there is a difference.
    """
    from archiver.inspection.differences import differences

    if old == new == STANDARD_STREAM:
        raise UsageError("stdin can be read only once. Name a path for A or for B.")
    keys = signed_by, identities(decrypt_with or None)  # Ask for a passphrase only once.
    for_old, for_new = options_by_path([old, new], storage_options_of(storage))
    with opened(old, for_old, *keys) as before, opened(new, for_new, *keys) as after:
        changes = differences(before, after, terminal.shows_progress())
    terminal.report({"same": not changes, "changes": changes}, as_json, reports.changes)
    sys.exit(CHECK_FAILED if changes else 0)
