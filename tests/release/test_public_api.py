import importlib
import inspect
import io
import pickle
import pkgutil
from pathlib import Path

import pytest

import archiver
from archiver.checkpoints import Latest
from archiver.federation import Party
from archiver.tables.encoding import shipping
from tests.release import public_api

pytestmark = pytest.mark.quick


def only_adds_options(line, earlier):
    """Whether a signature is an earlier one with more optional, keyword-only parameters."""

    def parts(text):
        name, _, parameters = text.removesuffix(")").partition("(")
        positional, _, keywords = f", {parameters}".partition(", *, ")
        return name, positional.strip(", "), set(filter(None, keywords.split(", ")))

    (*start, keywords), (*earlier_start, earlier_keywords) = parts(line), parts(earlier)
    added = keywords - earlier_keywords
    return start == earlier_start and earlier_keywords < keywords and all("=" in k for k in added)


def test_names_signatures_and_flags_are_those_that_were_promised():
    promised, current = set(public_api.PINNED.read_text().splitlines()), set(public_api.lines())
    assert current - promised == set(), "Run python -m tests.release.public_api"
    for earlier in promised - current:
        assert any(only_adds_options(line, earlier) for line in current), earlier


def public_definitions():
    for module in public_api.modules():
        yield from filter(callable, (getattr(module, name) for name in module.__all__))


def test_a_public_name_pickles_by_its_public_path():
    homes = {module.__name__ for module in public_api.modules()} | {"archiver.errors"}
    for value in public_definitions():
        data = archiver.dumps(value)
        (name,) = archiver.open(io.BytesIO(data)).untrusted()
        assert name.rpartition(".")[0] in homes, value
        assert name.rpartition(".")[0].encode() + pickle.MEMOIZE in shipping.dumps(value)
        assert archiver.loads(data, trusted=[value]) is value
        assert archiver.loads(data, trusted=[name]) is value


def test_the_source_of_every_public_name_is_found():
    archiver.dumps([Party("guest", 1), archiver.Archive])
    for value in public_definitions():
        assert f" {value.__name__}" in inspect.getsource(value)


def test_the_modules_that_plain_pickle_names_stay_importable():
    """Other picklers name a class by the module that defines it. Lines are only ever added."""
    pinned = Path(__file__).with_name("defining_modules.txt").read_text().split()
    classes = [value for value in public_definitions() if isinstance(value, type)]
    classes = [cls for cls in classes if cls.__module__ != "archiver.errors"]
    assert {pkgutil.resolve_name(name) for name in pinned} == set(classes)
    assert {f"{cls.__module__}.{cls.__name__}" for cls in classes} <= set(pinned)


def test_every_error_is_exported_or_refines_one_that_is():
    for module in pkgutil.walk_packages(archiver.__path__, "archiver."):
        imports_jax = module.name.startswith(("archiver.codecs.jax.", "archiver.tree.like"))
        if module.name != "archiver.__main__" and not imports_jax:
            importlib.import_module(module.name)
    pending = [archiver.ArchiveError]
    while pending:
        error = pending.pop()
        pending += error.__subclasses__()
        if error.__module__ == "archiver.errors":
            assert error.__name__ in archiver.__all__ and getattr(archiver, error.__name__) is error
        elif error.__module__.startswith("archiver."):
            assert archiver.ArchiveError not in error.__bases__, error


def test_a_dump_names_no_private_module(tmp_path):
    archiver.dump([Party("guest", 1), Latest(2)], tmp_path / "a")
    archive = archiver.open(tmp_path / "a")
    assert archive.untrusted() == ["archiver.checkpoints.Latest", "archiver.federation.Party"]

    for working in (archiver.Checkpoints(tmp_path / "steps"), archive, archive.outline()):
        with pytest.raises(archiver.UnpicklableError, match=r"at \['run'\].*internal object"):
            archiver.dumps({"run": working})
