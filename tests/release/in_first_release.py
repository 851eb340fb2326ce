"""Run with the code of 1.0.0: `python in_first_release.py JOB FOLDER`. It writes result.json."""

import json
import sys
import warnings
from pathlib import Path

import archiver
from archiver import cli
from archiver.federation import Federation, Party
from archiver.tables import Session


def outcome(call, *arguments, **options):
    try:
        call(*arguments, **options)
    except archiver.UnsupportedVersionError as error:
        return "upgrade" if "Upgrade" in str(error) else repr(error)
    except Exception as error:
        return repr(error)
    return "done"


def command(*arguments):
    sys.argv[1:] = map(str, arguments)
    try:
        cli.main()
    except SystemExit as end:
        return end.code or 0


def corpus(folder):
    """Load each case of the fidelity corpus, and compare it with the original."""
    from tests.fidelity.cases import CASES

    def check(path, case):
        names = archiver.open(path).untrusted()
        has_code = any(name.startswith("cloudpickle.") for name in names)
        case.check(case.make(), archiver.load(path, trusted=has_code or names))

    return {path.stem: outcome(check, path, CASES[path.stem]) for path in folder.iterdir()}


def archives(folder):
    """Load each archive both ways, copy it to `copies`, sign the copy, and collect garbage."""

    def load_by_name(path):
        names = archiver.open(path).untrusted()
        archiver.load(path, trusted=any("cloudpickle." in name for name in names) or names)

    assert command("keygen", key := folder.with_name("key")) == 0
    outcomes = {}
    for path in folder.iterdir():
        copy = folder.with_name("copies") / path.name
        outcomes[path.name] = [
            outcome(load_by_name, path),
            outcome(archiver.load, path, trusted=True),
            outcome(archiver.copy, path, copy, compression="zstd"),
        ]
        assert not copy.exists() or command("sign", copy, "--key", f"{key}.key") == 0
        command("gc", path, "--older-than", "0")
    return outcomes


def steps(folder):
    """Restore from each folder of checkpoints."""
    return {path.name: outcome(archiver.Checkpoints(path).restore) for path in folder.iterdir()}


def tables_and_messages(folder):
    with Session(root=folder / "tables") as session:
        federation = Federation(folder / "mail", "job", Party("host", 2), session=session)
        (sent,) = federation.get("table", "1", [Party("guest", 1)], timeout=0)
        return [sorted(table.collect()) for table in (session.load("squares", "job"), sent)]


if __name__ == "__main__":
    assert not hasattr(archiver, "load_into"), "this is not the first release"
    warnings.simplefilter("ignore")
    jobs = {job.__name__: job for job in (corpus, archives, steps, tables_and_messages)}
    result = jobs[sys.argv[1]](Path(sys.argv[2]))
    Path("result.json").write_text(json.dumps(result))
