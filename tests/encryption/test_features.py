"""Encryption in checkpoints, workers, tables, batches, messages and the frameworks' plugins."""

import pickle

import dask.array as da
import numpy as np
import pyarrow as pa
import pytest
import torch
import torch.distributed.checkpoint as dcp

import archiver
from archiver import Checkpoints, DecryptionError, UsageError
from archiver.checkpoints import Best, Latest
from archiver.checkpoints.distributed import Reader, Writer
from archiver.checkpoints.steps import describe_steps
from archiver.container.encryption.envelope import own_keys
from archiver.federation import Federation, Party
from archiver.tables import Session
from archiver.training import BatchReader, shuffle
from tests.cluster import client  # noqa: F401
from tests.encryption.planted import BULK, WORD, assert_hidden, files_below, secret
from tests.fidelity.corpus import same
from tests.helpers import MIB
from tests.keys import ALICE, ALICE_PUB, BOB, BOB_PUB, CAROL, CAROL_PUB

KEEP = [Latest(1), Best(1, WORD)]


def save_three(run):
    with run:
        for step, loss in ((1, 0.1), (2, 0.3), (3, 0.2)):
            run.save(step, secret(), metrics={WORD: loss}, background=True)


def test_checkpoints(tmp_path):
    save_three(run := Checkpoints(tmp_path, KEEP, encrypt_to=BOB_PUB, decrypt_with=BOB))
    assert_hidden(files_below(tmp_path))
    assert run.metrics() == {1: {WORD: 0.1}, 3: {WORD: 0.2}}
    large = [file for file in tmp_path.rglob("*.bin") if file.stat().st_size >= MIB]
    assert [file.stat().st_nlink for file in large] == [2] * 4
    same((3, secret()), run.restore())
    same((3, secret()), Checkpoints(tmp_path).restore(decrypt_with=BOB))
    assert run.restore_into(state := {"small": np.zeros(64, "u1")}) == 3
    assert state["small"].tobytes() == BULK[:64]

    for key in (None, CAROL):
        locked = Checkpoints(tmp_path, KEEP, decrypt_with=key)
        for call in (locked.restore, locked.load, locked.metrics, locked.prune):
            with pytest.raises(DecryptionError):
                call()
        assert locked.steps() == [1, 3]
        with pytest.raises(UsageError, match=r"decrypt_with.*public_metrics"):
            Checkpoints(tmp_path, KEEP, encrypt_to=BOB_PUB, decrypt_with=key)


def test_a_step_for_another_key_is_not_passed_over(tmp_path):
    for step, key in enumerate((BOB_PUB, CAROL_PUB)):
        Checkpoints(tmp_path, encrypt_to=key).save(step, step)
    with pytest.raises(DecryptionError):
        Checkpoints(tmp_path, decrypt_with=BOB).restore()


def test_a_plain_step_after_an_encrypted_one_warns(tmp_path):
    Checkpoints(tmp_path, encrypt_to=BOB_PUB).save(1, 1)
    assert describe_steps(tmp_path)[0]["locked"]
    run = Checkpoints(tmp_path, decrypt_with=BOB, format="zip")
    assert run.load(1, decrypt_with=None) == 1
    with pytest.warns(UserWarning, match="2 is not encrypted, although step 1 is"):
        run.save(2, 2)


def test_public_metrics_need_no_private_key(tmp_path):
    save_three(Checkpoints(tmp_path, KEEP, encrypt_to=BOB_PUB, public_metrics=True))
    assert Checkpoints(tmp_path).best(WORD) == 1
    same((3, secret()), Checkpoints(tmp_path, decrypt_with=BOB).restore())


def test_dask_workers(tmp_path, client):  # noqa: F811
    array = da.from_array(np.frombuffer(BULK * 2, "u1"), MIB)
    archiver.dump(array, tmp_path, encrypt_to=BOB_PUB)
    assert_hidden(files_below(tmp_path))
    assert archiver.load(tmp_path, decrypt_with=BOB).compute().tobytes() == BULK * 2


def test_tables(tmp_path):
    rows = {f"{WORD}{n}": [WORD, np.ones(n)] for n in range(5)}
    with Session(root=tmp_path / "session") as session:
        table = session.parallelize(rows.items(), 2, include_key=True)
        archiver.dump(table, tmp_path / "a", encrypt_to=BOB_PUB)
        loaded = archiver.load(tmp_path / "a", decrypt_with=BOB)
        same(rows, dict(sorted(loaded.collect())))
    assert_hidden(files_below(tmp_path / "a"))


def test_shuffles_and_batches(tmp_path):
    archiver.dump(pa.table({WORD: range(9)}), tmp_path / "a", encrypt_to=BOB_PUB)
    keys = {"decrypt_with": BOB, "encrypt_to": CAROL_PUB}
    shuffle(tmp_path / "a", tmp_path / "b", key=WORD, salt="s", **keys)
    assert_hidden(files_below(tmp_path))
    with pytest.raises(DecryptionError):
        BatchReader(tmp_path / "b", 4)
    reader = BatchReader(tmp_path / "b", 4, features=[], labels=[WORD], decrypt_with=CAROL)
    batches = torch.utils.data.DataLoader(reader, batch_size=None, num_workers=1)
    assert sorted(n for batch in batches for n in batch.to_dict()[WORD].tolist()) == [*range(9)]
    with pytest.warns(UserWarning, match="not encrypted, although its source") as caught:
        shuffle(tmp_path / "b", tmp_path / "b", key=WORD, salt="t", decrypt_with=CAROL)
    assert caught[0].filename == __file__


def test_each_message_is_for_its_own_recipient(tmp_path):
    alice, bob, carol = (Party("p", number) for number in range(3))
    peers = {alice: ALICE_PUB, bob: BOB_PUB, carol: CAROL_PUB}
    sender = Federation(tmp_path, "job", alice, sign_with=ALICE, encrypt_to=peers)
    with pytest.raises(UsageError, match="nothing was sent"):
        sender.remote(1, "a", "b", [bob, Party("p", 9)])
    keys_of_bases = own_keys()
    sender.remote(secret(), "a", "b", [bob, carol])
    assert own_keys() == keys_of_bases
    assert_hidden(files_below(tmp_path))
    for party, key, wrong in ((bob, BOB, CAROL), (carol, CAROL, None)):
        with pytest.raises(DecryptionError):
            Federation(tmp_path, "job", party, decrypt_with=wrong).get("a", "b", [alice], 0)
        receiver = Federation(tmp_path, "job", party, peers=peers, decrypt_with=key)
        same([secret()], receiver.get("a", "b", [alice], 0))
    assert files_below(tmp_path) == {}


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_the_plugins_of_torch_and_lightning(tmp_path):
    from lightning.pytorch.plugins.environments import LightningEnvironment
    from lightning.pytorch.strategies import FSDPStrategy, ModelParallelStrategy

    from archiver.checkpoints.lightning import ArchiverIO

    state = {WORD: torch.from_numpy(secret()[WORD])}
    dcp.save(state, storage_writer=Writer(tmp_path / "a", encrypt_to=BOB_PUB))
    filled = {WORD: torch.zeros_like(state[WORD])}
    dcp.load(filled, storage_reader=Reader(tmp_path / "a", decrypt_with=BOB))
    same(state, filled)

    plugin = pickle.loads(pickle.dumps(ArchiverIO(encrypt_to=BOB_PUB, decrypt_with=BOB)))
    plugin.save_checkpoint(state, tmp_path / "b.ckpt")
    same(state, plugin.load_checkpoint(tmp_path / "b.ckpt"))
    for strategy in (FSDPStrategy(state_dict_type="sharded"), ModelParallelStrategy()):
        strategy.checkpoint_io = plugin
        with pytest.raises(UsageError, match="would not be encrypted"):
            strategy.save_checkpoint({"state_dict": state}, tmp_path / "shards")
    full = FSDPStrategy(cluster_environment=LightningEnvironment(), checkpoint_io=plugin)
    full.save_checkpoint(state, tmp_path / "full.ckpt")
    same(state, plugin.load_checkpoint(tmp_path / "full.ckpt"))
    assert_hidden(files_below(tmp_path))
