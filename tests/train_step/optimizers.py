"""An optimizer that scrimp does not know, and a loss with a weight of its own."""

import torch
import torch.nn.functional as F
from torch import nn


class Lion(torch.optim.Optimizer):
    """An optimizer that scrimp does not know, and that does something after each weight."""

    def __init__(self, weights, lr=1e-5, after_each=lambda: None):
        super().__init__(weights, {"lr": lr})
        self.after_each = after_each

    @torch.no_grad()
    def step(self, closure=None):
        with torch.enable_grad():
            loss = closure and closure()
        for group in self.param_groups:
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                if not self.state[weight]:
                    self.state[weight]["momentum"] = torch.zeros_like(weight)
                momentum = self.state[weight]["momentum"].lerp_(weight.grad, 0.1)
                weight.sub_(momentum.sign(), alpha=group["lr"])
                self.after_each()
        return loss


def doubling_loss(model, x):
    return F.mse_loss(model(x).float(), 2 * x.float(), reduction="sum"), x.numel()


def with_a_gain():
    model = nn.Sequential(nn.Linear(16, 16, bias=False), nn.RMSNorm(16, eps=1e-6))
    nn.init.eye_(model[0].weight)
    return model
