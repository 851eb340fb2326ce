"""ls, info and show: print what an archive holds."""

from contextlib import suppress
from typing import Annotated, Any

from typer import Option

from archiver.cli import reports, terminal
from archiver.cli.application import command
from archiver.cli.options import (
    DecryptWith,
    Dump,
    Json,
    Keys,
    Path,
    SignedBy,
    StorageSettings,
    TrustAll,
    Trusted,
    TrustProfiles,
)
from archiver.cli.values import opened, storage_options_of, trusted_of
from archiver.container.encryption.keys import identities
from archiver.errors import ArchiveError, ArchiveNotFoundError
from archiver.inspection.finding import find
from archiver.pickling.load.contents import Contents
from archiver.storage import StorageOptions
from archiver.tree.distributed import may_hold_shards, shards_under
from archiver.tree.node import Node, dumps_of


@command("ls", "checkpoint.zip", "s3://bucket/run model --depth 1")
def _ls(
    path: Path,
    keys: Keys = None,
    depth: Annotated[int, Option(min=0, metavar="N", help="How many levels to show.")] = 4,
    everything: Annotated[
        bool, Option("--all", "-a", help="Do not shorten long lists, or hide a module's settings.")
    ] = False,
    dump: Annotated[
        int | None,
        Option(
            min=0, metavar="N", help="List only this object, from 0, if the archive holds several."
        ),
    ] = None,
    signed_by: SignedBy = None,
    decrypt_with: DecryptWith = None,
    storage: StorageSettings = None,
    as_json: Json = False,
) -> None:
    """List what an archive holds, with types, shapes and sizes.

    For a folder of checkpoints, it lists the steps.
    """
    from archiver.inspection.tree import tree_of

    options, own = storage_options_of(storage), identities(decrypt_with or None)
    try:
        archive = opened(path, options, signed_by, own)
    except ArchiveNotFoundError:
        from archiver.checkpoints.steps import describe_steps

        if keys or not (steps := describe_steps(path, options, own)):
            raise
        if signed_by:
            _check_signers(path, steps, options, signed_by)
        shards = _shards_of_latest(path, steps, options, own)
        terminal.report({"steps": steps, "shards": shards}, as_json, reports.checkpoints)
        return
    with archive as contents:
        is_one = keys or dump is not None
        roots = [find(contents, keys or (), dump or 0)] if is_one else [*dumps_of(contents)]
        trees = [tree_of(root, depth, fold=not (everything or as_json)) for root in roots]
        shards = shards_under([root for root in roots if isinstance(root, Node)])
    terminal.report({"dumps": trees, "shards": shards}, as_json, reports.listing)


def _check_signers(path: str, steps: list[Any], options: StorageOptions, keys: list[str]) -> None:
    from archiver.checkpoints import Checkpoints

    run = Checkpoints(path, storage_options=options)
    for step in steps:
        Contents(run.path(step["step"]), options, keys).close()


def _shards_of_latest(path: str, steps: list[Any], options: StorageOptions, keys: Any) -> list[Any]:
    """Only the latest step is opened, so that a long run is still quick to list."""
    from archiver.checkpoints import Checkpoints

    for number in (step["step"] for step in steps if step["latest"]):
        step = Checkpoints(path, storage_options=options).path(number)
        with suppress(ArchiveError), opened(step, options, None, keys) as contents:
            return shards_under([*dumps_of(contents)]) if may_hold_shards(contents) else []
    return []


@command("info", "model.zip", "model.zip --requirements > requirements.txt")
def _info(
    path: Path,
    requirements: Annotated[
        bool, Option("--requirements", help="Print only the packages that loading needs, for pip.")
    ] = False,
    signed_by: SignedBy = None,
    decrypt_with: DecryptWith = None,
    storage: StorageSettings = None,
    as_json: Json = False,
) -> None:
    """Show who wrote an archive, and what you must trust to load it."""
    from archiver.inspection.facts import facts_of

    with opened(path, storage_options_of(storage), signed_by, decrypt_with) as contents:
        if requirements:
            contents.check_unlocked()
        facts = facts_of(contents)
    if requirements:
        terminal.report(facts["requirements"], as_json, lambda pins: ([pin] for pin in pins))
    else:
        terminal.report(facts, as_json, reports.facts)


@command("show", "checkpoint.zip model head.weight", "data.zip sales --rows 20")
def _show(
    path: Path,
    keys: Keys = None,
    rows: Annotated[
        int, Option("--rows", "-n", min=0, metavar="N", help="How many rows or lines to show.")
    ] = 10,
    dump: Dump = 0,
    trust: Trusted = None,
    profiles: TrustProfiles = None,
    trust_all: TrustAll = False,
    signed_by: SignedBy = None,
    decrypt_with: DecryptWith = None,
    storage: StorageSettings = None,
    as_json: Json = False,
) -> None:
    """Print a value, a table's first rows, or an array's statistics.

    For a file in a saved folder, it prints the first lines.
    """
    from archiver.inspection.summary import summary_of

    with opened(path, storage_options_of(storage), signed_by, decrypt_with) as contents:
        value = find(contents, keys or (), dump, trusted_of(trust, profiles, trust_all))
        found = summary_of(value, rows, terminal.shows_progress())
    terminal.report(found, as_json, reports.summary)
