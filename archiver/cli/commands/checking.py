"""verify and diff: their exit status is the answer."""

import sys
from contextlib import closing
from typing import Annotated

from typer import Argument, Option

from archiver.cli import reports, terminal
from archiver.cli.application import command
from archiver.cli.failures import CHECK_FAILED, explain
from archiver.cli.options import Json, Path, StorageSettings, storage_options_of
from archiver.errors import CorruptArchiveError, SignatureError
from archiver.pickling.load.contents import Contents
from archiver.storage import options_by_path


@command("verify", "checkpoint.zip", "model.zip --signed-by alice.pub")
def _verify(
    path: Path,
    signed_by: Annotated[
        list[str] | None,
        Option(metavar="KEY", help="Demand this public key's signature. Of several, any one."),
    ] = None,
    storage: StorageSettings = None,
    as_json: Json = False,
) -> None:
    """Check every digest, and name what is damaged."""
    from archiver.inspection import damage

    try:
        with closing(Contents(path, storage_options_of(storage), signed_by or None)) as contents:
            found = damage.check(contents, terminal.shows_progress())
    except SignatureError as error:
        found = damage.refused(path, storage_options_of(storage), explain(error))
    except CorruptArchiveError as error:
        found = damage.unreadable(path, storage_options_of(storage), explain(error))
    terminal.report(found, as_json, reports.damage)
    sys.exit(0 if found["ok"] else CHECK_FAILED)


@command("diff", "step-100.zip step-200.zip")
def _diff(
    old: Annotated[str, Argument(metavar="A", help="An archive, or a pickle.")],
    new: Annotated[str, Argument(metavar="B", help="What to compare it with.")],
    storage: StorageSettings = None,
    as_json: Json = False,
) -> None:
    """List the entries that were added, removed or changed from A to B."""
    from archiver.inspection.differences import differences

    for_old, for_new = options_by_path([old, new], storage_options_of(storage))
    with closing(Contents(old, for_old)) as before, closing(Contents(new, for_new)) as after:
        changes = differences(before, after, terminal.shows_progress())
    terminal.report({"same": not changes, "changes": changes}, as_json, reports.changes)
    sys.exit(CHECK_FAILED if changes else 0)
