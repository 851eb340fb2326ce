"""Seeds, changes and uses for the parts that have a parser or a record of their own."""

import io
import json
import pickle
import struct
from contextlib import suppress
from itertools import islice

import numpy as np

import archiver
from archiver import foreign
from fuzz import commands, forging, memory, seeds
from fuzz.touching import touch

_MOST_ITEMS = 1 << 16
_INDEX = "model.safetensors.index.json"
_MODELS = """DecisionTreeClassifier HistGradientBoostingClassifier SVC KNeighborsClassifier
    LogisticRegression OneHotEncoder TfidfVectorizer"""


def _with_kind(kind):
    return [files for files in seeds.stores() if b'"%s"' % kind in files["manifest.json"]]


# A Folder's index


def folder_seeds():
    return _with_kind(b"files")


def change_index(files, mutator, donor):
    """Change a page or the table of contents as JSON, and move it to the end of its part."""
    record = forging.read_manifest(files)
    with suppress(*forging.NONSENSE):
        store, places = record["content"]["stores"][0], record["layout"]["stores"][0]
        number = mutator.randrange(store["meta"]["data_chunks"], len(places))
        chunk, place = store["chunks"][number], places[number]
        part = record["layout"]["parts"][place[0]]
        page = json.loads(files[part[0]][place[1] :][: chunk[0]])
        mutator.json(page)
        place[1], chunk[0] = len(files[part[0]]), len(data := json.dumps(page).encode())
        files[part[0]] += data
        part[1] = len(files[part[0]])
    forging.write_manifest(files, record)


def use_folder(files):
    with commands.on_disk(files) as path:
        for arguments in (["ls", "--all"], ["show", "a"], ["extract", "-o", f"{path}.out"]):
            with suppress(archiver.ArchiveError):
                commands.run(arguments[0], path, *arguments[1:])
        assert {each.name for each in path.parent.iterdir()} <= {"in", "in.out"}
        touch(archiver.load(path))


# safetensors


def _safetensors(**arrays):
    header, data = {"__metadata__": {"format": "pt"}}, b""
    for name, (dtype, array) in arrays.items():
        offsets = [len(data), len(data := data + array.tobytes())]
        header[name] = {"dtype": dtype, "shape": list(array.shape), "data_offsets": offsets}
    return _joined(header, data)


def _joined(header, data):
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


def safetensors_seeds():
    first = _safetensors(a=("F32", np.ones((2, 3), "f4")), b=("BF16", np.ones(2, "u2")))
    second = _safetensors(c=("BOOL", np.ones((), bool)), d=("I64", np.ones((0, 2), "i8")))
    places = dict(zip("abcd", ["1.safetensors"] * 2 + ["2.safetensors"] * 2))
    index = json.dumps({"metadata": {"total_size": 29}, "weight_map": places}).encode()
    sharded = {_INDEX: index, "1.safetensors": first, "2.safetensors": second}
    return [{"file": first}, {"file": second}, sharded]


def change_safetensors(files, mutator, donor):
    with suppress(*forging.NONSENSE, struct.error):
        data = files[name := mutator.choice(sorted(files))]
        if mutator.random() < 0.15:
            files[name] = mutator.bytes(data)
        elif name == _INDEX:
            mutator.json(index := json.loads(data))
            files[name] = json.dumps(index).encode()
        else:
            end = 8 + struct.unpack_from("<Q", data)[0]
            mutator.json(header := json.loads(data[8:end]))
            files[name] = _joined(header, data[end:])


def use_safetensors(files):
    with commands.on_disk(files) as path:
        path = path / _INDEX if _INDEX in files else path
        for use in (lambda: commands.run("ls", path), lambda: foreign.read(path)):
            with suppress(archiver.ArchiveError):
                use()
        _read_parts(path)
        touch(archiver.load(path))


# Lazy arrays and load_into


def array_seeds():
    kinds = (b"numpy", b"torch", b"torch-boxes", b"blocks")
    return [*(files for kind in kinds for files in _with_kind(kind)), *seeds.other_files()]


def use_arrays(files):
    with commands.on_disk(files) as path:
        _read_parts(path)


def _read_parts(path):
    with archiver.open(path) as archive:
        tree = archive.lazy()
    members = enumerate(tree) if type(tree) in (list, tuple) else [(None, tree)]
    for key, array in islice(tree.items() if isinstance(tree, dict) else members, 4):
        if isinstance(array, archiver.LazyArray):
            for index in (..., 0, slice(None, None, -2), [0, -1], (..., 0)):
                with suppress(archiver.ArchiveError, IndexError):
                    touch(array[index])
            if max(np.prod(array.shape, dtype=object), *array.shape, 0) <= _MOST_ITEMS:
                with suppress(archiver.ArchiveError):
                    archiver.load_into(np.empty(array.shape[:32], "f8"), path, select=key)
    with suppress(archiver.ArchiveError):
        archiver.load_into({"a": np.empty((2, 3), "f4")}, path, strict=False)


# The statistics of frames


def frame_seeds():
    return [files for files in _with_kind(b"frame") if b'"statistics"' in files["manifest.json"]]


def change_statistics(files, mutator, donor):
    record = forging.read_manifest(files)
    with suppress(*forging.NONSENSE):
        partitions = mutator.choice(record["content"]["stores"])["meta"]["partitions"]
        mutator.json(mutator.choice(partitions)["statistics"])
    forging.write_manifest(files, record)


def use_filters(files):
    import pyarrow.compute as pc

    with memory.opened(files) as archive:
        for name in archive.scan().schema.names[:2]:
            comparisons = [[(name, ">", 1)], [(name, "in", ["a"])], [(name, "!=", 0.5)]]
            for filters in (*comparisons, pc.field(name).is_null()):
                with suppress(archiver.ArchiveError):
                    for batch in islice(archive.scan(filters=filters), 40):
                        batch.validate(full=True)


# Trust profiles


def profile_seeds():
    from omegaconf import OmegaConf

    from tests.pickling.profiles.models import fitted

    config = OmegaConf.create({"a": [1, {"b": "${c}"}], "c": 0.5})
    objects = [config, *(fitted(name).model for name in _MODELS.split())]
    archives = [memory.unzipped(archiver.dumps(obj)) for obj in objects]
    return [*archives, *({"file": pickle.dumps(obj)} for obj in objects)]


def use_profiles(files):
    """A model may refuse to predict, but must not crash."""
    from tests.pickling.profiles.models import X, predictions

    opened = archiver.open(io.BytesIO(files["file"])) if "file" in files else memory.opened(files)
    with opened as archive:
        model = archive.load(trusted=[archiver.profiles.sklearn, archiver.profiles.omegaconf])
    with suppress(Exception):
        for predict in predictions(model, X[:4]) if "sklearn" in type(model).__module__ else ():
            predict()
