"""Jobs for a child process. Each runs in the minimum that it is told, and returns that budget."""

import tempfile

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import scrimp


def at_its_minimum(work):
    """A stated minimum must work at once, so there is only one refusal."""
    try:
        work(1)
    except scrimp.BudgetTooSmall as refusal:
        budget = refusal.minimum_bytes
    work(budget)
    return budget


def stack(layers, width=1024):
    blocks = (nn.Sequential(nn.Linear(width, width), nn.GELU()) for _ in range(layers))
    return nn.Sequential(*blocks)


def squares(model, x):
    return model(x).float().square().sum(), len(x)


def train_step(folder, way):
    def work(memory):
        offload = folder if way == "offload" else None
        step = scrimp.TrainStep(model, optimizer, memory, squares, offload=offload)
        step(x)
        step.save(saved)
        step.load(saved)
        step(x)
        assert len(step.plan.micro_batches) > 1 or way != "in memory"
        assert bool(step.plan.offloaded) == bool(offload)

    model, x = stack(12), torch.randn(6, 256, 1024)
    if way == "bf16":
        model, x = model.bfloat16(), x[:, :4].bfloat16()
    optimizer = torch.optim.AdamW(model.parameters())
    with tempfile.TemporaryDirectory() as saved:
        return at_its_minimum(work)


def mostly_frozen(model, trained):
    """Gradients would otherwise leave room for a second copy of the weights."""
    for name, weight in model.named_parameters():
        weight.requires_grad_(trained in name)
    return model


def trainer(folder, family):
    import transformers as hf

    from scrimp.integrations.transformers import Trainer

    def work(memory):
        settings = {"max_steps": 2, "save_steps": 1, "eval_strategy": "steps", "eval_steps": 1}
        args = hf.TrainingArguments(folder, use_cpu=True, load_best_model_at_end=True, **settings)
        run = Trainer(model, args, train_dataset=rows, eval_dataset=rows, memory=memory)
        run.train()
        run.train(f"{folder}/checkpoint-1")

    shape = {"hidden_size": 512, "num_hidden_layers": 4, "num_attention_heads": 8}
    config = hf.AutoConfig.for_model(family, vocab_size=999, num_key_value_heads=8, **shape)
    config.num_local_experts, config.intermediate_size = 4, 2048 if family == "mixtral" else 8192
    model = mostly_frozen(hf.AutoModelForCausalLM.from_config(config), "layers.3.self_attn")
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(999, (4, 16))]
    return at_its_minimum(work)


def lightning(folder):
    import lightning

    from scrimp.integrations.lightning import MemoryBudget

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = mostly_frozen(stack(40), "39")

        def training_step(self, x):
            return torch.div(*squares(self.net, x))

        def configure_optimizers(self):
            return torch.optim.AdamW(self.net[39].parameters())

    def work(memory):
        for epochs, resume in (1, None), (2, f"{folder}/last.ckpt"):
            quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
            callbacks = [MemoryBudget(memory)]
            run = lightning.Trainer(
                accelerator="cpu", max_epochs=epochs, callbacks=callbacks, **quiet
            )
            run.fit(module, torch.utils.data.DataLoader(torch.randn(8, 1024), 8), ckpt_path=resume)
            run.save_checkpoint(f"{folder}/last.ckpt")

    module = Module()
    return at_its_minimum(work)


def sizes_from_values(how):
    def loss(model, batch):
        x, lengths = batch
        values = {"tolist": lambda: lengths.tolist(), "numpy": lambda: lengths.numpy()}
        longest = int(max(values.get(how, lambda: lengths)()))
        is_real = torch.arange(longest) < torch.as_tensor(lengths)[:, None]
        return (model(x[:, :longest]).tanh().sum(2) * is_real).sum(), len(x)

    def work(memory):
        step = scrimp.TrainStep(model, torch.optim.SGD(model.parameters()), memory, loss)
        step((torch.randn(6, 8000, 2), form([10, 10, 8000, 10, 7000, 7500])))
        assert len(step.plan.micro_batches) > 1, step.plan.unsplit_because

    form = {"list": list, "array": np.array}.get(how, torch.tensor)
    model = nn.Linear(2, 1024)
    return at_its_minimum(work)


class ChunkedScores(torch.autograd.Function):
    """A loss's own way around the logits, which slices the head's weight as TRL's does."""

    @staticmethod
    def forward(ctx, hidden, weight):
        ctx.save_for_backward(hidden, weight)
        return sum(
            (hidden @ weight[at : at + 8192].T).tanh().sum(1) for at in range(0, len(weight), 8192)
        )

    @staticmethod
    def backward(ctx, grad):
        hidden, weight = ctx.saved_tensors
        grads = torch.zeros_like(hidden), torch.zeros(weight.shape)
        for at in range(0, len(weight), 8192):
            inner = (1 - (hidden @ weight[at : at + 8192].T).tanh().square()) * grad[:, None]
            grads[0].addmm_(inner, weight[at : at + 8192])
            grads[1][at : at + 8192] += inner.T @ hidden
        return grads


def own_autograd_function(folder):
    def loss(model, x):
        return ChunkedScores.apply(model[0](x).flatten(0, 1), model[1].weight).sum(), len(x)

    def work(memory):
        step = scrimp.TrainStep(model, optimizer, memory, loss, offload=folder)
        step(torch.randn(3, 320, 512))
        assert len(step.plan.micro_batches) > 1, step.plan.unsplit_because

    model = nn.ModuleList([stack(2, 512), nn.Linear(512, 65536, bias=False)])
    optimizer = torch.optim.SGD(model.parameters())
    return at_its_minimum(work)


def llava(*images):
    import transformers as hf

    def work(memory):
        scrimp.TrainStep(model, torch.optim.SGD(model.parameters()), memory)(batch)

    shape = {"num_hidden_layers": 2, "num_attention_heads": 2}
    vision = hf.CLIPVisionConfig(hidden_size=16, image_size=32, patch_size=8, **shape)
    text = hf.LlamaConfig(vocab_size=100, hidden_size=256, intermediate_size=512, **shape)
    config = hf.LlavaConfig(vision_config=vision, text_config=text, image_token_index=99)
    model = hf.LlavaForConditionalGeneration(config).train()
    ids = torch.randint(99, (4, 512))
    for row, count in zip(ids, images, strict=True):
        row[: 16 * int(count)] = 99
    batch = {"input_ids": ids, "labels": ids, "pixel_values": torch.randn(4, 3, 32, 32)}
    return at_its_minimum(work)


def long_row(length, *budgets):
    """Return the minimum that each budget is told. With none, train in the minimum."""
    import transformers as hf

    def work(memory):
        scrimp.TrainStep(model, optimizer, memory)({"input_ids": ids, "labels": ids})

    shape = {"hidden_size": 64, "intermediate_size": 256, "num_attention_heads": 2}
    model = hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=999, num_hidden_layers=2, **shape))
    optimizer, ids = torch.optim.AdamW(model.parameters()), torch.randint(999, (1, int(length)))
    minimums = []
    for budget in budgets:
        try:
            work(int(budget))
        except scrimp.BudgetTooSmall as refusal:
            minimums.append(refusal.minimum_bytes)
    return minimums if budgets else at_its_minimum(work)


def hoarding():
    def loss(model, x):
        np.ones(2**25)  # 256 MiB that no probe sees
        return F.mse_loss(model(x), x, reduction="sum"), len(x)

    model = nn.Linear(2, 2)
    with scrimp.measure() as usage:
        pass
    budget = usage.peak_bytes + 192 * 2**20
    scrimp.TrainStep(model, torch.optim.SGD(model.parameters()), budget, loss)(torch.ones(2, 2))
    return budget
