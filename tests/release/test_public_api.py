from pathlib import Path

import pytest

import archiver
from archiver.checkpoints import Latest
from archiver.federation import Party
from tests.release import public_api


def test_names_signatures_and_flags_are_those_that_were_promised():
    promised = Path(__file__).with_name("public_api.txt").read_text().splitlines()
    assert list(public_api.lines()) == promised


def test_a_public_name_pickles_by_its_public_path():
    homes = {module.__name__ for module in public_api.modules()} | {"archiver.errors"}
    for module in public_api.modules():
        for value in filter(callable, (getattr(module, name) for name in module.__all__)):
            assert value.__module__ in homes, value
            assert archiver.loads(archiver.dumps(value), trusted=[value]) is value


def test_a_dump_names_no_private_module(tmp_path):
    archiver.dump([Party("guest", 1), Latest(2)], tmp_path / "a")
    archive = archiver.open(tmp_path / "a")
    assert archive.untrusted() == ["archiver.checkpoints.Latest", "archiver.federation.Party"]

    for working in (archiver.Checkpoints(tmp_path / "steps"), archive, archive.outline()):
        with pytest.raises(archiver.UnpicklableError, match=r"at \['run'\].*part of archiver"):
            archiver.dumps({"run": working})
