"""Every snippet in the docs runs, and every command that they show prints what they say.

The blocks of a page run in order, in a new process and an empty folder. `scenes` supplies what a
page takes for granted, such as `model`. A block of Python whose first line is a comment such as
`# train.py` is saved under that name, for a later command to run.
"""

import os
import re
import shlex
import subprocess
import sys
import traceback
import types

import pytest

from tests import backends
from tests.helpers import ROOT
from tests.processes import FORK_SERVER

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)
SERVERS = {r"s3://bucket/": backends.S3, r"hdfs://namenode:8020/": backends.Hdfs}
VARYING = {
    r"/\S+/(?=[\w.-]+)": "",
    r"\d{4}-\d\d-\d\dT[\d:.]+Z?": "TIME",
    r"w-\d{8}T\d{6}Z-[0-9a-f]{20}": "WRITE ID",
    r"\d+\.\d+\.\d+(\.post\d+)?(\+\w+)?": "VERSION",
    r"SHA256:\S+": "FINGERPRINT",
    r"\d{3} B(?=  └─ labels|\nfile  )": "A PARQUET FILE'S SIZE",
    r"[\d.]+ MiB stored": "SIZE stored",
    r" +$": "",
}
SHELL_ONLY = ("scripts/", "pip ", "git ", "WITH_HDFS_STOCK=", "ssh-keygen ", "openssl ")
"""Commands that are not the product's. CI itself runs the scripts and pip."""
PROGRAMS = {"archiver": "archiver", "torchrun": "tests.release.torchrun"}


def name_of(page):
    return page.relative_to(ROOT).as_posix().removeprefix("docs/")


def steps_of(text):
    """Yield `(line number, "python", code, None)` and `(line number, "shell", command, output)`."""
    for block in BLOCK.finditer(text):
        line, (language, body) = text.count("\n", 0, block.start()) + 1, block.groups()
        if language == "python":
            yield line, "python", body, None
        elif language == "console":
            for command, output in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", body, re.MULTILINE):
                yield line, "shell", command, output
        elif language == "sh":
            lines = body.replace("\\\n", "").splitlines()
            commands = (each for each in lines if not each.startswith(SHELL_ONLY))
            yield from ((line, "shell", command, None) for command in commands if command)
        else:
            assert language in ("text", "json", "ini"), f"line {line}: say what the block holds"


def steady(output):
    for pattern, word in VARYING.items():
        output = re.sub(pattern, word, output, flags=re.MULTILINE)
    return output


def run_command(command, expected):
    """Return what is wrong with the command's result, or nothing."""
    python = shlex.quote(sys.executable)
    functions = [f'{name}() {{ {python} -m {module} "$@"; }}' for name, module in PROGRAMS.items()]
    done = subprocess.run(
        ["bash", "-o", "pipefail", "-c", "\n".join([*functions, command])],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        env={**os.environ, "PYTHONPATH": str(ROOT), "PYTHONIOENCODING": "utf-8"},
    )
    is_right = steady(done.stdout) == steady(expected) if expected else not done.returncode
    return "" if is_right else f"$ {command}\n{done.stdout}\n"


def run_page(page, steps, folder, report):
    from tests.release import scenes

    os.chdir(folder)
    os.environ["ARCHIVER_HOME"] = str(folder / "home")
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    failures = ""
    try:
        if page.parent.name != "guides":  # A reader must be able to paste a guide.
            vars(main).update(getattr(scenes, page.stem.lower().replace("-", "_"), dict)())
        for line, kind, source, output in steps:
            if kind == "python" and (name := re.match(r"# (\w+\.py)\n", source)):
                (folder / name[1]).write_text(source, "utf-8")
            elif kind == "python":
                exec(compile("\n" * line + source, page, "exec"), vars(main))
            else:
                failures += run_command(source, output)
    except BaseException:
        failures += traceback.format_exc()
    report.send(failures)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if any(steps_of(page.read_text("utf-8")))], ids=name_of
)
def test_the_snippets_run(page, tmp_path):
    text = page.read_text("utf-8")
    for prefix, backend in SERVERS.items():
        if any(prefix in step[2] for step in steps_of(text)):
            text = text.replace(prefix, backend().url(""))
    answer, report = FORK_SERVER.Pipe(duplex=False)
    process = FORK_SERVER.Process(target=run_page, args=(page, [*steps_of(text)], tmp_path, report))
    process.start()
    report.close()
    failures = answer.recv()
    process.join()

    assert not failures, failures


def anchors(page):
    text = BLOCK.sub("", page.read_text("utf-8"))
    titles = re.findall(r"^#+ (.*)", text, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    text = re.sub(r"`[^`\n]*`", "code", BLOCK.sub("", page.read_text("utf-8")))
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", text):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_every_example_has_a_test():
    tests = "".join(file.read_text("utf-8") for file in ROOT.glob("tests/**/test_*.py"))
    assert [file.name for file in ROOT.glob("examples/*.py") if file.name not in tests] == []


def test_the_readme_quotes_only_ratios_that_were_measured():
    def ratios(*pages):
        text = "".join(page.read_text("utf-8") for page in pages)
        return set(re.findall(r"\| (\d+\.\d+) ?× \|", text.replace("|", "||")))

    quoted = ratios(ROOT / "README.md")
    measured = ratios(ROOT / "docs/performance.md", *ROOT.glob("docs/performance/*.md"))
    assert quoted and quoted - measured == set()
