"""`MemoryBudget` against stock Lightning."""

import copy
import json
import math

import lightning
import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from torch.testing import assert_close

import scrimp
from scrimp.integrations.lightning import MemoryBudget
from tests.support import in_a_child, run_ranks
from tests.train_step.losses import contrastive, examples, network
from tests.train_step.optimizers import Lion, doubling_loss, with_a_gain
from tests.train_step.plain import force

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


class Logging(Tagger):
    def training_step(self, batch, batch_idx):
        logits, labels = self.net(batch["x"]).mT, batch["labels"]
        loss = F.cross_entropy(logits, labels)
        value = LOGGED[self.kind][0](self, loss, logits, labels)
        if self.kind.startswith("returned"):
            return {"loss": loss, "value": value}
        self.log("value", value)
        return loss

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.rows.append(float(outputs.get("value", self.trainer.callback_metrics.get("value"))))


def hits(logits, labels):
    return (logits.argmax(1) == labels).float()


def metric(module, logits, labels):
    module.accuracy(logits, labels)
    return module.accuracy


# Each number, and whether the batch can still be split.
LOGGED = {
    "loss as a float": (lambda m, loss, y, t: loss.item(), True),
    "rate": (lambda m, loss, y, t: m.optimizers().param_groups[0]["lr"], True),
    "mean over positions": (lambda m, loss, y, t: 100 * y.square().mean(), True),
    "mean over labels": (lambda m, loss, y, t: hits(y, t)[t >= 0].mean(), True),
    "quotient": (lambda m, loss, y, t: hits(y, t).sum() / (t >= 0).sum(), True),
    "returned mean": (lambda m, loss, y, t: y.abs().mean(), True),
    "perplexity": (lambda m, loss, y, t: loss.exp(), False),
    "perplexity as a float": (lambda m, loss, y, t: math.exp(loss.item()), False),
    "largest": (lambda m, loss, y, t: y.max(), False),
    "labels": (lambda m, loss, y, t: (t >= 0).sum().float(), False),
    "rows": (lambda m, loss, y, t: float(len(t)), False),
    "by NumPy": (lambda m, loss, y, t: len(set(y.argmax(1).numpy().ravel())) / 4, False),
    "metric": (lambda m, loss, y, t: metric(m, y, t), False),
    "returned norm": (lambda m, loss, y, t: y.norm(), False),
}


@pytest.mark.parametrize("kind", LOGGED)
def test_a_logged_number_is_right_or_the_batch_stays_whole(monkeypatch, kind):
    force(monkeypatch, 3)
    module, batches, budget = Logging(kind), [examples()], MemoryBudget("90%")
    options = {"limit_val_batches": 0}
    expected = fit(copy.deepcopy(module), batches, [], **options)
    assert_close(fit(module, batches, [budget], **options), expected, rtol=1e-4, atol=1e-6)
    assert len(budget.plan.micro_batches) == (3 if LOGGED[kind][1] else 1)


def test_evaluation_with_a_metric_is_still_split(monkeypatch):
    force(monkeypatch, 3)
    module, sizes = Tagger("tokens"), []
    module.net.register_forward_hook(lambda _, __, out: sizes.append(len(out)))
    trainer = lightning.Trainer(accelerator="cpu", logger=False, callbacks=[MemoryBudget("90%")])
    trainer.validate(module, torch.utils.data.DataLoader([examples()], batch_size=None))
    assert set(sizes) == {2, 3}


def test_dropout_follows_lightnings_seed_in_any_budget(monkeypatch):
    def trained(micro_batches, seed):
        force(monkeypatch, micro_batches)
        lightning.seed_everything(seed)
        return fit(copy.deepcopy(module), batches, [MemoryBudget("90%")], limit_val_batches=0)[0]

    monkeypatch.setenv("PL_GLOBAL_SEED", "0")  # so that it is put back
    module, batches = Tagger("tokens"), [examples()]
    module.net.insert(1, torch.nn.Dropout())
    assert_close(trained(3, seed=1), whole := trained(1, seed=1))
    assert not torch.allclose(trained(1, seed=2)["net.0.0.weight"], whole["net.0.0.weight"])


class Halved(lightning.LightningModule):
    def __init__(self, after_each=lambda: None):
        super().__init__()
        self.net, self.after_each = with_a_gain(), after_each

    def training_step(self, batch):
        return torch.div(*doubling_loss(self.net, batch))

    def configure_optimizers(self):
        return Lion(self.parameters(), 1e-4, self.after_each)


def halved(steps, folder, module=None, resume=None, **options):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    options |= {"accelerator": "cpu", "precision": "bf16-true", "max_steps": steps}
    trainer = lightning.Trainer(callbacks=[MemoryBudget("40%")], **quiet, **options)
    batch = torch.randn(8, 16, generator=torch.Generator().manual_seed(0))
    module = module or Halved()
    trainer.fit(module, torch.utils.data.DataLoader([batch] * 4, batch_size=None), ckpt_path=resume)
    trainer.save_checkpoint(f"{folder}/last.ckpt")
    return trainer.optimizers[0].state[module.net[1].weight]["master_weight"].tolist()


@pytest.mark.parametrize("accumulation", [1, 2])
def test_bf16_weights_have_masters_that_a_checkpoint_keeps(tmp_path, accumulation):
    halved(4, tmp_path, accumulate_grad_batches=accumulation)
    masters = halved(8, tmp_path, resume=tmp_path / "last.ckpt")
    assert masters == pytest.approx([1.0008] * 16, abs=1e-5)


def halved_on_ranks(folder):
    return halved(4, folder, strategy="ddp", devices=2)


@pytest.mark.slow
def test_bf16_weights_have_masters_under_ddp(tmp_path):
    printed = run_ranks(2, *in_a_child(halved_on_ranks, tmp_path))
    for out, _ in printed:
        assert json.loads(out.splitlines()[-1]) == pytest.approx([1.0004] * 16, abs=1e-5)


def test_a_step_that_failed_half_way_is_not_saved(tmp_path):
    module = Halved(lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        halved(1, tmp_path, module)
    assert module.net[0].weight.dtype == torch.bfloat16
    with pytest.raises(scrimp.ScrimpError, match="stopped half way"):
        module.trainer.save_checkpoint(tmp_path / "torn.ckpt")
