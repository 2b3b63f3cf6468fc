"""python -m benchmarks.io.advice

The share of useful time that the advice expects, beside that of a simulated job with random faults and crashes.
"""

import random

from lightning_llmft.io.advice import Level, plan

HOUR = 3600
# A step's seconds, and then for faults and for crashes: the mean time between them, a save and a recovery.
CASES = {
    "one node": (2.0, Level(200 * HOUR, 1, 1), Level(400 * HOUR, 30, 300)),
    "128 nodes": (2.0, Level(1.5 * HOUR, 1, 1), Level(3 * HOUR, 30, 300)),
    "2,048 nodes": (2.0, Level(0.1 * HOUR, 1, 1), Level(0.2 * HOUR, 30, 300)),
    "slow storage": (10.0, Level(HOUR, 20, 20), Level(2 * HOUR, 900, 1200)),
    "steps longer than saves": (60.0, Level(0.2 * HOUR, 0.5, 0.5), Level(HOUR, 5, 60)),
}


def simulate(
    step: float, faults: Level, crashes: Level, snapshot_every: int, checkpoint_every: int, crashes_seen: int = 3000
) -> float:
    """Follows a job from event to event. Failures strike saves and recoveries too."""
    draw, now = random.Random(0), 0.0
    done = snapshot = checkpoint = 0
    next_fault, next_crash = (draw.expovariate(1 / level.between_failures) for level in (faults, crashes))
    pending: list[tuple[str, float]] = []
    while crashes_seen:
        if not pending:
            due = min(snapshot + snapshot_every, checkpoint + checkpoint_every)
            pending = [("work", (due - done) * step)]
            pending += [("snapshot", faults.save)] * (due == snapshot + snapshot_every)
            pending += [("checkpoint", crashes.save)] * (due == checkpoint + checkpoint_every)
        task, seconds = pending.pop(0)
        # While it restarts or writes a checkpoint, a job computes nothing that a fault could spoil.
        is_exposed = task not in ("restart", "checkpoint")
        fault_at = next_fault if is_exposed else float("inf")
        if now + seconds <= min(fault_at, next_crash):
            now += seconds
            done = due if task == "work" else done
            snapshot, checkpoint = (
                done if task == "snapshot" else snapshot,
                done if task == "checkpoint" else checkpoint,
            )
        elif fault_at < next_crash:
            now, done, pending = fault_at, snapshot, [("rollback", faults.recovery)]
        else:
            now, pending, crashes_seen = next_crash, [("restart", crashes.recovery)], crashes_seen - 1
            done = snapshot = checkpoint
            next_crash = now + draw.expovariate(1 / crashes.between_failures)
        if next_fault <= now:
            next_fault = now + draw.expovariate(1 / faults.between_failures)
    return checkpoint * step / now


def main() -> None:
    print("| Job | Snapshot, checkpoint every | Expected | Simulated | At a third, and at three times, of those |")
    print("|---" * 5 + "|")
    for name, job in CASES.items():
        *intervals, expected = plan(*job)
        shares = [simulate(*job, *(max(1, round(factor * one)) for one in intervals)) for factor in (1, 1 / 3, 3)]
        steps = f"{intervals[0]:,}, {intervals[1]:,} steps"
        print(f"| {name} | {steps} | {expected:.1%} | {shares[0]:.1%} | {shares[1]:.1%}, {shares[2]:.1%} |")


if __name__ == "__main__":
    main()
