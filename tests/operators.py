"""A device that errs inside operators. It keeps its state where no rewind reaches it."""

import sys
from collections import Counter

import lightning as L
import torch
from torch.utils._python_dispatch import TorchDispatchMode


def zero_some(result):
    result.view(-1)[:256:8] = 0


def flip_last_bits(result):
    words = result.view(-1).view(torch.int32 if result.itemsize == 4 else torch.int16)
    words ^= torch.randint(2, words.shape, generator=torch.Generator().manual_seed(result.numel()), dtype=words.dtype)


def erring(operator, strikes, change=zero_some):
    """Makes callbacks that ``change`` the result of a forward ``operator`` where ``strikes(step, count)``.

    ``count`` is how often it has run in that step, in both forward passes and in replays.
    """

    def make():
        now, counts = [0], Counter()

        class Device(TorchDispatchMode):
            def __torch_dispatch__(self, called, types, args=(), kwargs=None):
                result = called(*args, **(kwargs or {}))
                if called.overloadpacket.__name__ == operator and _is_forward():
                    counts[now[0]] += 1
                    if strikes(now[0], counts[now[0]] - 1):
                        change(result)
                return result

        modes = [Device()]

        class Erring(L.Callback):
            def on_train_start(self, *_):
                modes[0].__enter__()

            def on_train_batch_start(self, trainer, *_):
                now[0] = trainer.global_step

            def on_train_end(self, *_):
                modes[0].__exit__(None, None, None)

            on_exception = on_train_end

        return Erring()

    return make


def _is_forward():
    frame = sys._getframe()
    while frame and frame.f_code.co_name not in ("forward", "_engine_run_backward"):
        frame = frame.f_back
    return frame is not None and frame.f_code.co_name == "forward"
