"""python -m benchmarks.abft.speed

The time that each scheme adds to a forward pass, beside computing every product twice. The variants share their
weights and take turns in one process. Run it on an idle machine.
"""

import itertools
import statistics
import time
from collections.abc import Callable
from unittest import mock

import torch
from torch import nn

from benchmarks.abft.workloads import hardware, language_model, parser_for, passages, sharing_weights
from lightning_llmft import abft
from lightning_llmft.abft.roofline import wait_for
from lightning_llmft.finetune.pretrained import cache_argument
from lightning_llmft.pytorch.products import is_product

VARIANTS = ("none", "global", "fused", "auto", "global without a compiler", "twice")
# The top network of a recommendation model, as in MLPerf's DLRM.
MLP_WIDTHS = (479, 1024, 1024, 512, 256, 1)


def variants_of(model: nn.Module) -> dict[str, nn.Module]:
    models = {name: sharing_weights(model) for name in VARIANTS}
    for scheme in ("global", "fused", "auto"):
        abft.protect(models[scheme], scheme, verbose=False)
    with mock.patch("lightning_llmft.abft.cpu.library", lambda: None):
        abft.protect(models["global without a compiler"], "global", verbose=False)
    for layer in filter(is_product, models["twice"].modules()):
        layer.register_forward_hook(compute_again)
    return models


def compute_again(layer: nn.Module, inputs: tuple, output: torch.Tensor) -> None:
    assert torch.equal(layer.forward(*inputs), output)


def compare(label: str, models: dict[str, nn.Module], run: Callable[[nn.Module], object], options) -> None:
    times: dict[str, list[float]] = {name: [] for name in models}
    for model in [*models.values()] * 2:
        run(model)
    deadline, turns = time.perf_counter() + options.seconds, torch.Generator().manual_seed(0)
    while len(times["none"]) < 4 or time.perf_counter() < deadline:
        for name in (VARIANTS[index] for index in torch.randperm(len(VARIANTS), generator=turns)):
            started = time.perf_counter()
            run(models[name])
            wait_for(options.device)
            times[name].append(time.perf_counter() - started)
    cells = []
    for name in VARIANTS[1:]:
        added = [100 * (mine / bare - 1) for mine, bare in zip(times[name], times["none"], strict=True)]
        low, median, high = statistics.quantiles(added)
        cells.append(f"{median:+.1f}% ({low:+.0f} to {high:+.0f})")
    bare = f"{statistics.median(times['none']) * 1e3:.3g} ms"
    print(f"| {label} | {len(times['none'])} | {bare} | {' | '.join(cells)} |", flush=True)


def time_language_model(name: str, options) -> None:
    models = variants_of(language_model(name, options.device))
    prompt, short = passages(name, options.text, options.tokens, options.device)[0], name.rpartition("/")[2]
    compare(f"{short}, prefill", models, lambda model: model(prompt, use_cache=True), options)
    cache = models["none"](prompt, use_cache=True).past_key_values

    argument = cache_argument(models["none"])

    def decode(model: nn.Module) -> None:
        model(prompt[:, -1:], **{argument: cache})
        cache.crop(-1)

    compare(f"{short}, decode", models, decode, options)


@torch.inference_mode()
def main(argv: list[str] | None = None) -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--tokens", type=int, default=256, help="in the prompt")
    parser.add_argument("--seconds", type=float, default=60, help="for each row")
    options = parser.parse_args(argv)
    print(f"fp32; {hardware(options.device)}. Added time: median, and quartiles.")
    print(f"| Pass | Rounds | Bare | {' | '.join(VARIANTS[1:])} |\n{'|---' * (len(VARIANTS) + 2)}|")
    for name in options.models:
        time_language_model(name, options)
    torch.manual_seed(0)
    layers = [part for sizes in itertools.pairwise(MLP_WIDTHS) for part in (nn.Linear(*sizes), nn.ReLU())]
    models, options.seconds = variants_of(nn.Sequential(*layers[:-1]).to(options.device)), options.seconds / 6
    for size in (1, 8):
        batch = torch.randn(size, MLP_WIDTHS[0], device=options.device)
        compare(f"MLP, batch of {size}", models, lambda model, batch=batch: model(batch), options)


if __name__ == "__main__":
    main()
