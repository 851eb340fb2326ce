"""Metadata, signatures, `-` and mixed sources, on the commands that convert."""

import gzip
import io
import json
import os
import pickle
import subprocess
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors.numpy

import archiver
from archiver import foreign
from tests.cli.conftest import COMMAND
from tests.codecs.labelled.commands import run
from tests.helpers import MIB

TABLE = pa.table({"id": [1, 2, 3], "zip": [10, 20, 30]})


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("t.csv").write_text("id,zip\n1,10\n2,20\n3,30\n")
    run("keygen", "alice"), run("keygen", "bob")


def test_a_partitioned_table_is_imported_with_its_readme(cli):
    pq.write_to_dataset(TABLE, "orders", ["zip"])
    Path("README.md").write_text("# Orders\n")

    done = cli("import", "orders", "README.md", "mixed.zip")

    assert archiver.load("mixed.zip") == {"orders": TABLE, "README.md": b"# Orders\n"}
    assert "README.md: kept as bytes" in done.stderr


def test_files_of_no_known_format_are_kept_as_they_are():
    kept = {
        "t.md": b"N. B. this starts like a pickle",
        "empty": b"",
        "config.json": b'{\n  "layers": 2\n}\n',
        "photos.tar.gz": gzip.compress(bytes(2000)),
        "large.bin": b"\0" + np.random.default_rng(0).bytes(9 * MIB),
    }
    for name, data in {**kept, "old": pickle.dumps([1], 0)}.items():
        Path(name).write_bytes(data)

    run("import", "t.csv", "old", *kept, "a")

    assert archiver.load("a") == {"t": TABLE, "old": [1], **kept}


@pytest.mark.parametrize(
    ("name", "data"),
    [("x.pkl", b""), ("x", pickle.dumps([1])[:-1]), ("x.parquet", b"?"), ("x.csv", b'a,"b')],
)
def test_a_damaged_file_of_a_known_format_is_not_kept_as_bytes(name, data):
    Path(name).write_bytes(data)

    assert name in run("import", "t.csv", name, "a", status=2) and not os.path.exists("a")


def test_a_lone_file_of_no_known_format_gets_advice_that_helps():
    os.rename("t.csv", "t.dat")

    assert "with --from." in run("import", "t.dat", "a", status=2)
    run("import", "t.dat", "a", "--from", "csv")
    assert archiver.load("a") == TABLE


def test_text_applies_to_the_files_that_have_the_column():
    Path("u.csv").write_text("id,n\n1,2\n")

    run("import", "u.csv", "t.csv", "a", "--text", "zip")

    assert archiver.load("a")["t"]["zip"].to_pylist() == ["10", "20", "30"]
    assert "nearest: 'zip'" in run("import", "u.csv", "t.csv", "b", "--text", "zap", status=2)


def test_metadata_that_replaces_other_metadata_gets_a_note():
    for name in "xy":
        safetensors.numpy.save_file({"w": np.ones(1)}, f"{name}.safetensors", {"who": name})

    notes = run("import", "x.safetensors", "y.safetensors", "a", "--numpy", "--metadata", "v=1.10")

    assert "'who' is now 'y', not 'x'" in notes
    with archiver.open("a") as archive:
        assert archive.metadata == {"who": "y", "v": "1.10"}


@pytest.mark.parametrize("name", ["x.stream", "x"])
def test_an_arrow_stream_with_no_continuation_marker(name):
    options = pa.ipc.IpcWriteOptions(
        use_legacy_format=True, metadata_version=pa.ipc.MetadataVersion.V4
    )
    with pa.ipc.new_stream(name, TABLE.schema, options=options) as writer:
        writer.write_table(TABLE)

    assert foreign.read(name) == TABLE


@pytest.mark.parametrize(
    "command",
    [
        ["import", "t.csv", "b"],
        ["shuffle", "a", "b", "--key", "id", "--salt", "s"],
        ["cp", "a", "b"],
    ],
    ids=lambda command: command[0],
)
def test_a_new_archive_takes_metadata_and_a_signature(command):
    archiver.dump(TABLE, "a", metadata={"k": "old"})

    run(*command, "--metadata", "k=a=b", "--metadata", "n=", "--sign-with", "alice.key")

    with archiver.open("b", signed_by="alice.pub") as archive:
        assert archive.metadata == {"k": "a=b", "n": ""} and archive.load().sort_by("id") == TABLE


@pytest.mark.parametrize(
    "command",
    [
        ["export", "a", "-o", "b.csv"],
        ["shuffle", "a", "b", "--key", "id", "--salt", "s"],
        ["cp", "a", "b"],
        ["sign", "a", "--key", "bob.key"],
    ],
    ids=lambda command: command[0],
)
def test_a_command_that_reads_can_demand_a_signer(command):
    archiver.dump(TABLE, "a", sign_with="alice.key")
    before = sorted(os.listdir())

    assert "not signed by" in run(*command, "--signed-by", "bob.pub", status=2)
    assert sorted(os.listdir()) == before
    run(*command, "--signed-by", "alice.pub")


def test_a_table_stays_encrypted_from_import_to_export():
    run("import", "t.csv", "a", "--encrypt-to", "alice.pub")
    shuffle = "shuffle", "a", "b", "--key", "id", "--salt", "s", "--encrypt-to", "bob.pub"
    assert "--decrypt-with" in run(*shuffle, status=2)
    run(*shuffle, "--decrypt-with", "alice.key")

    export = "export", "b", "-o", "b.parquet", "--decrypt-with"
    assert "not encrypted to" in run(*export, "alice.key", status=2)
    run(*export, "bob.key")

    assert pq.read_table("b.parquet").sort_by("id") == TABLE
    assert "use `archiver cp`" in run("import", "t.csv", "b", "c", status=2)


@pytest.mark.parametrize("keys", [["bytes"], ["folder"], ["folder", "x"]])
def test_export_of_files_names_the_command_that_writes_them(keys):
    os.mkdir("folder"), Path("folder/x").write_bytes(b"1")
    archiver.dump({"bytes": b"1", "folder": archiver.Folder("folder")}, "a")

    assert "`archiver extract`" in run("export", "a", *keys, "-o", "b", status=2)
    run("extract", "a", *keys, "-o", "b")
    assert [file.read_bytes() for file in Path("b").iterdir()] == [b"1"]


def test_show_spells_nested_values_that_python_has_no_type_for():
    far = pa.timestamp("us", "UTC")
    columns = {
        "struct": pa.array([{"at": 2**62}], pa.struct([("at", far)])),
        "map": pa.array([[(b"\xff", [1])]], pa.map_(pa.binary(), pa.list_(pa.time64("ns")))),
        "date": pa.array([2**31 - 1], pa.date32()),
    }
    pq.write_table(pa.table(columns), "t.parquet")
    run("import", "t.parquet", "a")

    assert json.loads(run("show", "a", "--json"))["rows"] == [
        [{"at": "148108-07-06 14:00:27.387904Z"}, [["ff", ["00:00:00.000000001"]]], "5881580-07-11"]
    ]


def test_the_signing_key_is_not_imported():
    command = "import", "t.csv", "./alice.key", "a", "--sign-with", "alice.key"

    assert "private key" in run(*command, status=2) and not os.path.exists("a")


@pytest.mark.parametrize("settings", [["k"], ["=v"], ["k=1", "k=2"]])
def test_malformed_metadata_is_refused(settings):
    flags = [f"--metadata={setting}" for setting in settings]

    assert "--metadata" in run("import", "t.csv", "a", *flags, status=2)


def test_a_table_passes_through_a_pipeline(cli):
    steps = [
        "import - - --from csv --sign-with alice.key",
        "cp - - --compression zstd",
        "shuffle - - --key id --salt s --signed-by alice.pub",
        "export - -o - --to parquet",
    ]
    line = " | ".join(["cat t.csv", *(f"{COMMAND} {step}" for step in steps), "cat"])

    done = subprocess.run(line, shell=True, env=cli.env, capture_output=True, check=True)

    assert not done.stderr and pq.read_table(io.BytesIO(done.stdout)).sort_by("id") == TABLE


def test_a_table_goes_to_stdout_as_csv(cli):
    archiver.dump(TABLE, "a")

    assert cli("export", "a", "-o", "-").stdout == '"id","zip"\n1,10\n2,20\n3,30\n'
