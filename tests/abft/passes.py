"""One forward and backward pass under the checks of training, without a trainer."""

import random
from contextlib import ExitStack

import torch

from lightning_llmft.abft.protection import Protection
from lightning_llmft.abft.training import TrainingChecks
from lightning_llmft.faults.tap import strike_product

PRODUCTS = ["forward", "input_grad", "weight_grad"]


def doubled(product, layer=""):
    """The largest element of that layer's first such result."""

    def install(model, hooks):
        struck = []

        def strike(result):
            if not struck:
                struck.append(place := torch.unravel_index(result.abs().argmax(), result.shape))
                result.data[place] *= 2

        strike_product(model.get_submodule(layer), product, strike, random.Random(0), hooks)

    return install


def checked_pass(model, x, faults=(), autocast=False, *, checks=True, say=None):
    """The output, the gradients and the mismatches."""
    x = x.clone().requires_grad_(x.is_floating_point())
    with ExitStack() as stack:
        if checks:
            training = TrainingChecks(stack.enter_context(Protection(model, "global", False, say)))
            training.attach()
        for install in faults:
            install(model, stack)
        with torch.autocast(x.device.type, torch.bfloat16, enabled=autocast):
            output = model(x)
        output = getattr(output, "logits", output)
        direction = torch.randn(output.shape, generator=torch.Generator().manual_seed(0)).to(output)
        sources = [one for one in (x, *model.parameters()) if one.requires_grad]
        gradients = torch.autograd.grad(output, sources, direction)
        return output.detach(), gradients, training.take().result() if checks else []
