"""python -m benchmarks.false_alarms --steps 500

Counts what the detector says about a run without faults.
"""

import argparse

from benchmarks.workload import Workload, add_arguments
from lightning_llmft import FaultDetector, FeatureExtractor


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_arguments(parser)
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--features", help="also write each step's features to this file")
    arguments = parser.parse_args(argv)

    workload, detector = Workload(arguments), FaultDetector(verbose=False)
    trainer, module, data = workload.build([FeatureExtractor(path=arguments.features), detector], arguments.steps)
    trainer.fit(module, data)
    severe = [alarm for alarm in detector.alarms if alarm.severe]
    print(f"{workload.describe()}\n{trainer.global_step} steps, {len(detector.alarms)} alarms, {len(severe)} severe")
    for alarm in severe:
        print(f"  step {alarm.step}: {alarm.reason}")


if __name__ == "__main__":
    main()
