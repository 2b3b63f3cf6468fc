"""The ways in which people write ``training_step`` under manual optimization."""

import torch
from torch import nn

from tests.support import VOCABULARY, WIDTH, TinyLM


class ZeroBefore(TinyLM):
    """``updates`` is by how much ``global_step`` grows in a step."""

    updates = 1

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def configure_optimizers(self):
        optimizers = self.all_optimizers()
        return optimizers, [torch.optim.lr_scheduler.ExponentialLR(one, 0.99) for one in optimizers]

    def all_optimizers(self):
        return [self.optimizer()]

    def training_step(self, batch, batch_idx):
        optimizer = self.optimizers()
        optimizer.zero_grad()
        self.manual_backward(loss := self.loss(batch))
        self.clip_gradients(optimizer, 0.5, "norm")
        optimizer.step()
        self.lr_schedulers().step()
        self.log("loss", loss, on_step=True, on_epoch=True)
        return loss


class ZeroAfter(ZeroBefore):
    def training_step(self, batch, batch_idx):
        optimizer = self.optimizers()
        self.log("loss", loss := self.loss(batch), on_step=True, on_epoch=True)
        self.manual_backward(loss)
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
        if self.trainer.is_last_batch:
            self.lr_schedulers().step()


class Closure(ZeroBefore):
    def training_step(self, batch, batch_idx):
        optimizer = self.optimizers()

        def closure():
            optimizer.zero_grad()
            self.manual_backward(loss := self.loss(batch))
            return loss

        optimizer.step(closure=closure)
        self.lr_schedulers().step()
        self.log("peak", self.head.weight.max())


class Accumulates(ZeroBefore):
    """An epoch of 10 batches leaves one over for the next."""

    def training_step(self, batch, batch_idx):
        optimizer, steps = self.optimizers(), batch_idx % 3 == 2
        with optimizer.toggle_model(sync_grad=steps):
            self.manual_backward((loss := self.loss(batch)) / 3)
        if steps:
            self.clip_gradients(optimizer, 0.01, "value")
            optimizer.step()
            optimizer.zero_grad()
            self.lr_schedulers().step()
            self.log("loss", loss)


class MuonAndAdamW(ZeroBefore):
    updates = 2

    def all_optimizers(self):
        matrices = [weight for weight in self.blocks.parameters() if weight.dim() == 2]
        rest = [weight for weight in self.parameters() if not any(weight is one for one in matrices)]
        muon = getattr(torch.optim, "Muon", torch.optim.RMSprop)  # since PyTorch 2.9
        return [muon(matrices, lr=3e-3), torch.optim.AdamW(rest, lr=3e-3)]

    def stepped(self):
        return self.optimizers()

    def training_step(self, batch, batch_idx):
        self.manual_backward(loss := self.loss(batch))
        for optimizer, scheduler in zip(self.stepped(), self.lr_schedulers(), strict=True):
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
        self.log("loss", loss, on_step=True, on_epoch=True)


class CountedOnce(MuonAndAdamW):
    """Steps one optimizer past Lightning, so that ``global_step`` counts batches."""

    updates = 1

    def stepped(self):
        muon, adam = self.optimizers()
        return muon.optimizer, adam


class Gan(ZeroBefore):
    """The generator's pass reads the critic as it has just been updated, and uses a graph from before that."""

    updates = 2

    def __init__(self):
        super().__init__()
        self.critic = nn.Sequential(nn.Linear(VOCABULARY, WIDTH), nn.Tanh(), nn.Dropout(0.1), nn.Linear(WIDTH, 1))

    def all_optimizers(self):
        own = [weight for name, weight in self.named_parameters() if not name.startswith("critic")]
        return [torch.optim.Adam(self.critic.parameters(), lr=3e-3), torch.optim.AdamW(own, lr=3e-3)]

    def critic_loss(self, batch, fake):
        real = nn.functional.one_hot(batch[:, 1:], VOCABULARY).float()
        scores = self.critic(torch.cat([-real, fake.detach()])).float()
        return nn.functional.softplus(scores).mean()

    def generator_loss(self, batch, fake):
        fit = nn.functional.nll_loss(fake.log().flatten(0, 1), batch[:, 1:].flatten())
        return fit + nn.functional.softplus(-self.critic(fake).float()).mean()

    def fake(self, batch):
        return self(batch[:, :-1]).float().softmax(-1)

    def training_step(self, batch, batch_idx):
        critic, generator = self.optimizers()
        fake = self.fake(batch)
        critic.zero_grad()
        self.manual_backward(first := self.critic_loss(batch, fake))
        critic.step()
        self.critic[3].weight.data.clamp_(-0.2, 0.2)
        generator.zero_grad()
        self.manual_backward(second := self.generator_loss(batch, fake))
        generator.step()
        for scheduler in self.lr_schedulers():
            scheduler.step()
        self.log_dict({"critic": first, "loss": second}, on_step=True, on_epoch=True)


class ToggledGan(Gan):
    """With closures. The generator adds up two batches, so its gradients outlast the critic's update."""

    updates = 1.5

    def training_step(self, batch, batch_idx):
        critic, generator = self.optimizers()

        def train_critic():
            self.manual_backward(loss := self.critic_loss(batch, self.fake(batch)))
            self.log("critic", loss)

        with self.toggled_optimizer(critic):
            critic.step(closure=train_critic)
            critic.zero_grad()
        self.toggle_optimizer(generator)
        self.manual_backward(loss := self.generator_loss(batch, self.fake(batch)))
        if batch_idx % 2:
            generator.step()
            generator.zero_grad()
        self.untoggle_optimizer(generator)
        self.log("loss", loss)


RECIPES = {one.__name__: one for one in (ZeroBefore, ZeroAfter, Closure, Accumulates, MuonAndAdamW, CountedOnce)}
RECIPES |= {one.__name__: one for one in (Gan, ToggledGan)}


def step_of(recipe, number):
    """The ``global_step`` at which a recipe's step of that number begins."""
    return int(number * recipe.updates)
