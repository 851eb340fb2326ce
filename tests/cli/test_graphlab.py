"""The commands on GraphLab's files. pandas cannot be imported."""

import os
import shutil
from pathlib import Path
from random import Random

import pytest

import archiver
from archiver.foreign.graphlab import Image
from tests.cli.test_converting import peak_mib
from tests.foreign.graphlab import writer
from tests.foreign.graphlab.samples import FOLDER, copied, expected, imported, tagged
from tests.helpers import MIB


def test_old_files_are_listed_and_shown_as_they_are(cli):
    graph = FOLDER / "sf21_graph"

    listing = cli("ls", graph).stdout
    info = cli.json("info", FOLDER / "sf21_several_dumps")
    shown = cli.json("show", FOLDER / "tc64_frame_50k")
    edges = cli.json("show", graph, "graph", "edges")

    assert "graphlab.Graph" in listing and "pandas.DataFrame [30, 3]" in listing
    assert (info["format"], info["dumps"], info["untrusted"]) == ("GraphLab archive", 6, [])
    assert (shown["shape"], shown["rows"][1]) == ([50000, 5], [5494, 1, "larch", "k5493/y", 1.0])
    assert edges["rows"][0] == ["cedar6", "larch11", 0.04]


def test_import_keeps_every_dump_and_gives_tables_that_scan(cli):
    old = FOLDER / "sf21_several_dumps"

    cli("import", old, "new")
    cli("diff", old, "new")
    cli("import", old, FOLDER / "tc64_frame", "both.zip")

    with archiver.Unpickler("new") as unpickler:
        assert tagged(list(unpickler)) == expected("sf21_several_dumps")
    assert tagged(archiver.load("both.zip", select=old.name)) == expected("sf21_several_dumps")
    with archiver.open("both.zip") as archive:
        row = archive.scan("tc64_frame", columns=["id", "counts"]).read_all().to_pylist()[0]
    assert row == {"id": 36, "counts": '{"ember": 6, "heath": 3}'}


@pytest.mark.parametrize("name", ["sf21_graph", "tc64_assembled_model"])
def test_diff_finds_an_import_equal_to_its_source(name, cli):
    imported(FOLDER / name, "new")

    cli("diff", FOLDER / name, "new")


def test_diff_finds_a_changed_model_and_a_changed_column(cli):
    old = copied("tc64_assembled_model", cli.folder)
    imported(old, "new")
    (next(old.glob("aade*")) / "more").write_bytes(b"")
    index = next(old.glob("027d*/*.frame_idx"))
    index.write_text(index.read_text().replace("sidx:0", "sidx:1"))

    changes = cli("diff", old, "new", status=1).stdout.splitlines()

    assert len(changes) == 3 and "['model']" in changes[0] and changes[1].endswith(" x")


@pytest.mark.skipif(not os.path.exists("/proc/self/status"), reason="reads Linux's /proc")
def test_frame_larger_than_the_budget_is_streamed(cli):
    random, count, rows = Random(0), 100, 8
    image = Image(512, 512, 1, "raw", bytes(MIB // 4))
    columns = {
        "n": (writer.INT, list(range(rows))),
        "image": (writer.IMAGE, [image] * rows),
        "text": (writer.STR, [f"{n}" * (MIB // 8) for n in range(rows)]),
        "dict": (writer.DICT, [{"k": "v" * (MIB // 8)}] * rows),
    }
    blocks = [[writer.block(code, values, random)] * count for code, values in columns.values()]
    types = {name: code for name, (code, _) in columns.items()}
    writer.write_blocks(Path("old"), types, [blocks], random)

    assert peak_mib(cli, "import", "old", "new", "--compression", "zstd") < 300

    with archiver.open("new") as archive:
        assert archive.outline().nbytes > 400 * MIB
        (last,) = archive.scan(rows=slice(count * rows - 1, None)).read_all().to_pylist()
    assert (last["n"], last["image"], last["text"]) == (7, vars(image), columns["text"][1][-1])
    os.remove("old/m_0.0000")


def test_an_old_archive_is_replaced_only_with_force(cli):
    shutil.copytree(FOLDER / "sf21_several_dumps", "old")

    assert "Pass --force" in cli.error("import", "old", "old")
    cli("import", "old", "old", "--force")

    with archiver.Unpickler("old") as unpickler:
        assert tagged(list(unpickler)) == expected("sf21_several_dumps")
    assert not os.path.exists("old/pickle_archive")


def test_the_advice_about_old_bytecode_fits_the_command(cli):
    function = b"csframe._cloudpickle\n_make_skel_func\n(tR"
    writer.write_archive(Path("old"), b"(S'f'\n" + function + b"S'data'\n(I1\nld.")

    assert "use select= in Python" in cli.error("import", "old", "new")
    assert "name the key of the data" in cli.error("show", "old", "f")
    assert cli("show", "old", "data").stdout == "[1]\n"
