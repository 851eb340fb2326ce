"""Inputs on which a command could lose, change or give away data without a word."""

import os

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import archiver
from archiver import foreign


def test_an_export_keeps_a_range_index(cli):
    frame = pd.DataFrame({"v": [1, 2]}, index=pd.RangeIndex(2020, 2022, name="year"))
    archiver.dump(frame, "a.zip")
    cli("export", "a.zip", "-o", "stored.csv")
    foreign.write(frame, "live.csv")

    for name in ("stored.csv", "live.csv"):
        assert foreign.read(name).to_pydict() == {"v": [1, 2], "year": [2020, 2021]}


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("x.csv", 'choices,kg\n"1,2",1.250\n"3,4",2.500\n', "decimal="),
        ("x.tsv", 'id\ttext\n1\t"Hello" she said\n2\tok\n', "line 2 has a quote"),
        ("x.csv", "name,city\nr1,Ann,Rome\nr2,Bob,Oslo\n", "header="),
    ],
)
def test_doubtful_text_is_not_changed(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)

    with pytest.raises(archiver.ArchiveError, match=message):
        foreign.read(tmp_path / name)


def test_gc_keeps_the_parts_of_an_archive_that_lost_its_manifest(cli):
    archiver.dump(np.arange(10**5), "a")
    os.rename("a/manifest.json", "aside")

    assert "nothing was removed" in cli.error("gc", "a", "--older-than", "0")
    os.rename("aside", "a/manifest.json")
    cli("verify", "a")


def test_a_code_does_not_become_infinity(tmp_path):
    (tmp_path / "x.csv").write_text("id,code\n1,12E345\n2,13E999\n")

    assert foreign.read(tmp_path / "x.csv")["code"].to_pylist() == ["12E345", "13E999"]


def test_diff_sees_a_schema_change(cli):
    for unit in ("m", "km"):
        archiver.dump(pa.table({"a": [1]}, metadata={"unit": unit}), f"{unit}.zip")

    cli("diff", "m.zip", "km.zip", status=1)


@pytest.mark.parametrize("endpoint", ["http://u:SEKRET@127.0.0.1:99999", "u:SEKRET@127.0.0.1:9"])
def test_a_malformed_endpoint_shows_no_password(cli, endpoint):
    env = {"AWS_ENDPOINT_URL": endpoint, "AWS_EC2_METADATA_DISABLED": "true"}
    env |= {"AWS_ACCESS_KEY_ID": "k", "AWS_SECRET_ACCESS_KEY": "s"}

    assert "SEKRET" not in cli.error("ls", "s3://bucket/key", env=env)
