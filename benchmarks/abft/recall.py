"""python -m benchmarks.abft.recall

Flips one bit of one element in a product of a language model, on the inputs that real text gives that layer. The
layer is uniform over the checked ones. A flip counts as repaired if the layer returns the bits of a clean product.
"""

import random
from collections import Counter

import torch

from benchmarks.abft.workloads import DTYPES, hardware, language_model, parser_for, passages
from lightning_llmft import Fault, FaultInjector, abft
from lightning_llmft.pytorch.products import is_linear


def inputs_of_layers(model, tokens) -> dict[torch.nn.Module, torch.Tensor]:
    inputs = {}
    layers = filter(is_linear, model.modules())
    hooks = [layer.register_forward_pre_hook(lambda layer, args: inputs.update({layer: args[0]})) for layer in layers]
    model(tokens)
    for hook in hooks:
        hook.remove()
    return inputs


def trials(model, inputs, scheme: str, rows: int, flips: int, width: int, tally: Counter) -> None:
    draw = random.Random(0)
    with abft.protect(model, scheme, verbose=False) as handle:
        for layer in draw.choices(list(inputs), k=flips):
            # From the first token on, whose activations are the outliers; or single tokens, as in decoding.
            first = draw.randrange(inputs[layer].shape[1]) if rows == 1 else 0
            x = inputs[layer][:, first : first + rows]
            clean = layer(x)
            size = float(clean.float().square().mean().sqrt())
            for bit in range(width):
                handle.detections.clear()
                injector = FaultInjector([Fault(step=0, site="matmul", bits=bit)], seed=draw.getrandbits(32))
                with injector.inference(layer):
                    repaired = torch.equal(layer(x), clean) and bool(handle.detections)
                (flip,) = injector.flips
                for key in [bit] if abs(flip.new - flip.old) <= size else [bit, "large"]:
                    tally[key, "all"] += 1
                    tally[key, "repaired"] += repaired


@torch.inference_mode()
def main(argv: list[str] | None = None) -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--flips", type=int, default=100, help="for each bit, model and scheme")
    options = parser.parse_args(argv)
    print(hardware(options.device))
    for precision, dtype in DTYPES.items():
        width, tallies = 8 * dtype.itemsize, {}
        for name in options.models:
            model = language_model(name, options.device, dtype)
            inputs = inputs_of_layers(model, passages(name, options.text, 32, options.device)[0])
            for scheme, rows in (("global", 32 if precision == "fp32" else 4), ("fused", 1)):
                if scheme == "global" or precision != "fp16" or options.device.type == "cuda":
                    trials(model, inputs, scheme, rows, options.flips, width, tallies.setdefault(scheme, Counter()))
        for scheme, tally in tallies.items():
            by_bit = " ".join(f"{bit}:{tally[bit, 'repaired'] / tally[bit, 'all']:.0%}" for bit in range(width))
            large = f"{tally['large', 'repaired']:,} of {tally['large', 'all']:,} flips above the RMS repaired"
            print(f"{precision}, {scheme}: {large}. By bit, of {tally[0, 'all']} each: {by_bit}", flush=True)


if __name__ == "__main__":
    main()
