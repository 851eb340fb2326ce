import lightning as L
import pytest
import torch

import archiver
from archiver.checkpoints.lightning import ArchiverIO, load_module
from tests.fidelity.corpus import same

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


def test_load_module_refuses_other_archives_and_untrusted_code(tmp_path):
    archiver.dump({"a": 1}, tmp_path / "a")
    with pytest.raises(archiver.ArchiveError, match="not a Trainer's checkpoint"):
        load_module(Regression, tmp_path / "a")
    archiver.dump({"hyper_parameters": {"activation": lambda x: x}}, tmp_path / "b")
    with pytest.raises(archiver.UntrustedError):
        load_module(Regression, tmp_path / "b")
