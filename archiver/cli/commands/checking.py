"""verify and diff: their exit status is the answer."""

import sys
from contextlib import closing
from typing import Annotated

from typer import Argument

from archiver.cli import reports, terminal
from archiver.cli.application import command
from archiver.cli.failures import CHECK_FAILED, explain
from archiver.cli.options import (
    STANDARD_STREAM,
    DecryptWith,
    Json,
    Path,
    SignedBy,
    StorageSettings,
    source_of,
    storage_options_of,
)
from archiver.container.encryption.keys import identities
from archiver.errors import CorruptArchiveError, SignatureError, UsageError
from archiver.pickling.load.contents import Contents
from archiver.storage import options_by_path


@command("verify", "checkpoint.zip", "model.zip --signed-by alice.pub")
def _verify(
    path: Path,
    signed_by: SignedBy = None,
    decrypt_with: DecryptWith = None,
    storage: StorageSettings = None,
    as_json: Json = False,
) -> None:
    """Check every digest, and name what is damaged. An encrypted archive needs no key."""
    from archiver.inspection import damage

    source, options = source_of(path), storage_options_of(storage)
    try:
        with closing(
            Contents(source, options, signed_by or None, decrypt_with or None)
        ) as contents:
            found = damage.check(contents, terminal.shows_progress())
    except SignatureError as error:
        found = damage.refused(source, options, explain(error))
    except CorruptArchiveError as error:
        found = damage.unreadable(source, options, explain(error))
    terminal.report(found, as_json, reports.damage)
    sys.exit(0 if found["ok"] else CHECK_FAILED)


@command("diff", "step-100.zip step-200.zip")
def _diff(
    old: Annotated[str, Argument(metavar="A", help="An archive, or a pickle. - is stdin.")],
    new: Annotated[str, Argument(metavar="B", help="What to compare it with.")],
    signed_by: SignedBy = None,
    decrypt_with: DecryptWith = None,
    storage: StorageSettings = None,
    as_json: Json = False,
) -> None:
    """List the entries and files that were added, removed or changed from A to B."""
    from archiver.inspection.differences import differences

    if old == new == STANDARD_STREAM:
        raise UsageError("stdin can be read only once. Name a path for A or for B.")
    keys = signed_by or None, identities(decrypt_with or None)
    for_old, for_new = options_by_path([old, new], storage_options_of(storage))
    with (
        closing(Contents(source_of(old), for_old, *keys)) as before,
        closing(Contents(source_of(new), for_new, *keys)) as after,
    ):
        changes = differences(before, after, terminal.shows_progress())
    terminal.report({"same": not changes, "changes": changes}, as_json, reports.changes)
    sys.exit(CHECK_FAILED if changes else 0)
