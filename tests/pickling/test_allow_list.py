"""No entry of the allow-list, alone or with others, does more than build data.

The entries come from the table, so one that is added is tested too.
"""

import argparse
import copyreg
import io
import pickle
import pickletools
import sys
import types

import numpy as np
import pytest
import torch
from scipy import sparse

import archiver
from archiver import kinds
from archiver.codecs.core import rules, table
from archiver.codecs.core.rules import NO_VALUE
from fuzz import memory, seeds
from tests import expendable
from tests.helpers import forge_stream, forged_manifest
from tests.pickling import combinations
from tests.pickling.test_trust import Reduces


def named(name):
    return b"c%s\n%s\n" % tuple(part.encode() for part in name.rpartition(".")[::2])


def test_no_combination_imports_calls_changes_or_reads_outside():
    inputs = [memory.pack(files) for files in seeds.streams()]
    faults, covered, built = expendable.run(combinations.main, inputs)
    assert not faults
    assert len(covered) > 100 and built > 1000


def test_a_bad_entry_that_no_dump_uses_is_found():
    found = "\n".join(expendable.run(combinations.with_bad_rules))
    for fault in ("called a class", "'mark'", "imported canary", "raised the event open"):
        assert fault in found


def test_no_entry_is_a_function():
    """`kinds.method` and `_rebuild_from_type_v2` take any function for a trusted one."""
    for name in table.ALLOWED:
        value = rules.rule_for(name).value
        assert isinstance(value, type) or not callable(value), name


def test_no_entry_takes_state_or_items_itself():
    before = combinations.shared_state()
    for name in table.ALLOWED:
        for change in (
            b"}Vmark\nK\1sb",
            b"N}Vmark\nK\1s\x86b",
            b"Vmark\nK\1s",
            b"K\1a",
            b"(K\1\x90",
        ):
            with pytest.raises(archiver.CorruptArchiveError):
                archiver.loads(named(name) + change + b".")
    assert combinations.shared_state() == before


def test_no_attribute_of_an_entry_is_reached():
    for name in table.ALLOWED:
        module, _, rest = name.rpartition(".")
        stream = b"\x80\x04V%s\nV%s.__class__\n\x93." % (module.encode(), rest.encode())
        with pytest.raises((archiver.UntrustedError, archiver.UnsupportedVersionError)):
            archiver.loads(stream)


@pytest.mark.parametrize("call", [b")R", b")\x81", b")}\x92"])
def test_a_class_that_a_rule_hands_on_is_not_called(call):
    for name in table.ALLOWED:
        if rules.rule_for(name).value is not NO_VALUE:
            for maker in (b"cbuiltins\ntype\n%s\x85R", b"ccollections\ndefaultdict\n%s\x85R"):
                with pytest.raises(archiver.CorruptArchiveError):
                    archiver.loads(maker % named(name) + call + b".")


WAYS_TO_NAME = {
    "GLOBAL": b"ccanary\nrun\n.",
    "STACK_GLOBAL": b"Vcanary\nVrun\n\x93.",
    "INST": b"(icanary\nrun\n.",
    "EXT1": b"\x82\xf0.",
    "EXT2": b"\x83\xf0\0.",
    "EXT4": b"\x84\xf0\0\0\0.",
}


def test_these_are_all_the_opcodes_that_bring_something_in():
    """The others make a built-in value, use what is on the stack, or are refused outright."""
    vague = {op.name for op in pickletools.opcodes if pickletools.anyobject in op.stack_after}
    from_the_stack = {"REDUCE", "BUILD", "OBJ", "NEWOBJ", "NEWOBJ_EX", "DUP", "MEMOIZE"}
    from_the_memo = {"GET", "BINGET", "LONG_BINGET"}
    assert vague - from_the_stack - from_the_memo == {*WAYS_TO_NAME, "PERSID", "BINPERSID"}


@pytest.mark.parametrize("opcode", WAYS_TO_NAME)
@pytest.mark.parametrize("code", ["unknown", "registered", "cached"])
def test_each_opcode_that_names_a_global_is_checked(opcode, code, tmp_path, monkeypatch):
    calls, stream = [], WAYS_TO_NAME[opcode]
    (tmp_path / "canary.py").write_text("def run(): ...")
    monkeypatch.syspath_prepend(tmp_path)
    if code != "unknown":
        monkeypatch.setitem(copyreg._inverted_registry, 240, ("canary", "run"))
    if code == "cached":
        monkeypatch.setitem(copyreg._extension_cache, 240, lambda: calls.append(1))
    is_named = code != "unknown" or not opcode.startswith("EXT")
    archiver.dump(None, path := tmp_path / "a", durable=False)

    for use in (b"", b")R", b")R0N", b")\x81"):
        forge_stream(path, stream[:-1] + use + b".")
        for source in (path, io.BytesIO(stream[:-1] + use + b".")):
            with pytest.raises((archiver.UntrustedError, archiver.CorruptArchiveError)) as caught:
                archiver.load(source)
            if is_named and not use:
                assert caught.value.names == ["canary.run"]
    assert not calls and "canary" not in sys.modules


def test_an_attribute_cannot_stand_in_for_a_method_that_a_check_calls():
    columns = torch.tensor([1 << 30, 0])
    columns.min = columns.max = int
    parts = torch.tensor([0, 2]), columns, torch.ones(2), (1, 3)
    hostile = Reduces(torch._utils._rebuild_sparse_tensor, (torch.sparse_csr, parts))
    with pytest.raises(archiver.UntrustedError, match="attribute m"):
        archiver.loads(pickle.dumps(hostile))
    harmless = [argparse.Namespace(min=int), types.SimpleNamespace(max=float)]
    assert archiver.loads(pickle.dumps(harmless)) == harmless


def test_a_masked_array_cannot_hand_special_attributes_on():
    array = np.ma.array([1])
    array._optinfo = {"__array_interface__": {"data": (8, False)}}
    with pytest.raises(archiver.UntrustedError, match="__array_interface__"):
        archiver.loads(archiver.dumps(array))


def test_a_generator_is_checked_whatever_its_name_compares_as():
    make, args, state = np.random.RandomState(0).__reduce__()
    state["state"]["pos"], state["bit_generator"] = -(10**6), np.ma.masked
    with pytest.raises(archiver.CorruptArchiveError, match="expected str"):
        archiver.loads(pickle.dumps(Reduces(make, args, state)))


def forged_matrix(folder, stream):
    archiver.dump(sparse.coo_array((2,)), folder, durable=False)
    forge_stream(folder, stream)
    return folder


def test_an_array_is_not_checked_before_it_has_its_state(tmp_path):
    make, args, _ = np.zeros(0).__reduce__()
    places = Reduces()
    matrix = Reduces(kinds.scipy_sparse, (0, "coo_array", places, (places,), False))
    dtype = Reduces(kinds.numpy_dtype, ("<i8", {"a": matrix}))
    places.reduced = make, args, (1, (1,), dtype, False, (1 << 40).to_bytes(8, "little"))
    with pytest.raises(archiver.CorruptArchiveError, match="not numbers"):
        archiver.load(forged_matrix(tmp_path, pickle.dumps(places, 4)))


def test_an_array_takes_one_state():
    empty = pickle.dumps(np.zeros(0), 3)[:-1]
    with pytest.raises(archiver.CorruptArchiveError, match="set twice"):
        archiver.loads(empty + b"(K\1K\1\x85cnumpy\ndtype\nVu1\n\x85R\x89C\1atb.")


def test_a_later_dump_cannot_write_to_checked_indices(tmp_path):
    buffer = b"\x96\1\0\0\0\0\0\0\0\0q\0"
    places = b"cnumpy.core.numeric\n_frombuffer\n(%scnumpy\ndtype\nVi1\n\x85RK\1VC\ntRq\1" % buffer
    first = b"carchiver.kinds\nscipy_sparse\n(K\0Vcoo_array\n%sh\1\x85\x89tR." % places
    forged_matrix(tmp_path, first + b"h\0K\0K\x7fs.")
    with forged_manifest(tmp_path) as manifest:
        dumps = manifest["content"]["dumps"]
        dumps.insert(0, {**dumps[0], "stream_end": len(first)})
    with archiver.Unpickler(tmp_path) as unpickler:
        matrix, changed = unpickler
    assert (changed, matrix.coords[0].tolist()) == (b"\x7f", [0])


def test_indices_are_checked_as_they_lie_in_memory():
    columns = torch._neg_view(torch.tensor([0, -2]))
    parts = torch.tensor([0, 2]), columns, torch.ones(2), (1, 3)
    data = pickle.dumps(Reduces(torch._utils._rebuild_sparse_tensor, (torch.sparse_csr, parts)))
    loaded = archiver.loads(data)
    assert not loaded.col_indices().is_neg()
    assert loaded.to_dense().tolist() == [[1, 0, 1]]
