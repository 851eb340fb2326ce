"""A script's classes go by value or else by name, and a load changes no class that is alive."""

import ctypes
import enum
import pickle
import threading

import cloudpickle
import pytest

import archiver
from archiver.tables import Session
from tests.helpers import ROOT, python
from tests.pickling import script_of_classes as script
from tests.pickling.test_trust import Reduces

SCRIPT = ROOT / "tests/pickling/script_of_classes.py"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    python(SCRIPT, "dump", folder := tmp_path_factory.mktemp("classes"))
    return folder


def test_the_next_run_of_the_script_loads_every_case(folder):
    assert python(SCRIPT, "load", folder, check=False).stderr == ""


@pytest.mark.parametrize("case", script.BY_VALUE)
def test_a_definition_loads_where_the_script_is_not(folder, case):
    assert script.BY_VALUE[case][1](archiver.load(folder / f"{case}.zip", trusted=True))


@pytest.mark.parametrize("name", script.BY_NAME)
def test_a_name_that_this_process_lacks_is_explained(folder, name):
    path = folder / f"{name}.zip"
    for trusted in (True, archiver.open(path).untrusted()):
        with pytest.raises(archiver.MissingLibraryError, match=rf"needs {name}.*script.*rename="):
            archiver.load(path, trusted=trusted)


def test_a_class_that_was_saved_by_name_can_be_renamed(folder):
    options = {"trusted": [script.User], "rename": {"__main__.User": script.User}}
    assert archiver.load(folder / "User.zip", **options) == script.User(1)


def test_the_sample_of_an_enum_with_attributes():
    train = archiver.load(ROOT / "tests/release/samples/1.1/enum.zip", trusted=True)
    assert (train, train.share, type(train)["FIT"], type(train)("old")) == (
        "train",
        0.8,
        train,
        train,
    )


def test_a_dump_runs_no_hook_of_a_class_and_reduces_each_global_once():
    done = python("""
        import archiver

        class Base:
            def __init_subclass__(cls):
                print("subclassed")

        class Counted:
            def __reduce__(self):
                print("reduced")
                return list, (), None, iter([1, 2])

        ITEMS = Counted()

        def items():
            return ITEMS

        class Child(Base):
            get = staticmethod(items)

        before = dict(vars(Child))
        data = archiver.dumps([Child, items])
        assert vars(Child) == before and Base.__subclasses__() == [Child]
        print(archiver.loads(data, trusted=True)[1]())
    """)
    assert done.stdout.splitlines() == ["subclassed", "reduced", "[1, 2]"]


def test_a_local_class_that_cannot_be_saved_is_refused_with_a_remedy():
    lock = threading.Lock()

    class Local:
        def get(self):
            return lock

    with pytest.raises(archiver.UnpicklableError, match=r"closure lock.*top level"):
        archiver.dumps(Local())


def through_a_table(value, tmp_path):
    with Session(root=tmp_path) as session:
        return session.parallelize([value]).get(0)


def through(save, **options):
    return lambda value, _: archiver.loads(save([value]), trusted=True, **options)


@pytest.mark.parametrize(
    "round_trip",
    [
        through(archiver.dumps),
        through(archiver.dumps, select=0),
        through(cloudpickle.dumps),
        through(cloudpickle.dumps, select=0),
        through_a_table,
    ],
)
def test_a_load_leaves_a_live_class_as_it_is(round_trip, tmp_path):
    settings = {"scale": 1}

    class Base:
        children = []

        def __init_subclass__(cls):
            cls.children.append(cls.__name__)

    class Mode(enum.Enum):
        FAST = 1

    class Model(Base):
        mode = Mode.FAST

        def scale(self):
            return settings["scale"]

    Mode.FAST.notes = notes = []
    children, live = Base.children, Model()
    loaded = round_trip(live, tmp_path)
    settings["scale"] = 2

    assert type(loaded[0] if type(loaded) is list else loaded) is Model
    assert live.scale() == 2 and Mode.FAST.notes is notes
    assert Base.children is children and children == ["Model"]


def test_a_second_load_leaves_the_class_that_the_first_one_rebuilt(folder):
    first = archiver.load(folder / "two bases.zip", trusted=True)
    type(first).level = 7
    try:
        second = archiver.load(folder / "two bases.zip", trusted=True)
        assert type(second) is type(first) and first.level == 7
    finally:
        type(first).level = 2


def test_a_load_that_failed_leaves_no_empty_class_for_the_next(tmp_path, monkeypatch):
    (tmp_path / "late.py").write_text("VALUE = 3")
    writer = """
        import sys, archiver, late

        class Needs:
            def get(self):
                return late.VALUE

        archiver.dump(Needs(), "a.zip")
    """
    python(writer, cwd=tmp_path)
    with pytest.raises(archiver.MissingLibraryError) as failure:  # Its frames keep the class.
        archiver.load(tmp_path / "a.zip", trusted=True)
    monkeypatch.syspath_prepend(tmp_path)
    assert archiver.load(tmp_path / "a.zip", trusted=True).get() == 3
    assert failure.value.name == "late"


class Holder(ctypes.Structure):
    _fields_ = (("held", ctypes.py_object),)


@pytest.mark.parametrize(
    ("cls", "data"), [(Holder, b"\1" * 8), (script.Pair, b"short"), (dict, b""), (script.Far, b"")]
)
def test_bytes_go_only_into_a_class_of_ctypes_that_has_no_pointer(cls, data):
    rebuild = script.Pair().__reduce__()[0]
    hostile = pickle.dumps(Reduces(rebuild, (cls, ({}, data))))
    with pytest.raises(archiver.CorruptArchiveError, match="refuses it"):
        archiver.loads(hostile, trusted=[cls])


def test_the_values_of_a_table_go_by_name_where_they_must(tmp_path):
    writer = """
        import enum, sys, threading
        from archiver.tables import Session

        LOCK = threading.Lock()

        class Locks:
            def get(self):
                return LOCK

        class Split(enum.Enum):
            TRAIN = ("train", 0.8)

            def __init__(self, folder, share):
                self.share = share

        with Session(root=sys.argv[1]) as session:
            table = session.parallelize([Locks(), Split.TRAIN]).save_as("values", "test")
            assert table.get(0).get() is LOCK
    """
    python(writer, tmp_path)
    with Session(root=tmp_path) as session:
        table = session.load("values", "test")
        train = table.get(1)
        assert train.share == 0.8
        train.share = 0.5
        assert table.get(1).share == 0.5
        with pytest.raises(archiver.MissingLibraryError, match="needs Locks from the script"):
            table.get(0)


def test_workers_see_what_has_changed_in_a_class_between_operators(tmp_path):
    class Model:
        scale = 0

    with Session(root=tmp_path) as session:
        for Model.scale in range(4):
            table = session.parallelize([Model()]).mapValues(lambda model: model.scale)
            assert table.get(0) == Model.scale
