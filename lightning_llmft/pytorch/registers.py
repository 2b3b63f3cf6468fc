"""State that is read and written as a whole: random generators, and whatever users register."""

import copy
import pickle
import random
from collections.abc import Callable
from itertools import repeat
from operator import attrgetter, is_not
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)


class Register(NamedTuple):
    read: Callable[[], Any]
    write: Callable[[Any], object]


def generator_register(generator: Any) -> Register:
    if isinstance(generator, random.Random):
        return Register(generator.getstate, generator.setstate)
    if isinstance(generator, np.random.Generator):
        bits = generator.bit_generator
        return Register(lambda: bits.state, lambda state: setattr(bits, "state", state))
    return Register(generator.get_state, generator.set_state)


def generator_state(generator: Any) -> bytes:
    """For comparing."""
    state = generator_register(generator).read()
    return pickle.dumps(state.numpy() if isinstance(state, torch.Tensor) else state)


def global_generators(devices: set[torch.device]) -> list[Register]:
    registers = [
        Register(random.getstate, random.setstate),
        Register(np.random.get_state, np.random.set_state),
        generator_register(torch.default_generator),
    ]
    return registers + [_device_generator(device) for device in devices if device.type not in ("cpu", "meta")]


def _device_generator(device: torch.device) -> Register:
    backend = torch.get_device_module(device)
    return Register(lambda: backend.get_rng_state(device), lambda state: backend.set_rng_state(state, device))


def register_for(value: Any) -> Register | None:
    """A register for a generator, or for an object that can save and load itself."""
    if isinstance(value, GENERATORS):
        return generator_register(value)
    if hasattr(value, "state_dict") and hasattr(value, "load_state_dict") and value.state_dict():
        return Register(
            lambda: copy.deepcopy(value.state_dict()),
            lambda state: value.load_state_dict(copy.deepcopy(state)),
        )
    return None


def training_modes(members: Callable[[], tuple[list[nn.Module], list[Any]]]) -> Register:
    """Which modules are in training mode, and which parameters are frozen."""

    def read() -> Any:
        modules, weights = members()
        trainable = list(map(attrgetter("requires_grad"), weights))
        return modules, list(map(attrgetter("training"), modules)), weights, trainable

    def write(state: Any) -> None:
        for module, mode in zip(*state[:2], strict=True):
            if module.training != mode:  # setting an attribute of a module is slow
                module.training = mode
        for weight, trainable in zip(*state[2:], strict=True):
            weight.requires_grad_(trainable)

    return Register(read, write)


def existing_gradients(parameters: Callable[[], list[Any]]) -> Register:
    """Under ``zero_grad(set_to_none=False)``, having a gradient at all decides whether a weight decays."""

    def read() -> Any:
        weights = parameters()
        return weights, list(map(is_not, map(attrgetter("grad"), weights), repeat(None)))

    def write(state: Any) -> None:
        for weight, had_gradient in zip(*state, strict=True):
            if not had_gradient:
                weight.grad = None
            elif weight.grad is None:
                weight.grad = torch.zeros_like(weight)

    return Register(read, write)
