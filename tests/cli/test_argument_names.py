"""A message names the argument in Python, and the flag in the command."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pyarrow as pa
import pytest

import archiver
from archiver import foreign
from archiver.errors import ConversionWarning, UsageError
from tests.codecs.labelled.commands import run

pytestmark = pytest.mark.quick

# Each case has the file's bytes, what Python says, and what the command says.
ERRORS = {
    "short row": (b"a,b\n1,2\n3\n4,5\n", "pass pad=True to", "pass --pad to"),
    "long row": (
        b"a,b\n1,2\n3,4\n5,6,7\n",
        "check delimiter= and header=.",
        "check --delimiter and --header.",
    ),
    "stray quote": (b'a,b\n1,"x\n2,y\n', "pass bare_quotes=True.", "pass --bare-quotes."),
    "two delimiters": (b"a,b;c\nx,y;z\n", "which with delimiter=.", "which with --delimiter."),
    "short header": (b"name,city\nr1,Ann,Rome\nr2,Bob,Oslo\n", "with header=.", "with --header."),
    "no header": (
        b"1,x\n2,y\n",
        "with header=, or pass header=0 if",
        "with --header, or pass --header 0 if",
    ),
    "decimal mark": (
        b"a;b\nx;1,250\n",
        "with decimal='.' or decimal=',', or keep the column as it is with text=.",
        "with --decimal '.' or --decimal ',', or keep the column as it is with --text.",
    ),
    "two encodings": ("a,b\né,é\n".encode() + b"\xe9,x\n", "with encoding=.", "with --encoding."),
    "zero bytes": (b"a,b\n1,\0\0\n", "with encoding=.", "with --encoding."),
}
NOTES = {
    "not UTF-8": (b"a,b\n\xe9,x\n", "pass encoding=.", "pass --encoding."),
    "rounded": (b"a,b\nx,0.12345678901234567890\n", "with text=.", "with --text."),
}


def python_error(path, **options):
    with pytest.raises(UsageError) as caught:
        foreign.read(path, **options)
    return str(caught.value)


@pytest.mark.parametrize(("content", "argument", "flag"), ERRORS.values(), ids=ERRORS)
def test_an_error_about_a_file(cli, content, argument, flag):
    Path("x.csv").write_bytes(content)

    assert argument in python_error("x.csv")
    assert flag in cli.error("import", "x.csv", "a")


@pytest.mark.parametrize(("content", "argument", "flag"), NOTES.values(), ids=NOTES)
def test_a_note_about_a_file(cli, content, argument, flag):
    Path("x.csv").write_bytes(content)

    with pytest.warns(ConversionWarning) as caught:
        foreign.read("x.csv")

    assert argument in str(caught.pop(ConversionWarning).message)
    assert flag in cli("import", "x.csv", "a").stderr


@pytest.mark.parametrize(
    ("name", "flag", "value", "in_python", "in_the_command"),
    [
        ("text_format", "--from", "xls", "text_format='xls' is", "--from 'xls' is"),
        ("decimal", "--decimal", ";", "decimal=';' is", "--decimal ';' is"),
        ("delimiter", "--delimiter", "", "delimiter='' is", "--delimiter '' is"),
        ("header", "--header", -1, "header= takes", "--header takes"),
        ("encoding", "--encoding", "nope", "encoding='nope' is", "--encoding 'nope' is"),
    ],
)
def test_a_bad_value(cli, name, flag, value, in_python, in_the_command):
    assert python_error("x.csv", **{name: value}).startswith(in_python)
    assert cli.error("import", "x.csv", "a", flag, value).startswith(f"archiver: {in_the_command}")


def test_the_note_about_formulas(cli):
    archiver.dump(table := pa.table({"a": ["=1+1"]}), "a")

    with pytest.warns(ConversionWarning, match=r"formula\. To turn this off, pass raw=True"):
        foreign.write(table, "python.csv")

    assert "off, pass --raw." in cli("export", "a", "-o", "command.csv").stderr


def test_paths_and_cells_that_look_like_arguments_are_shown_as_they_are(cli):
    Path("header=1.csv").write_text("a,b\n1,2\npad=True --raw\n4,5\n")

    for message in (python_error("header=1.csv"), cli.error("import", "header=1.csv", "a")):
        assert "header=1.csv: line 3" in message and "'pad=True --raw'" in message


def test_the_command_names_flags_on_other_threads_too(tmp_path, monkeypatch):
    def copy(*args, **options):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(foreign.read, "x.csv", header=-1).result()

    monkeypatch.setattr("archiver.api.copy", copy)

    assert "--header takes" in run("cp", tmp_path / "a", tmp_path / "b", status=2)


def test_python_names_arguments_again_after_a_command_has_failed_in_this_process(tmp_path):
    (file := tmp_path / "x.csv").write_text("1,x\n2,y\n")

    assert "pass --header 0" in run("import", file, tmp_path / "a", status=2)
    assert "pass header=0" in python_error(file)


@pytest.mark.parametrize("name", ["compression=zstd", "select= the", "use format=", "trusted has"])
def test_a_path_that_looks_like_advice_is_shown_as_it_is(cli, name):
    assert f"/{name}/missing: " in cli.error("ls", f"{name}/missing")


@pytest.mark.parametrize(
    ("call", "in_python", "command", "in_the_command"),
    [
        (
            lambda: archiver.copy("a", "b", compression="lz"),
            "compression='lz' is unknown",
            ["cp", "a", "b", "--compression", "lz"],
            "--compression 'lz' is unknown",
        ),
        (
            lambda: archiver.dump(1, "a", format="zip"),
            "or use format='directory'.",
            ["cp", "a.zip", "a", "--force", "--format", "zip"],
            "or use --format 'directory'.",
        ),
        (
            lambda: archiver.load("a", trusted=["my.*"]),
            "trusted= has 'my.*'",
            ["show", "a", "--trust", "my.*"],
            "--trust has 'my.*'",
        ),
    ],
)
def test_advice_about_archives(cli, call, in_python, command, in_the_command):
    archiver.dump(1, "a")
    archiver.dump(1, "a.zip")

    with pytest.raises(archiver.ArchiveError) as caught:
        call()

    assert in_python in str(caught.value)
    assert in_the_command in cli.error(*command)
