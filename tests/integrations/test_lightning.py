"""`MemoryBudget` against stock Lightning."""

import copy

import lightning
import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from torch.testing import assert_close

import scrimp
from scrimp.integrations.lightning import MemoryBudget
from tests.train_step.test_exactness import contrastive, examples, network
from tests.train_step.test_train_step import force

pytestmark = pytest.mark.filterwarnings("ignore")


class Tagger(lightning.LightningModule):
    def __init__(self, kind):
        super().__init__()
        self.net, self.kind, self.rows = network(), kind, []
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=4, ignore_index=-100)

    def loss(self, batch):
        logits, labels = self.net(batch["x"]).mT, batch["labels"]
        if self.kind == "masked":
            return (logits[:, 0].square() * (labels >= 0)).sum() / (labels >= 0).sum()
        if self.kind == "rows":
            return F.mse_loss(logits, batch["x"].mT[:, :4])
        if self.kind == "contrastive":
            return contrastive(self.net, batch["x"])[0] / len(labels)
        return F.cross_entropy(logits, labels, torch.tensor([1.0, 2, 3, 4]))

    def training_step(self, batch, batch_idx):
        self.log("loss", loss := self.loss(batch), on_epoch=True)
        self.log("rows", float(len(batch["x"])), reduce_fx="sum")
        return {"loss": loss, "classes": batch["classes"]}

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.rows.append(outputs["classes"].tolist())

    def validation_step(self, batch):
        self.accuracy(self.net(batch["x"]).mT, batch["labels"])
        self.log_dict({"valid": self.loss(batch), "accuracy": self.accuracy})

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.1, momentum=0.9)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]


def fit(module, batches, callbacks, **options):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=2, callbacks=callbacks, **quiet, **options
    )
    loader = torch.utils.data.DataLoader(batches, batch_size=None)
    trainer.fit(module, loader, loader)
    return module.state_dict(), dict(trainer.callback_metrics), module.rows


@pytest.mark.parametrize("kind", ["tokens", "masked", "rows", "contrastive"])
@pytest.mark.parametrize("options", [{}, {"accumulate_grad_batches": 2, "gradient_clip_val": 0.05}])
def test_it_equals_stock_lightning(monkeypatch, kind, options):
    force(monkeypatch, 3, -1)
    module, batches, budget = Tagger(kind), [examples() for _ in range(3)], MemoryBudget("90%")
    expected = fit(copy.deepcopy(module), batches, [], **options)
    assert_close(fit(module, batches, [budget], **options), expected, rtol=1e-4, atol=1e-6)
    assert len(budget.plan.micro_batches) == (1 if kind == "contrastive" else 3)
    assert not {"training_step", "validation_step", "log"} & set(vars(module))


def test_manual_optimisation_is_refused():
    module = Tagger("rows")
    module.automatic_optimization = False
    with pytest.raises(scrimp.InputError, match="automatic optimisation"):
        fit(module, [examples()], [MemoryBudget("90%")])


def test_stock_lightning_loads_its_checkpoint(tmp_path):
    module, saving = Tagger("rows"), lightning.pytorch.callbacks.ModelCheckpoint(tmp_path / "new")
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=1, logger=False, callbacks=[MemoryBudget("90%"), saving]
    )
    trainer.fit(module, torch.utils.data.DataLoader([examples()], batch_size=None))
    loaded = Tagger.load_from_checkpoint(saving.best_model_path, kind="rows")
    assert_close(loaded.state_dict(), module.state_dict())
