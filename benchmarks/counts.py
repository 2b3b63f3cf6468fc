"""python -m benchmarks.counts

The operators and the waits for the device that protection adds to a step of a 32-layer Llama, on the path that an
accelerator takes. Neither needs a clock, so any machine gives the same figures.
"""

import argparse
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from benchmarks.accelerator import Counts, accelerator_path, counted
from benchmarks.setups import HOST_BOUND, Setup, protection

LAYERS = 32
# The self-test has ended by then.
WARM_UP = 2
# A real model's layers give large outputs, which are probed in another way than small ones.
LARGE_OUTPUTS = {"rows": 72, "length": 32}


@dataclass(frozen=True)
class Added:
    """What a protected step has beyond the same step of a bare run, by name. What it has less of earns no credit."""

    operators: Counter[str]
    waits: Counter[str]
    bare_operators: int


def count_steps(setup: Setup, steps: int, callbacks: Sequence[Any] = (), others: Sequence[Any] = ()) -> list[Counts]:
    found: list[Counts] = []

    @contextmanager
    def counting() -> Iterator[None]:
        with counted() as counts:
            found.append(counts)
            yield

    with accelerator_path(), setup.run(callbacks, others) as run:
        run.advance(WARM_UP)
        for _ in range(steps):
            run.advance(1, within=counting())
    return found


def added(setup: Setup, steps: int, others: Sequence[Any] = (), **recovery: Any) -> list[Added]:
    """For each step after the self-test. ``others`` are the framework's callbacks, and both runs get them."""
    bare, protected = count_steps(setup, steps, (), others), count_steps(setup, steps, protection(**recovery), others)
    return [
        Added(mine.by_operator - theirs.by_operator, mine.by_wait - theirs.by_wait, theirs.operators)
        for mine, theirs in zip(protected, bare, strict=True)
    ]


def most_operators(steps: Sequence[Added]) -> Counter[str]:
    return max((step.operators for step in steps), key=Counter.total)


def most_waits(steps: Sequence[Added]) -> Counter[str]:
    return max((step.waits for step in steps), key=Counter.total)


def weights_of(setup: Setup) -> int:
    return len(list(setup.model().parameters()))


def _itemised(counts: Counter[str]) -> str:
    items = ", ".join(f"{name} {count:,}" for name, count in counts.most_common(6))
    return f"{counts.total():,} ({items}{', …' * (len(counts) > 6)})" if counts else "0"


def report(setup: Setup, steps: int) -> None:
    *clean, snapshot = added(setup, steps + 1, snapshot_every=WARM_UP + steps)
    operators, shallow = most_operators(clean), replace(setup, layers=setup.layers // 2)
    print(f"{setup}; {weights_of(setup)} weights, {clean[0].bare_operators:,} operators in a bare step")
    print(f"  operators added: {_itemised(operators)}; {operators.total() / setup.accumulation:,.0f} a micro-batch")
    print(f"  waits added: {_itemised(most_waits(clean))}")
    for label, other in (("half the layers", shallow), ("a bias in each product", replace(setup, biases=True))):
        print(f"  with {label}, {weights_of(other)} weights: {most_operators(added(other, steps)).total():,} operators")
    print(f"  a step with a snapshot: operators {_itemised(snapshot.operators)}; waits {snapshot.waits.total()}")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--setups", nargs="+", choices=list(HOST_BOUND), default=list(HOST_BOUND))
    parser.add_argument("--outputs", nargs="+", choices=["small", "large"], default=["small", "large"])
    parser.add_argument("--layers", type=int, default=LAYERS)
    parser.add_argument("--accumulation", type=int, help="in place of each set-up's own")
    parser.add_argument("--lora-rank", type=int, help="in place of each set-up's own")
    parser.add_argument("--steps", type=int, default=2, help="the figures are those of the worst")
    options = parser.parse_args(argv)
    changes = {name: getattr(options, name) for name in ("layers", "accumulation", "lora_rank")}
    changes = {name: value for name, value in changes.items() if value is not None}
    if options.layers < 2 or options.steps < 1 or changes.get("accumulation", 1) < 1 or changes.get("lora_rank", 0) < 0:
        parser.error("--layers must be at least 2, --steps and --accumulation at least 1, and --lora-rank at least 0")
    for name in options.setups:
        for outputs in options.outputs:
            report(replace(HOST_BOUND[name], **changes, **(LARGE_OUTPUTS if outputs == "large" else {})), options.steps)


if __name__ == "__main__":
    main()
