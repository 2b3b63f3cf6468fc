"""python -m benchmarks.abft.other_layers

False alarms and recall in a ResNet's convolutions and a Mixtral's experts, on the inputs that a pass gives each layer.
Each trial flips one bit of the sign or the exponent in one element. It counts if the layer returns the clean bits.
"""

import argparse
import random
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from matplotlib import cbook
from matplotlib.image import imread
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.abft.workloads import DTYPES, RESNET, hardware, resnet
from lightning_llmft import Fault, FaultInjector, abft
from lightning_llmft.pytorch.products import calls_products


def crops(side: int, draw: random.Random) -> Iterator[torch.Tensor]:
    """Of the photograph that comes with Matplotlib."""
    photograph = torch.tensor(imread(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False))).permute(2, 0, 1)
    while True:
        top, left = (draw.randrange(size - side) for size in photograph.shape[1:])
        yield (photograph[None, :, top : top + side, left : left + side] / 64 - 2).contiguous()


def mixtral() -> nn.Module:
    sizes = {"hidden_size": 256, "intermediate_size": 896, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = AutoConfig.for_model("mixtral", **sizes, num_hidden_layers=2, vocab_size=256)
    return AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()


def measure(label: str, model: nn.Module, batches: list[torch.Tensor], scheme: str, flips: int) -> None:
    draw, tally, inputs = random.Random(0), Counter(), dict[nn.Module, Any]()
    layers = [layer for layer in filter(calls_products, model.modules()) if "Router" not in type(layer).__name__]
    with abft.protect(model, scheme, verbose=False) as handle:
        hooks = [layer.register_forward_pre_hook(lambda layer, args: inputs.update({layer: args})) for layer in layers]
        for batch in batches:
            model(batch)
        for hook in hooks:
            hook.remove()
        healthy = sum(layer.products for layer in handle._layers if layer.module in inputs)
        false_alarms, share = len(handle.detections), 1 - sum(handle.unchecked.values())
        for layer in draw.choices(layers, k=flips):
            clean = layer(*inputs[layer])
            fault = Fault(step=0, site="matmul", bits=draw.choice(["sign", *["exponent"] * 8]))
            injector = FaultInjector([fault], seed=draw.getrandbits(32))
            handle.detections.clear()
            with injector.inference(layer):
                is_repaired = torch.equal(layer(*inputs[layer]), clean) and bool(handle.detections)
            tally.update(all=1, repaired=is_repaired)
            if not abs(injector.flips[0].new) <= 2 * abs(injector.flips[0].old):
                tally.update(grown=1, grown_repaired=is_repaired)
    recall = f"{tally['repaired']} of {tally['all']} | {tally['grown_repaired']} of {tally['grown']}"
    print(f"| {label}, {scheme} | {share:.1%} | {false_alarms} in {healthy:,} | {recall} |", flush=True)


@torch.inference_mode()
def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--resnet", default=RESNET)
    parser.add_argument("--passes", type=int, default=100, help="in fp32; a twentieth of them in bf16")
    parser.add_argument("--flips", type=int, default=300)
    options, device = parser.parse_args(argv), torch.device("cpu")
    print(
        hardware(device),
        "| Layers | Covered | False alarms | Flips repaired | Of those that more than double |",
        sep="\n",
    )
    print("|---" * 5 + "|")
    for precision, passes in (("fp32", options.passes), ("bf16", max(options.passes // 20, 1))):
        torch.manual_seed(0)
        model, side = resnet(options.resnet, device, DTYPES[precision])
        images = [
            image.to(DTYPES[precision]) for _, image in zip(range(passes), crops(side, random.Random(0)), strict=False)
        ]
        for scheme in ("global", "fused"):
            measure(f"Convolutions, {precision}", model, images, scheme, options.flips)
        texts = list(torch.randint(256, (4 * passes, 1, 32)))
        measure(f"Experts, {precision}", mixtral().to(DTYPES[precision]), texts, "global", options.flips)


if __name__ == "__main__":
    main()
