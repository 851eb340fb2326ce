"""Mutate an archive's files as a hostile writer would: with every digest made right again."""

import base64
import json
from contextlib import suppress
from zipfile import BadZipFile

import xxhash

from archiver.container.format import manifest

NONSENSE = (AttributeError, BadZipFile, LookupError, StopIteration, TypeError, ValueError)
"""What comes of changing an archive that earlier changes have broken."""


def read_manifest(files):
    try:
        record = json.loads(files[manifest.NAME])
    except (KeyError, ValueError):
        return {}
    return record if type(record) is dict else {}


def write_manifest(files, record):
    if not record:
        return
    record.pop("digest", None)
    with suppress(*NONSENSE):
        content, layout = record["content"], record["layout"]
        lists = [content["stream"], *(store["chunks"] for store in content["stores"])]
        for chunks, places in zip(lists, [layout["stream"], *layout["stores"]]):
            for chunk, (part, offset, *compressed) in zip(chunks, places):
                if not compressed:
                    data = files[layout["parts"][part][0]][offset : offset + chunk[0]]
                    chunk[1] = xxhash.xxh3_128_hexdigest(data)
    files[manifest.NAME] = manifest.seal(json.dumps(record, separators=(",", ":")).encode()[1:])


def stream_of(files):
    names = (name for name in files if name.endswith((manifest.STREAM_NAME, "file")))
    return files.get(next(names, None), b"")


def change_manifest(files, mutator, donor):
    if mutator.random() < 0.15 or not (record := read_manifest(files)):
        body = files.get(manifest.NAME, b"").partition(b",")[2]
        files[manifest.NAME] = manifest.seal(mutator.bytes(body))
        return
    mutator.json(record)
    write_manifest(files, record)


def change_stream(files, mutator, donor):
    write_stream(files, mutator.stream(stream_of(files), stream_of(donor)))


def write_stream(files, stream):
    record = read_manifest(files)
    with suppress(*NONSENSE):
        part = record["layout"]["parts"][record["layout"]["stream"][0][0]]
        files[part[0]] = stream
        record["layout"]["stream"] = record["layout"]["stream"][:1]
        record["content"]["stream"] = [[len(stream), ""]]
        part[1] = record["content"]["dumps"][-1]["stream_end"] = len(stream)
    write_manifest(files, record)


def change_record(files, mutator, donor):
    """Change a view or a store's metadata, which the manifest leaves to a codec to check."""
    record = read_manifest(files)
    with suppress(*NONSENSE):
        content, theirs = record["content"], read_manifest(donor)["content"]
        chosen = mutator.choice([*content["views"], *(s["meta"] for s in content["stores"])])
        how = mutator.random()
        if how < 0.2 and type(chosen.get("schema")) is str:
            schema = mutator.in_place(base64.b64decode(chosen["schema"]))
            chosen["schema"] = base64.b64encode(schema).decode()
        elif how > 0.85:
            given = mutator.choice([*theirs["views"], *(s["meta"] for s in theirs["stores"])])
            chosen.update([mutator.choice(list(given.items()))])
        else:
            mutator.json(chosen)
    write_manifest(files, record)


def change_chunk(files, mutator, donor):
    record = read_manifest(files)
    with suppress(*NONSENSE):
        number = mutator.randrange(len(record["layout"]["stores"]))
        chunks, places = record["content"]["stores"][number]["chunks"], record["layout"]["stores"]
        chunk, (part, offset, *stored) = mutator.choice(list(zip(chunks, places[number])))
        name = record["layout"]["parts"][part][0]
        if stored or mutator.random() < 0.9:
            files[name] = mutator.in_place(files[name], offset, (stored or chunk)[0])
        else:
            chunk[0] -= mutator.choice([1, 8, chunk[0]])
    write_manifest(files, record)
