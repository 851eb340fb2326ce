"""What an archive is, who wrote it, and what loading it would take."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

from archiver.codecs.core import table
from archiver.container.encryption.envelope import fingerprints
from archiver.container.files.directory import DirectoryReader
from archiver.container.format.manifest import Manifest
from archiver.container.signing import signatures
from archiver.errors import MissingLibraryError
from archiver.pickling.load.contents import Contents
from archiver.pickling.load.trust import Trust, is_by_value
from archiver.pickling.parse.graph import Call, Symbol, reachable
from archiver.pickling.profiles.catalog import covering
from archiver.tree import members
from archiver.tree.distributed import shards_under
from archiver.tree.node import Node

_PACKAGE = re.compile(r"[A-Za-z0-9]([A-Za-z0-9._-]*[A-Za-z0-9])?")
_VERSION = re.compile(r"[0-9][A-Za-z0-9.!]*")


def facts_of(contents: Contents) -> dict[str, Any]:
    """The names come from the stream itself: the manifest's list could be wrong or forged."""
    if contents.is_locked:
        hidden = ("metadata", "stores", "nbytes", "compression")
        known = {key: each for key, each in _of_archive(contents).items() if key not in hidden}
        return {"path": contents.url, **known, "locked": True}
    names: set[str] = set()
    code: dict[int, dict[str, Any]] = {}
    roots = []
    for root, in_stream, persistent_ids in contents.dumps():
        roots.append(root)
        names |= in_stream | contents.names_in_stores(persistent_ids)
        if any(map(is_by_value, in_stream)):
            code |= {id(node): each for node in reachable(root) if (each := _code(node))}
    missing = Trust().missing(names)
    return {
        "path": contents.url,
        **(_of_archive(contents) if contents.manifest else _of_file(contents)),
        "dumps": len(roots),
        "shards": shards_under([Node(root, contents) for root in roots]),
        "requirements": _requirements(contents, names),
        "untrusted": [name for name in missing if not is_by_value(name)],
        "profiles": covering(missing),
        "needs_full_trust": any(map(is_by_value, missing)),
        "code": sorted(code.values(), key=lambda each: each["name"]),
    }


def _of_file(contents: Contents) -> dict[str, Any]:
    assert contents.plain is not None
    return {"format": contents.plain.format, "nbytes": contents.plain.size()}


def _of_archive(contents: Contents) -> dict[str, Any]:
    reader = contents.require_stored("be described")
    manifest, content = reader.manifest, reader.manifest.content
    stores = [manifest.stream, *manifest.stores]
    methods = {chunk.compression for store in stores for chunk in store.chunks}
    return {
        "format": manifest.version,
        "container": "directory" if isinstance(reader.container, DirectoryReader) else "zip",
        "created": content.created or None,
        "writer": {**content.writer, **dict(content.packages.values())},
        "metadata": content.metadata,
        "stores": len(manifest.stores),
        "nbytes": sum(store.nbytes for store in stores),
        "stored_nbytes": sum(store.stored_nbytes for store in stores),
        "compression": sorted({method.partition("-")[0] for method in methods if method}),
        "digests": manifest.codec.algorithm,
        "signers": _signers(manifest),
        "recipients": fingerprints(manifest),
    }


def _signers(manifest: Manifest) -> list[dict[str, Any]]:
    """Validity is of the manifest alone, and None where signatures cannot be checked."""
    try:
        valid = signatures.signers(manifest)
    except MissingLibraryError:
        valid = None
    return [
        {
            "fingerprint": key.fingerprint,
            "key": key.text,
            "valid": None if valid is None else key in valid,
        }
        for key in dict(signatures.claims(manifest))
    ]


def _requirements(contents: Contents, names: Iterable[str]) -> list[str]:
    """Return lines for pip. What is not a plain name or version could be an option, or a URL."""
    versions = dict(contents.manifest.content.packages.values()) if contents.manifest else {}
    for name in names:  # An import writes tensors with no torch at hand.
        library = table.ALLOWED.get(name, "").partition(".")[0]
        if library in ("numpy", "torch"):
            versions.setdefault(library, "")
    lines = []
    for package, version in sorted(versions.items()):
        public = version.partition("+")[0]  # No index serves a local build such as 2.4.0+cpu.
        if _PACKAGE.fullmatch(package) and not package.endswith((".whl", ".zip", ".gz", ".tar")):
            lines.append(f"{package}=={public}" if _VERSION.fullmatch(public) else package)
    return lines


def _code(node: Any) -> dict[str, Any] | None:
    """Describe a function or a class that cloudpickle saved by value."""
    if (
        type(node) is Symbol
        and node.definition
        and is_by_value(maker := node.definition.name or "")
    ):
        if maker.endswith(("._make_skeleton_class", "._make_skeleton_enum")):
            name = node.name or _first_text(node.definition.args)
            return {"kind": "class", "name": name, "globals": [], "closure": []}
    elif type(node) is Call and is_by_value(name := node.name or "") and "._make_function" in name:
        return _function(node)
    return None


def _first_text(values: Iterable[Any]) -> str:
    return next((value for value in values if type(value) is str), "?")


def _function(node: Call) -> dict[str, Any]:
    slots: dict[Any, Any] = {}
    for _, state in node.states:
        if type(state) is tuple and len(state) == 2 and type(state[1]) is dict:
            slots = state[1]
    entries = members.entries_of(slots.get("__globals__")) or ()
    captured = {key: value for key, value in entries if type(key) is str}
    name = _first_text([slots.get("__qualname__"), *node.args])
    # A code object's last two arguments name its free variables and its cells.
    code = node.args[0].args if node.args and type(node.args[0]) is Call else ()
    free = code[-2] if len(code) > 2 and type(code[-2]) is tuple else ()
    return {
        "kind": "function",
        "name": f"{_first_text([slots.get('__module__')])}.{name}",
        "globals": [
            {"name": key, "type": _captured_type(value)} for key, value in sorted(captured.items())
        ],
        "closure": [each for each in free if type(each) is str],
    }


def _captured_type(node: Any) -> str:
    if type(node) is Call and (node.name or "").endswith(".subimport"):
        return f"module {_first_text(node.args)}"
    return (node.name if type(node) is Symbol else None) or members.type_name(node)
