"""python -m benchmarks.scoring

The time that the detector's model takes for one step. Run it on an idle machine.
"""

import argparse
import platform
import statistics
import time

import numpy as np

from lightning_llmft.detection.model import shipped_model


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    arguments = parser.parse_args(argv)

    model, generator = shipped_model(), np.random.default_rng(0)
    # A training step lies between two scores, and leaves little of the model in the caches.
    other_work = np.ones(4_000_000)
    for name, call in {"score": model.score, "SHAP values, on an alarm": model.contributions}.items():
        seconds = []
        for _ in range(arguments.steps):
            features = dict(zip(model.inputs, generator.standard_normal(len(model.inputs)).tolist(), strict=True))
            other_work += 1
            started = time.perf_counter()
            call(features)
            seconds.append(time.perf_counter() - started)
        low, median, high = (1000 * value for value in statistics.quantiles(seconds, n=4, method="inclusive"))
        print(f"{name}: median {median:.3f} ms (quartiles {low:.3f}–{high:.3f}); {platform.machine()} CPU")


if __name__ == "__main__":
    main()
