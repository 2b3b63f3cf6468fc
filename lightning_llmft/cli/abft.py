"""``llmft abft profile MODEL``: each layer's arithmetic intensity, its scheme and what that costs."""

import argparse
import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning_llmft.arguments import Problems, user_path
from lightning_llmft.cli.output import new_run_folder
from lightning_llmft.errors import ConfigurationError
from lightning_llmft.text import aligned, listed, printable

if TYPE_CHECKING:  # it imports PyTorch, which --help should not wait for
    from lightning_llmft.abft.survey import LayerProfile

_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


def run(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="llmft abft", description="Checksummed matrix products.")
    profile = parser.add_subparsers(dest="action", required=True).add_parser(
        "profile", help="print each layer's intensity, scheme and overhead, and draw the roofline"
    )
    profile.add_argument("model", help="a causal language model: a Hugging Face name, a folder, or tiny")
    profile.add_argument("--batch-size", type=int, default=1, help="sequences (default: 1)")
    profile.add_argument("--tokens", type=int, default=256, help="in each prompt (default: 256)")
    profile.add_argument("--precision", choices=_DTYPES, default="fp32")
    profile.add_argument("--device", help="(default: a GPU if there is one)")
    profile.add_argument("--tune", action="store_true", help="choose by timing both schemes, not by intensity")
    profile.add_argument("--out", type=Path, default=Path("runs/abft"), help="gets a new folder (default: runs/abft)")
    arguments = parser.parse_args(argv)
    with Problems("llmft abft profile") as problems:
        problems.integer("--batch-size", arguments.batch_size, 1)
        problems.integer("--tokens", arguments.tokens, 1)
    _profile(arguments)
    return 0


def _profile(arguments: argparse.Namespace) -> None:
    import torch

    from lightning_llmft.abft.roofline import measure_roofline
    from lightning_llmft.abft.survey import survey
    from lightning_llmft.finetune.pretrained import cache_argument, load_model
    from lightning_llmft.reports.figures import draw_roofline

    try:
        device = torch.empty(1, device=arguments.device or ("cuda" if torch.cuda.is_available() else "cpu")).device
        torch.ones(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).splitlines()[0]
        raise ConfigurationError(f"`--device` {arguments.device!r} cannot be used: {cause}") from error
    dtype, model = getattr(torch, _DTYPES[arguments.precision]), load_model(arguments.model)
    if arguments.tokens >= (context := getattr(model.config, "max_position_embeddings", math.inf)):
        raise ConfigurationError(f"`--tokens` must be below {context}, the most that this model reads.")
    folder = new_run_folder(user_path(arguments.out))
    torch.nn.Module.to(model, device, dtype).eval()
    shape, state = (arguments.batch_size, arguments.tokens), {}
    prompt = torch.randint(model.config.vocab_size, shape, generator=torch.Generator().manual_seed(0)).to(device)

    def prefill() -> None:
        state["cache"] = model(prompt, use_cache=True).past_key_values

    phases: dict[str, Any] = {
        "prefill": prefill,
        "decode": lambda: model(prompt[:, -1:], **{cache_argument(model): state["cache"]}),
    }
    profiles, unchecked = survey(model, phases, tune=arguments.tune)
    roofline = measure_roofline(device, dtype)
    title = f"{printable(arguments.model)} in {arguments.precision} on {device}"
    print(
        f"{title}: {roofline.compute / 1e9:,.0f} GFLOP/s and {roofline.bandwidth / 1e9:,.0f} GB/s, so a product below "
        f"{roofline.ridge:.3g} operations a byte waits for memory."
    )
    for phase, layers in profiles.items():
        print(f"\n{phase.capitalize()}\n{_table(layers)}")
    if unchecked:
        shares = listed((f"{printable(name)} {share:.1%}" for name, share in unchecked.items()), 8)
        print(f"\nUnchecked, of prefill's arithmetic: {shares}.")
    draw_roofline(folder / "roofline.png", title, roofline, profiles)
    print(f"The roofline is in {folder / 'roofline.png'}")


def _table(layers: list["LayerProfile"]) -> str:
    rows = [("layer", "count", "rows × inputs × outputs", "intensity", "scheme", "bare", "global", "fused")]
    for one in layers:
        overheads = (f"{one.overheads[name]:+.0%}" if name in one.overheads else "–" for name in ("global", "fused"))
        shape, bare = f"{one.rows} × {one.depth} × {one.count}", f"{one.seconds * 1e6:,.0f} µs"
        rows.append((printable(one.name), str(one.layers), shape, f"{one.intensity:.3g}", one.scheme, bare, *overheads))  # type: ignore[arg-type]
    spent = [one.layers * one.seconds for one in layers]
    added = sum(seconds * one.overheads[one.scheme] for seconds, one in zip(spent, layers, strict=True)) / sum(spent)
    return f"{aligned(rows)}\nWith these schemes, the products take {added:+.1%}."
