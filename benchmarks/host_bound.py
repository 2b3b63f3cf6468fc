"""python -m benchmarks.host_bound

What protection costs the host, which is what a GPU waits for: processor time of a protected step over that of a bare
one, on a model with many layers and next to no arithmetic, on one thread. Then what it costs where
arithmetic is the limit: a 2,048-token step of a small model, on one thread and on two. Run it on an idle machine.
"""

import argparse
import cProfile
import importlib.util
import pstats
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace

import torch

from benchmarks.setups import HOST_BOUND, SMALL_MODEL, WARM_UP, Setup, counts_of, hardware, protection
from benchmarks.turns import same_weights, take_turns

# Each with its threads.
CASES = {
    "lightning": (HOST_BOUND["lightning"], 1),
    "trl": (HOST_BOUND["trl"], 1),
    "one-thread": (SMALL_MODEL, 1),
    "two-threads": (SMALL_MODEL, 2),
}


def clock() -> Callable[[], float]:
    """Processor time ignores other processes, but with several threads it would hide that one of them is idle."""
    return time.process_time if torch.get_num_threads() == 1 else time.perf_counter


def compare(setup: Setup, options: argparse.Namespace) -> None:
    callbacks = protection()
    runs = {"bare": setup.run(), "protected": setup.run(callbacks)}
    with ExitStack() as exits:
        for run in runs.values():
            exits.enter_context(run).advance(options.warm_up)
        before = counts_of(callbacks)
        step, ratios = take_turns(runs, options.block, options.blocks, clock())
        added = counts_of(callbacks) - before
        harmless = same_weights(runs["bare"], runs["protected"])
    seconds, snapshots, replays = added["seconds"], added["snapshots"], added["replays"]
    steps = options.block * options.blocks
    print(f"  bare: {step * 1e3:.1f} ms a step, over {options.blocks} blocks of {options.block} steps")
    for name, ratio in ratios.items():
        print(f"  {name}: {ratio}")
    print(
        f"  inside the callbacks: {seconds / steps * 1e3:.1f} ms a step by the clock; snapshots: {snapshots:.0f}, "
        f"replays: {replays:.0f}; the weights have {'the same' if harmless else 'OTHER'} bits"
    )


def compare_sdcguard(setup: Setup, options: argparse.Namespace) -> None:
    setup = replace(setup, dtype=torch.bfloat16)  # it lets fp32 products pass
    with setup.run() as bare, setup.run(others=setup.sdcguard()) as guarded:
        for run in (bare, guarded):
            run.advance(2)
        _, ratios = take_turns({"bare": bare, "sdcguard": guarded}, options.block, options.blocks, clock())
    print(f"  sdcguard, every 20th step, beside a bare run in bf16: {ratios['sdcguard']}")


def profile(setup: Setup, options: argparse.Namespace) -> None:
    profiler, steps = cProfile.Profile(), options.block * options.blocks
    with setup.run(protection()) as run:
        run.advance(options.warm_up)
        run.advance(steps, within=profiler)
    print(f"  {steps} protected steps")
    stats = pstats.Stats(profiler)
    stats.sort_stats("tottime").print_stats(30)
    stats.sort_stats("cumulative").print_stats("lightning_llmft", 60)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--setups", nargs="+", choices=list(CASES), default=list(CASES))
    parser.add_argument("--layers", type=int, help="in place of each set-up's own")
    parser.add_argument("--warm-up", type=int, default=WARM_UP, help="steps left out")
    parser.add_argument("--block", type=int, default=2, help="steps in a block")
    parser.add_argument("--blocks", type=int, default=50, help="every 50 steps hold one snapshot")
    parser.add_argument("--no-peers", dest="peers", action="store_false", help="leave out sdcguard")
    parser.add_argument("--profile", action="store_true", help="profile the protected steps in place of comparing")
    options = parser.parse_args(argv)
    if min(1 if options.layers is None else options.layers, options.warm_up, options.block) < 1 or options.blocks < 2:
        parser.error("--layers, --warm-up and --block must be at least 1, and --blocks at least 2")

    has_peer = options.peers and not options.profile and importlib.util.find_spec("sdcguard")
    with ExitStack() as exits:
        exits.callback(torch.set_num_threads, torch.get_num_threads())
        for name in options.setups:
            setup, threads = CASES[name]
            setup = replace(setup, layers=options.layers or setup.layers)
            torch.set_num_threads(threads)
            print(f"{setup}; {hardware()}", flush=True)
            (profile if options.profile else compare)(setup, options)
            # Only where there is little arithmetic: sdcguard needs bf16, which many CPUs multiply very slowly.
            if has_peer and name in HOST_BOUND:
                compare_sdcguard(setup, options)
    if options.peers and not options.profile and not has_peer:
        print("sdcguard is left out, since it is not installed.")


if __name__ == "__main__":
    main()
