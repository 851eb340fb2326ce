"""gc: remove the files that interrupted writes left behind."""

from typing import Annotated

from typer import Option

from archiver.cli import reports, terminal
from archiver.cli.application import command
from archiver.cli.options import ArchivePath, Json, StorageSettings
from archiver.cli.values import (
    seconds_of,
    storage_options_of,
)


@command("gc", "s3://bucket/run --dry-run", "run/ --older-than 2h")
def _gc(
    path: ArchivePath,
    older_than: Annotated[
        str,
        Option(
            metavar="AGE",
            help="Remove only what is older than this, such as 30m, 12h or 7d. Choose an age "
            "that is longer than any dump takes.",
        ),
    ] = "1d",
    dry_run: Annotated[
        bool, Option("--dry-run", help="List the leftovers, but do not remove them.")
    ] = False,
    storage: StorageSettings = None,
    as_json: Json = False,
) -> None:
    """Remove the files and uploads that interrupted writes left behind."""
    from archiver.container.files import leftovers

    seconds = seconds_of(older_than, "--older-than")
    options = storage_options_of(storage)
    collected = leftovers.collect(path, seconds, dry_run=dry_run, storage_options=options)
    found = [each._asdict() for each in collected]
    terminal.report({"dry_run": dry_run, "leftovers": found}, as_json, reports.garbage)
