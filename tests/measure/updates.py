"""Real Adam updates, with their bounds."""

import torch
from torch import nn

from lightning_llmft.measure.index import TrainingState
from lightning_llmft.measure.update.adam import AdamPrediction, AdamTensors
from lightning_llmft.pytorch.bits import words
from lightning_llmft.pytorch.writes import untraced

SETTINGS = {
    "plain": {},
    "foreach": {"foreach": True, "lr": 0.1},
    "fused": {"fused": True, "betas": (0.9, 0.95)},
    "amsgrad": {"amsgrad": True, "maximize": True},
    "penalty": {"decoupled_weight_decay": False, "weight_decay": 0.1, "fused": True, "amsgrad": True},
    "no momentum": {"betas": (0.0, 0.5), "eps": 1e-30},
    "tensors": {"lr": torch.tensor(1e-2), "betas": (torch.tensor(0.8), torch.tensor(0.999))},
    "bfloat16": {"fused": True, "dtype": torch.bfloat16},
}


class Training:
    """Gradients span ten orders of magnitude, and a tenth of them is 0."""

    def __init__(self, shapes=((70_001,), (32, 48), (1,), (0, 3)), dtype=torch.float32, **settings):
        self.generator = torch.Generator().manual_seed(0)
        weights = [self.drawn(shape).to(dtype) * 0.02 for shape in shapes]
        self.model = nn.ParameterList([*weights, self.drawn((5, 7)).to(dtype).T, torch.zeros(64, dtype=dtype)])
        self.sizes = [(4 * self.drawn(weight.shape) - 8).clamp(max=4).exp() for weight in self.model]
        settings = {"weight_decay": 0.01, "decoupled_weight_decay": True} | settings
        groups = [{"params": list(self.model)[:1]}, {"params": list(self.model)[1:], "weight_decay": 0.0}]
        self.optimizer = torch.optim.Adam(groups, **settings)
        self.state = TrainingState(self.model, lambda: [self.optimizer])

    def drawn(self, shape):
        return torch.randn(shape, generator=self.generator)

    def backward(self, scale=1.0):
        for weight, size in zip(self.model, self.sizes, strict=True):
            values = scale * size * self.drawn(weight.shape) * (self.drawn(weight.shape) > -1.3)
            weight.grad = torch.empty_like(weight).copy_(values)

    def update(self):
        tensors = AdamTensors(self.optimizer, self.state.index(), amsgrad=self.optimizer.defaults["amsgrad"])
        self.prediction = AdamPrediction(tensors, is_compiled=False)
        assert not (tensors.left_out or self.prediction.left_out)
        self.optimizer.step()
        self.written = [tensor for tensor in self.prediction.written() if tensor.numel()]

    def wrong(self):
        return self.prediction.compare(self.state.index()).result()

    def step(self, scale=1.0):
        self.backward(scale)
        self.update()
        assert not self.wrong()

    def finds(self, tensor, bit):
        """``bit`` is counted as in single precision."""
        place = tuple(int(torch.randint(size, (), generator=self.generator)) for size in tensor.shape)
        mask = torch.tensor(1 << bit - 8 * (4 - tensor.itemsize)).to(words(tensor).dtype)
        words(untraced(tensor))[place] ^= mask
        wrong = self.wrong()
        words(untraced(tensor))[place] ^= mask
        assert all(one is tensor for one in wrong)
        return bool(wrong)
