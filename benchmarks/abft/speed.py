"""python -m benchmarks.abft.speed

The comparison of Kosaian and Rashmi (SC '21): the time that each scheme adds to a forward pass of a ResNet, of a
recommendation model's MLP and of a language model. The variants share their weights and take turns in one process.
Run it on an idle machine.
"""

import itertools
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from benchmarks.abft.workloads import RESNET, hardware, language_model, parser_for, passages, resnet, sharing_weights
from lightning_llmft import abft
from lightning_llmft.abft.convolution import ConvolutionProduct
from lightning_llmft.abft.linear import CheckedLinear
from lightning_llmft.abft.product import Product
from lightning_llmft.abft.roofline import wait_for
from lightning_llmft.finetune.pretrained import cache_argument
from lightning_llmft.pytorch.multiplications import Convolution, Geometry
from lightning_llmft.pytorch.products import has_products, is_transposed

SCHEMES = ("global", "fused", "auto")
SAME_KERNELS = "auto's kernels, unchecked"
# The top network of a recommendation model, as in MLPerf's DLRM.
MLP_WIDTHS = (479, 1024, 1024, 512, 256, 1)
Run = Callable[[nn.Module], object]


def compute_again(layer: nn.Module, inputs: tuple, output: torch.Tensor) -> None:
    assert torch.equal(layer.forward(*inputs), output)


def unchecked_kernel(layer: Any, size: Any) -> Callable[[torch.Tensor], torch.Tensor]:
    """The CPU's fused kernel as a plain product."""
    module = layer.module
    if isinstance(layer, CheckedLinear):
        product = Product(module.weight.T if is_transposed(module) else module.weight, module.bias, torch.float32)
        product._kernels._plan.signs = None
        return lambda x: product.fused(x, size)[0]
    call = Convolution(None, module.weight, module.bias, Geometry(module.stride, module.padding, module.dilation, 1))
    product = ConvolutionProduct(call, torch.float32)
    product._kernels._plan.signs = None
    return lambda x: product.fused(call._replace(left=x), size)[0]


def variants_of(model: nn.Module, run: Run, device: torch.device) -> tuple[dict[str, nn.Module], str]:
    """Also how many layers `auto` has given to `fused`."""
    models = {name: sharing_weights(model) for name in ("none", *SCHEMES, "twice")}
    handles = {scheme: abft.protect(models[scheme], scheme, verbose=False) for scheme in SCHEMES}
    for layer in filter(has_products, models["twice"].modules()):
        layer.register_forward_hook(compute_again)
    for variant in [*models.values()] * 2:
        run(variant)
    layers = handles["auto"]._layers
    fused = [(layer, size) for layer in layers for size, scheme in layer.schemes.items() if scheme == "fused"]
    if fused and device.type == "cpu":
        models[SAME_KERNELS] = sharing_weights(model)
        for layer, size in fused:
            models[SAME_KERNELS].get_submodule(layer.name).forward = unchecked_kernel(layer, size)
    return models, f"{len(fused)} of {len(layers)}"


def compare(label: str, model: nn.Module, run: Run, seconds: float, device: torch.device) -> None:
    models, chosen = variants_of(model, run, device)
    times: dict[str, list[float]] = {name: [] for name in models}
    deadline, turns = time.perf_counter() + seconds, torch.Generator().manual_seed(0)
    while len(times["none"]) < 4 or time.perf_counter() < deadline:
        for name in (list(models)[index] for index in torch.randperm(len(models), generator=turns)):
            started = time.perf_counter()
            run(models[name])
            wait_for(device)
            times[name].append(time.perf_counter() - started)

    def added(name: str, baseline: str = "none") -> list[float]:
        return statistics.quantiles([mine / bare - 1 for mine, bare in zip(times[name], times[baseline], strict=True)])

    # The paper's baseline is the same kernel without its checks.
    own = added("auto", SAME_KERNELS if SAME_KERNELS in models else "none")
    gain = "1" if chosen.startswith("0 ") else f"{added('global')[1] / own[1]:.2f}" if own[1] > 0 else "unresolved"
    spreads = (*map(added, (*SCHEMES, "twice")), own)
    cells = " | ".join(f"{median:+.1%} ({100 * low:+.0f} to {100 * high:+.0f})" for low, median, high in spreads)
    bare = f"{statistics.median(times['none']) * 1e3:.3g} ms"
    print(f"| {label} | {len(times['none'])} | {bare} | {cells} | {chosen} | {gain} |", flush=True)


def time_language_model(name: str, options: Any) -> None:
    model, device = language_model(name, options.device), options.device
    prompt, short = passages(name, options.text, options.tokens, device)[0], name.rpartition("/")[2]
    compare(f"{short}, prefill", model, lambda variant: variant(prompt, use_cache=True), options.seconds, device)
    cache, argument = model(prompt, use_cache=True).past_key_values, cache_argument(model)

    def decode(variant: nn.Module) -> None:
        variant(prompt[:, -1:], **{argument: cache})
        cache.crop(-1)

    compare(f"{short}, decode", model, decode, options.seconds / 3, device)


@torch.inference_mode()
def main(argv: list[str] | None = None) -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--resnet", default=RESNET)
    parser.add_argument("--tokens", type=int, default=256, help="in the prompt")
    parser.add_argument("--seconds", type=float, default=60, help="for the slowest rows")
    options = parser.parse_args(argv)
    device = options.device
    print(f"fp32; {hardware(device)}. Added time: median, and quartiles.")
    columns = "Pass", "Rounds", "Bare", *SCHEMES, "twice", f"auto over {SAME_KERNELS}", "Layers fused by auto", "Gain"
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    torch.manual_seed(0)
    model, side = resnet(options.resnet, device)
    image = torch.randn(1, 3, side, side, device=device)
    compare("ResNet, one image", model, lambda variant: variant(image), options.seconds, device)
    layers = [part for sizes in itertools.pairwise(MLP_WIDTHS) for part in (nn.Linear(*sizes), nn.ReLU())]
    model = nn.Sequential(*layers[:-1]).to(device)
    for size in (1, 8, 2048):
        batch, seconds = torch.randn(size, MLP_WIDTHS[0], device=device), options.seconds / (3 if size > 8 else 12)
        compare(f"MLP, batch of {size:,}", model, lambda variant, batch=batch: variant(batch), seconds, device)
    for name in options.models:
        time_language_model(name, options)


if __name__ == "__main__":
    main()
