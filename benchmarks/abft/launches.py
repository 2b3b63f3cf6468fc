"""python -m benchmarks.abft.launches

What MatmulChecker adds to one micro-batch on a GPU's path: operators and launches, and the most memory that the checks
hold at once. The model has shapes but no values, and no kernel runs, so any machine gives the same figures.
"""

import argparse
import sys
import weakref
from collections import Counter
from contextlib import ExitStack, nullcontext
from typing import Any
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoConfig, AutoModelForCausalLM

from lightning_llmft.abft import backends, tables, triton_checks
from lightning_llmft.abft.protection import Protection
from lightning_llmft.abft.training import TrainingChecks

_LLAMA = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
MODELS: dict[str, dict[str, Any]] = {
    "Llama 3 8B": _LLAMA | {"model_type": "llama", "vocab_size": 128256},
    "Mixtral 8x7B": _LLAMA | {"model_type": "mixtral", "vocab_size": 32000, "experts_implementation": "grouped_mm"},
}
_CHECKS = {f"lightning_llmft.abft.{name}" for name in ("backends", "product", "tables", "triton_checks")}
# CUDA's allocator hands out multiples of this.
_GRAIN = 512


class Ledger(TorchDispatchMode):
    """Counts all operators, and follows the memory of those that the checks call."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: Counter[str] = Counter()
        self.held = self.peak = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        is_view = any(one.alias_info and not one.alias_info.is_write for one in func._schema.returns)
        self.calls["views" if is_view else "others"] += 1
        if not any(one.alias_info for one in func._schema.returns) and _is_in_a_check():
            for storage in (one.untyped_storage() for one in tree_leaves(result) if isinstance(one, torch.Tensor)):
                self._change(size := -(-storage.nbytes() // _GRAIN) * _GRAIN)
                weakref.finalize(storage, self._change, -size)
        return result

    def _change(self, size: int) -> None:
        self.held += size
        self.peak = max(self.peak, self.held)


def _is_in_a_check() -> bool:
    frame: Any = sys._getframe()
    while frame and frame.f_globals["__name__"] not in _CHECKS:
        frame = frame.f_back
    return frame is not None


def model_of(name: str, layers: int) -> torch.nn.Module:
    with torch.device("meta"):
        config = AutoConfig.for_model(**MODELS[name], num_hidden_layers=layers)
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def micro_batch(model: torch.nn.Module, tokens: int, path: str | None) -> Ledger:
    inputs, ledger = torch.zeros(1, tokens, dtype=torch.long, device="meta"), Ledger()
    mask = torch.zeros(1, 1, tokens, tokens, dtype=torch.bool, device="meta")  # or transformers would read values
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(backends, "has_triton", lambda _: path == "Triton"))
        stack.enter_context(mock.patch.object(triton_checks, "launch", lambda *_: ledger.calls.update(["launches"])))
        # Autocast does not know the device "meta".
        stack.enter_context(mock.patch.object(torch, "is_autocast_enabled", lambda *_: False))
        stack.enter_context(mock.patch.object(torch, "autocast", lambda *_, **__: nullcontext()))
        tables.signs.cache_clear()
        triton_checks._zeros.clear()
        if path:
            TrainingChecks(stack.enter_context(Protection(model, "global", False, None))).attach()
        model.zero_grad()
        with ledger:
            model(inputs, attention_mask=mask, use_cache=False).logits.float().sum().backward()
    return ledger


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, nargs="+", default=[4096, 8192])
    parser.add_argument("--layers", type=int, default=32)
    options = parser.parse_args(argv)
    print("| Model | Tokens | Checks in | Triton launches | Other operators | Views | Scratch |\n" + "|---" * 7 + "|")
    for name, settings in MODELS.items():
        model = model_of(name, options.layers)
        for tokens in options.tokens:
            bare = micro_batch(model, tokens, None)
            # Without Triton, the experts' rows would have to be read from the device.
            for path in ("Triton",) if "experts_implementation" in settings else ("Triton", "PyTorch"):
                ledger = micro_batch(model, tokens, path)
                added = (f"{ledger.calls[kind] - bare.calls[kind]:,}" for kind in ("launches", "others", "views"))
                print(
                    f"| {name} | {tokens:,} | {path} | {' | '.join(added)} | {ledger.peak / 1e6:,.0f} MB |", flush=True
                )


if __name__ == "__main__":
    main()
