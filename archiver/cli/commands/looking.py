"""ls, info and show: what an archive holds."""

from contextlib import closing, suppress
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
    source_of,
    storage_options_of,
    trusted_of,
)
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
    everything: Annotated[bool, Option("--all", "-a", help="Fold and hide nothing.")] = False,
    dump: Annotated[int | None, Option(min=0, metavar="N", help="Only this dump, from 0.")] = None,
    signed_by: SignedBy = None,
    decrypt_with: DecryptWith = None,
    storage: StorageSettings = None,
    as_json: Json = False,
) -> None:
    """Show the object's tree, with types, shapes, sizes and files; or a folder's checkpoints."""
    from archiver.inspection.tree import tree_of

    options, own = storage_options_of(storage), identities(decrypt_with or None)
    try:
        opened = closing(Contents(source_of(path), options, signed_by or None, own))
    except ArchiveNotFoundError:
        from archiver.checkpoints.steps import describe_steps

        if keys or not (steps := describe_steps(path, options, own)):
            raise
        if signed_by:
            _check_signers(path, steps, options, signed_by)
        shards = _shards_of_latest(path, steps, options, own)
        terminal.report({"steps": steps, **_if_any(shards)}, as_json, reports.checkpoints)
        return
    with opened as contents:
        is_one = keys or dump is not None
        roots = [find(contents, keys or (), dump or 0)] if is_one else [*dumps_of(contents)]
        trees = [tree_of(root, depth, fold=not (everything or as_json)) for root in roots]
        shards = shards_under([root for root in roots if isinstance(root, Node)])
    terminal.report({"dumps": trees, **_if_any(shards)}, as_json, reports.listing)


def _if_any(shards: list[Any]) -> dict[str, Any]:
    return {"shards": shards} if shards else {}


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
        with suppress(ArchiveError), closing(Contents(step, options, None, keys)) as contents:
            return shards_under([*dumps_of(contents)]) if may_hold_shards(contents) else []
    return []


@command("info", "model.zip", "model.zip --requirements > requirements.txt")
def _info(
    path: Path,
    requirements: Annotated[
        bool, Option("--requirements", help="Print only the pins that a recipient needs.")
    ] = False,
    signed_by: SignedBy = None,
    decrypt_with: DecryptWith = None,
    storage: StorageSettings = None,
    as_json: Json = False,
) -> None:
    """Say what an archive is, and what loading it would have to trust."""
    from archiver.inspection.facts import facts_of

    with closing(
        Contents(
            source_of(path), storage_options_of(storage), signed_by or None, decrypt_with or None
        )
    ) as contents:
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
        int, Option("--rows", "-n", min=0, metavar="N", help="Rows of a table, or lines of a file.")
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
    """Show a table's first rows, an array's statistics, the start of a file, or a value."""
    from archiver.inspection.summary import summary_of

    with closing(
        Contents(
            source_of(path), storage_options_of(storage), signed_by or None, decrypt_with or None
        )
    ) as contents:
        value = find(contents, keys or (), dump, trusted_of(trust, profiles, trust_all))
        found = summary_of(value, rows, terminal.shows_progress())
    terminal.report(found, as_json, reports.summary)
