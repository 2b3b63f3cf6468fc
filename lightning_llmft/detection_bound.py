"""How soon sampled operator checks find a device that errs in a share of its steps."""

import math

# The bound that users are told: for a device that errs in this share of steps, with this doubt left.
FIRING_RATE, DOUBT = 0.01, 0.05
# Each interval is up to this much longer, so that no period of a fault can hide between the checks.
JITTER = 0.1
# The share of faults that a check is taken to find. docs/figures.md has what was measured.
_SENSITIVITY = 0.9


def checks_to_find() -> int:
    return math.ceil(math.log(DOUBT) / math.log1p(-FIRING_RATE * _SENSITIVITY) + 1)


def steps_to_find(interval: int) -> int:
    """With a check in one step of ``interval``. Rounded up to two digits."""
    steps = checks_to_find() * interval * (1 + JITTER / 2)
    unit = 10 ** (int(math.log10(steps)) - 1)
    return int(math.ceil(steps / unit) * unit)


def least_rate_found(checks: int) -> float:
    """The share of steps in which a device must err for so many checks to find it. Above 1 if none is enough."""
    return (1 - DOUBT ** (1 / checks)) / _SENSITIVITY
