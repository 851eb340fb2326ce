import os
import warnings
from fractions import Fraction

import lightning as L
import pytest
import torch
from lightning.fabric.plugins.environments import LightningEnvironment
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import FSDPStrategy, ModelParallelStrategy
from torch.distributed.fsdp import fully_shard

import archiver
from archiver.checkpoints.lightning import ArchiverIO, load_module
from tests.checkpoints.ranks import on_ranks
from tests.fidelity.corpus import same
from tests.keys import ALICE_PUB

pytestmark = pytest.mark.filterwarnings("ignore")


class Regression(L.LightningModule):
    def __init__(self, width, rate=0.05):
        super().__init__()
        self.save_hyperparameters()
        self.layer = torch.nn.Linear(width, 1)

    def training_step(self, batch):
        loss = (self.layer(batch) - 1).square().mean()
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.hparams.rate)


def fit(folder, epochs, plugin=True, save_last=True, **options):
    torch.manual_seed(0)
    model, data = Regression(4), torch.utils.data.DataLoader(torch.randn(8, 4), batch_size=8)
    keeper = L.pytorch.callbacks.ModelCheckpoint(
        folder, monitor="loss", save_top_k=2, save_last=save_last
    )
    trainer = L.Trainer(
        accelerator="cpu",
        max_epochs=epochs,
        plugins=[ArchiverIO()] if plugin else [],
        callbacks=[keeper],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(model, data, **options)
    return model, keeper


@pytest.mark.parametrize(
    ("began_with_plugin", "save_last"), [(True, True), (True, "link"), (False, True)]
)
def test_a_trainer_keeps_the_best_and_resumes_from_the_last(tmp_path, began_with_plugin, save_last):
    straight, _ = fit(tmp_path / "straight", 6)
    fit(tmp_path / "run", 3, began_with_plugin, save_last)
    resumed, keeper = fit(tmp_path / "run", 6, save_last=save_last, ckpt_path="last")

    same(straight.state_dict(), resumed.state_dict())
    names = sorted(path.name for path in (tmp_path / "run").iterdir())
    assert names == ["epoch=4-step=5.ckpt", "epoch=5-step=6.ckpt", "last.ckpt"]
    assert archiver.open(keeper.best_model_path).version == "2.0"

    loaded = load_module(Regression, keeper.best_model_path, rate=0.5)
    assert dict(loaded.hparams) == {"width": 4, "rate": 0.5}
    same(resumed.state_dict(), loaded.state_dict())


class Sharded(Regression):
    def configure_model(self):
        fully_shard(self.layer, mesh=self.device_mesh["data_parallel"])


def fit_sharded(rank, folder):
    warnings.simplefilter("ignore")
    os.environ.update(LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    for in_shards in (False, True):
        found = []
        for name, epochs in (("straight", 4), ("run", 2), ("run", 4)):
            torch.manual_seed(0)
            model, where = Sharded(4), folder / f"{name}-{in_shards}"
            strategy = ModelParallelStrategy(2, 1, save_distributed_checkpoint=in_shards)
            trainer = L.Trainer(
                accelerator="cpu",
                devices=2,
                strategy=strategy,
                max_epochs=epochs,
                plugins=[ArchiverIO()],
                callbacks=[ModelCheckpoint(where)],
                logger=False,
                enable_progress_bar=False,
                enable_model_summary=False,
            )
            data = torch.utils.data.DataLoader(torch.randn(8, 4), batch_size=8)
            trainer.fit(model, data, ckpt_path=next(where.glob("*.ckpt"), None))
            found.append({key: each.full_tensor() for key, each in model.state_dict().items()})
        same(found[0], found[2])
        assert os.listdir(folder / f"straight-{in_shards}") == ["epoch=3-step=4.ckpt"]


def test_the_model_parallel_strategy_resumes_and_removes_its_checkpoints(tmp_path):
    assert len(on_ranks(2, fit_sharded, tmp_path)) == 2
    assert archiver.open(tmp_path / "run-False/epoch=3-step=4.ckpt").version == "2.0"


def test_the_fsdp_strategy_reads_what_it_wrote(tmp_path):
    """Training with it needs an accelerator, so this calls the strategy as the trainer does."""
    strategy = FSDPStrategy(cluster_environment=LightningEnvironment(), checkpoint_io=ArchiverIO())
    saved, path = Regression(4), tmp_path / "a.ckpt"
    strategy.save_checkpoint({"state_dict": saved.state_dict(), "rate": Fraction(1, 3)}, path)
    strategy.connect(model := Regression(4))
    assert strategy.load_checkpoint(path) == {"rate": Fraction(1, 3)}
    same(saved.state_dict(), model.state_dict())

    strategy.save_checkpoint({"state_dict": {}, "code": lambda: 1}, path)
    with pytest.raises(archiver.UntrustedError):
        strategy.load_checkpoint(path)
    assert list(tmp_path.iterdir()) == [path]


def test_a_folder_of_shards_has_no_signature_and_its_removal_keeps_a_users_file(tmp_path):
    for name in ("meta.pt", ".metadata", "__0_0.distcp", "notes.txt"):
        (tmp_path / name).touch()
    plugin = ArchiverIO(signed_by=ALICE_PUB)
    strategy = FSDPStrategy(cluster_environment=LightningEnvironment(), checkpoint_io=plugin)
    with pytest.raises(archiver.SignatureError):
        strategy.load_checkpoint(tmp_path)
    plugin.remove_checkpoint(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_load_module_refuses_other_archives_and_untrusted_code(tmp_path):
    archiver.dump({"a": 1}, tmp_path / "a")
    with pytest.raises(archiver.ArchiveError, match="not a Trainer's checkpoint"):
        load_module(Regression, tmp_path / "a")
    archiver.dump({"hyper_parameters": {"activation": lambda x: x}}, tmp_path / "b")
    with pytest.raises(archiver.UntrustedError):
        load_module(Regression, tmp_path / "b")
