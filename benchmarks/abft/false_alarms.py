"""python -m benchmarks.abft.false_alarms

Checks a language model's products on real text, under both schemes: a prompt of changing length, and then the text's
own next tokens one by one. It also reports how close any check came to its threshold.
"""

import itertools
from collections import Counter

import torch

from benchmarks.abft.workloads import DTYPES, hardware, language_model, parser_for, passages, sharing_weights
from lightning_llmft import abft
from lightning_llmft.finetune.pretrained import cache_argument


def watch(handle: abft.Protection, counts: Counter, worst: list[float]) -> None:
    for layer in handle._layers:

        def run(product, scheme, *arguments, plain=layer._run):
            output, excess = plain(product, scheme, *arguments)
            counts[scheme] += 1
            worst[0] = max(worst[0], float(torch.as_tensor(excess).max()))
            return output, excess

        layer._run = run


@torch.inference_mode()
def main(argv: list[str] | None = None) -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--products", type=int, nargs=3, default=[100_000, 2000, 2000], help="fp32, bf16 and fp16")
    options = parser.parse_args(argv)
    print(f"{hardware(options.device)}\n| Model | Type | Products: global, fused | False alarms | Largest excess |")
    print("|---" * 5 + "|")
    for name, (precision, wanted) in itertools.product(options.models, zip(DTYPES, options.products, strict=True)):
        bare, counts, worst = language_model(name, options.device, DTYPES[precision]), Counter(), [0.0]
        models = [sharing_weights(bare), sharing_weights(bare)]
        handles = [
            abft.protect(model, scheme, verbose=False)
            for model, scheme in zip(models, ("global", "fused"), strict=True)
        ]
        for handle in handles:
            watch(handle, counts, worst)
        # Half-precision products are slow on a CPU without instructions for them.
        prompts, steps = ((200, 96, 12, 48, 7), 56) if precision == "fp32" else ((40, 12, 7), 3)
        texts = itertools.cycle(passages(name, options.text, 256, options.device))
        for model, length, tokens in zip(itertools.cycle(models), itertools.cycle(prompts), texts):
            cache = model(tokens[:, :length], use_cache=True).past_key_values
            for position in range(length, length + steps):
                model(tokens[:, position : position + 1], **{cache_argument(bare): cache})
            if counts.total() >= wanted:
                break
        alarms = sum(len(handle.detections) for handle in handles)
        products = f"{counts['global']:,}, {counts['fused']:,}"
        print(f"| {name.rpartition('/')[2]} | {precision} | {products} | {alarms} | {worst[0]:.2g} |", flush=True)


if __name__ == "__main__":
    main()
