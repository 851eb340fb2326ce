"""`placeholders=True` builds what is trusted, and leaves an inert stand-in for the rest."""

import argparse
import collections
import copy
import enum
import io
import pickle
import random
import sys
import types

import dask.array as da
import joblib
import numpy as np
import pandas as pd
import pytest
import torch

import archiver
from archiver import Placeholder
from archiver.tables import Session
from tests.helpers import forged_manifest
from tests.pickling.test_trust import Reduces

RAN = []
Point = collections.namedtuple("Point", "x y")
Colour = enum.Enum("Colour", "RED")


class Known:
    def __init__(self, **attributes):
        vars(self).update(attributes)

    def __setstate__(self, state):
        assert not any(type(each) is Placeholder for each in reached(state))
        vars(self).update(state)


class Unknown(Known):
    def __setstate__(self, state):
        RAN.append(state)


class Slotted:
    __slots__ = ("size",)


class Rows(list):
    pass


class Entries(dict):
    pass


class Tagged(torch.Tensor):
    pass


def run(*args):
    RAN.append(args)


def parts(value):
    if isinstance(value, Known | Placeholder):
        return value.parts if hasattr(value, "parts") else []
    return list(value.values()) if type(value) is dict else value if type(value) is list else []


def reached(root):
    found, pending = {}, [root]
    while pending:
        if id(value := pending.pop()) not in found:
            found[id(value)] = value
            pending += parts(value)
    return list(found.values())


def written(dump):
    def dumps(value):
        dump(value, file := io.BytesIO())
        return file.getvalue()

    return dumps


def load(data, **options):
    return archiver.loads(data, placeholders=True, **options)


SAVES = pytest.mark.parametrize(
    "dumps",
    [archiver.dumps, pickle.dumps, written(joblib.dump), written(torch.save)],
    ids=["archive", "pickle", "joblib", "torch"],
)


@pytest.fixture(autouse=True)
def nothing_is_run():
    RAN.clear()
    yield
    assert not RAN


@SAVES
def test_a_placeholder_shows_the_saved_parts(dumps):
    slotted, weights = Slotted(), torch.arange(3)
    slotted.size = 4
    values = [Unknown(w=weights, name="n"), Reduces(run, (1, [2])), slotted, Rows([5])]
    values += [Entries(a=6), Point(7, 8), Colour.RED, run, Known(w=weights)]
    unknown, call, slotted, rows, entries, point, colour, function, known = load(
        dumps(values), trusted=[Known]
    )
    assert (unknown.name, unknown.attributes["name"]) == (f"{__name__}.Unknown", "n")
    assert repr(unknown) == f"<Placeholder for {__name__}.Unknown>"
    assert type(known) is Known and unknown.w is known.w and known.w.tolist() == [0, 1, 2]
    assert (call.name, call.args, call.kwargs) == (f"{__name__}.run", (1, [2]), {})
    assert (slotted.size, rows.list_items, entries.dict_items) == (4, [5], {"a": 6})
    assert (point.name, point.args) == (f"{__name__}.Point", (7, 8))
    assert colour.name == f"{__name__}.Colour" and function.name == f"{__name__}.run"
    assert not hasattr(unknown, "absent")


@SAVES
def test_plain_containers_keep_their_types(dumps):
    odd, cells = Unknown(), np.empty(2, object)
    cells[0] = odd
    values = [(odd,), {odd: 1}, {odd}, frozenset([odd]), collections.deque([odd]), cells]
    values += [collections.OrderedDict({odd: 1}), collections.defaultdict(run, {odd: 1})]
    stand_in, space, loaded = load(dumps([odd, argparse.Namespace(odd=odd), values]))
    assert type(stand_in) is Placeholder and vars(space) == {"odd": stand_in}
    assert list(map(type, loaded)) == list(map(type, values))
    assert type(loaded.pop(5)[0]) is Placeholder  # joblib pickles an array's objects apart.
    assert all(next(iter(each)) is stand_in for each in loaded)


def test_frames_and_tensors_are_kept():
    frame = pd.DataFrame({"a": [1, 2], "b": [Unknown(), None]})
    frame.attrs["source"] = Unknown()
    values = [frame, torch.nn.Sequential(torch.nn.Linear(2, 1)), torch.ones(2).as_subclass(Tagged)]
    loaded, net, tagged = load(archiver.dumps(values))
    assert loaded["a"].tolist() == [1, 2]
    assert type(loaded["b"][0]) is type(loaded.attrs["source"]) is Placeholder
    assert torch.equal(getattr(net, "0").weight, values[1][0].weight)
    assert tagged.name == f"{__name__}.Tagged" and tagged.args[0].tolist() == [1, 1]


@pytest.mark.parametrize("dumps", [archiver.dumps, pickle.dumps])
def test_random_graphs_keep_their_shape_and_trusted_code_meets_no_placeholder(dumps):
    for seed in range(60):
        rng = random.Random(seed)
        makers = [list, dict, *[lambda: Known(parts=[])] * 3, lambda: Unknown(parts=[])]
        nodes = [rng.choice(makers)() for _ in range(8)]
        for key in range(10):
            holder, part = rng.choices(nodes, k=2)
            holder.update({key: part}) if type(holder) is dict else parts(holder).append(part)
        loaded = load(dumps(nodes), trusted=[Known])
        twins = dict(zip(map(id, nodes), loaded, strict=True))
        assert len(set(map(id, loaded))) == len(nodes)
        for node, twin in zip(nodes, loaded):
            blocked = isinstance(node, Known) and Unknown in map(type, reached(node))
            assert type(twin) is (Placeholder if blocked else type(node)), seed
            assert [id(twins[id(each)]) for each in parts(node)] == list(map(id, parts(twin)))


def test_calling_names_what_to_trust_and_dumping_is_refused(tmp_path):
    holder = load(archiver.dumps(Known(part=Unknown())), trusted=[Known])
    with pytest.raises(archiver.UntrustedError, match=r"cannot be called.*trusted=") as caught:
        holder()
    assert caught.value.names == [f"{__name__}.Unknown"] and "Unknown" in holder.reason
    assert copy.deepcopy(holder) is holder
    with pytest.raises(archiver.UnpicklableError, match=r"model.*Placeholder|Placeholder.*model"):
        archiver.dump({"model": holder}, tmp_path / "again")
    assert not list(tmp_path.iterdir())
    for dumps in (archiver.dumps, pickle.dumps):
        with pytest.raises(archiver.UnpicklableError):
            dumps(pd.Series([holder]))


def test_only_trusted_names_are_imported(tmp_path, monkeypatch):
    (tmp_path / "bystander.py").write_text("raise SystemExit('imported')")
    monkeypatch.syspath_prepend(tmp_path)
    assert load(b"cbystander\nThing\n(I1\ntR.").args == (1,)
    assert "bystander" not in sys.modules


@pytest.mark.parametrize("trusted", [True, ["leaving.Gone"]])
def test_a_class_that_is_gone(trusted, monkeypatch):
    module = types.ModuleType("leaving")
    module.Gone = type("Gone", (), {"__module__": "leaving"})
    monkeypatch.setitem(sys.modules, "leaving", module)
    gone = module.Gone()
    gone.w = np.arange(2)
    data = archiver.dumps(gone)
    for remove in (lambda: delattr(module, "Gone"), lambda: sys.modules.pop("leaving")):
        remove()
        loaded = load(data, trusted=trusted)
        assert (loaded.name, loaded.w.tolist()) == ("leaving.Gone", [0, 1])
        with pytest.raises(archiver.MissingLibraryError, match="leaving"):
            loaded()
    assert type(load(data, trusted=[Known], rename={"leaving.Gone": Known})) is Known


def test_code_that_is_untrusted_or_of_another_python(tmp_path):
    class Local:
        def method(self):
            return 1

    local, path = Local(), tmp_path / "code"
    local.w = np.arange(2)
    archiver.dump([lambda: 2, local, Known()], path)
    assert archiver.load(path, trusted=True, placeholders=True)[0]() == 2
    with pytest.raises(archiver.UntrustedError, match="trusted=True"):
        archiver.load(path, placeholders=True)[0]()
    with forged_manifest(path) as manifest:
        manifest["content"]["writer"]["python"] = "3.4.0"
    function, local, known = archiver.load(path, trusted=True, placeholders=True)
    assert function.name.endswith("<lambda>") and local.name.endswith("Local")
    assert local.w.tolist() == [0, 1] and type(known) is Known
    with pytest.raises(archiver.UnsupportedVersionError, match=r"Python 3\.4"):
        function()


def test_selections_and_several_dumps(tmp_path):
    odd, path = Unknown(w=np.arange(2)), tmp_path / "several"
    odd.ring = [odd]
    with archiver.Pickler(path) as pickler:
        pickler.dump({"odd": odd})
        pickler.dump(Known(odd=odd))
    with archiver.Unpickler(path, trusted=[Known], placeholders=True) as unpickler:
        first, second = unpickler
    assert type(second) is Placeholder and second.odd is first["odd"]
    with archiver.open(path) as archive:
        ring = archive.load(select=("odd", "ring"), placeholders=True)
    assert ring[0].ring is ring and ring[0].w.tolist() == [0, 1]


def test_a_profile_builds_the_models_beside_an_untrusted_function():
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import FunctionTransformer
    from sklearn.tree import DecisionTreeClassifier

    rows, labels = np.eye(4), [0, 1, 0, 1]
    steps = FunctionTransformer(run), DecisionTreeClassifier().fit(rows, labels)
    for dumps in (archiver.dumps, written(joblib.dump)):
        pipeline = load(dumps(make_pipeline(*steps)), trusted=[archiver.profiles.sklearn])
        assert type(pipeline) is Placeholder and f"{__name__}.run" in pipeline.reason
        assert pipeline.steps[1][1].predict(rows).tolist() == labels


def test_a_name_that_a_profile_allows_only_for_other_uses():
    from sklearn.linear_model import Ridge

    model = Ridge().fit(np.eye(2), [0, 1])
    data = pickle.dumps({"all": [model, model.predict]})
    with pytest.raises(archiver.UntrustedError, match="does not allow it"):
        archiver.loads(data, trusted=[archiver.profiles.sklearn])
    options = {"trusted": [archiver.profiles.sklearn], "placeholders": True}
    with archiver.open(io.BytesIO(data)) as archive:
        results = archive.load(**options)["all"], archive.load(select="all", **options)
    for loaded, method in results:
        assert type(loaded) is Ridge and method.args == (loaded, "predict")
        assert "builtins.getattr only for other uses" in method.reason


def test_a_table_or_a_dask_array_is_one_placeholder(tmp_path):
    with Session(root=tmp_path, max_workers=1) as session:
        objects = da.from_array(np.array([Slotted(), None]), chunks=1)
        lazy = [session.parallelize([Slotted()], partition=1), objects]
        state = [*lazy, *(Known(parts=[each]) for each in lazy), Unknown(numbers=da.arange(3))]
        *found, unknown = load(archiver.dumps(state), trusted=[Known])
    assert all(type(each) is Placeholder and "Slotted" in each.reason for each in found)
    assert unknown.numbers.compute().tolist() == [0, 1, 2]
