"""Which fault each trial gets. That follows from the plan and the trial's id alone."""

import glob
import random
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

from lightning_llmft.campaign.plan import STEP_SITES, STEP_SPREAD, WHOLE_MODEL_SITES, Choices, Plan, resolve
from lightning_llmft.faults.fault import (
    BIT_CORRUPTIONS,
    CORRUPTIONS,
    MODULE_SITES,
    PARAMETER_SITES,
    SHAPES,
    Fault,
    Flip,
)

# Ends the id of a pair's second half, while it is on its way.
PROTECTED = "+protected"


@dataclass(frozen=True, kw_only=True)
class Target:
    """A layer that faults may strike.

    Attributes:
        size: Elements in its own parameters. A tied parameter counts for its first owner.
        has_output: Whether a training step calls it, and it returns a floating-point tensor.
        has_gradient: Whether the backward pass reaches that output.
        trained: Those of ``parameters`` that get a gradient.
        stateful: Those for which the optimizer keeps a tensor.
        products: Those that it computes, if it is a linear layer, a convolution or a stack of experts.
    """

    name: str
    size: int
    has_output: bool
    has_gradient: bool
    parameters: list[str]
    trained: list[str]
    stateful: list[str]
    products: list[str] = field(default_factory=list)

    def offers(self, site: str) -> bool:
        if site in MODULE_SITES:
            return self.has_output if site == "activation" else self.has_gradient
        return bool(self.products if site == "matmul" else self.parameters_for(site))

    def parameters_for(self, site: str) -> list[str]:
        return {"weight": self.parameters, "optimizer_state": self.stateful}.get(site, self.trained)


@dataclass(frozen=True, kw_only=True)
class Trial:
    """The columns of its row that are known before it runs. An operator's ``corruption`` is its shape."""

    id: str
    trial: str
    precision: str
    phase: int
    step: int
    site: str
    module: str | None
    parameter: str | None
    corruption: str
    bits: int | str | None
    bit_count: int | None
    region: str
    count: int
    kind: str
    seed: int
    product: str | None = None
    rate: float | None = None

    @property
    def strikes_once(self) -> bool:
        return self.kind == "transient" and self.rate is None

    def fault(self) -> Fault:
        if self.site == "operator":
            return Fault(step=self.step, site=self.site, shape=self.corruption, kind=self.kind, rate=self.rate)
        options: dict[str, Any] = {} if self.bits is None else {"bits": self.bits, "bit_count": self.bit_count}
        if self.parameter is not None:
            options["parameter"] = glob.escape(self.parameter)
        elif self.module is not None:
            options["module"] = glob.escape(self.module)
        options |= {"product": self.product} if self.product else {}
        options["corruption"] = self.corruption if self.corruption in CORRUPTIONS else resolve(self.corruption)
        return Fault(step=self.step, site=self.site, region=self.region, count=self.count, kind=self.kind, **options)

    def columns(self) -> dict[str, Any]:
        # As text, so that the column has one type.
        columns = asdict(self) | {"bits": None if self.bits is None else str(self.bits)}
        return {name: value for name, value in columns.items() if value or name not in ("product", "rate")}


def flip_columns(flips: list[Flip]) -> dict[str, Any]:
    """What the fault did when it first struck."""
    if not flips:
        return {"changed": 0}
    first = flips[0]
    moment = (first.step, first.micro_batch, first.attempt)
    changed = sum((flip.step, flip.micro_batch, flip.attempt) == moment for flip in flips)
    shown = {name: getattr(first, name) for name in ("target", "dtype", "element", "bit", "old", "new")}
    return {"changed": changed, **shown}


class Trials:
    def __init__(self, plan: Plan, targets: list[Target]) -> None:
        self._plan = plan
        self._offering = {site: [one for one in targets if one.offers(site)] for site, _ in plan.faults.sites}
        self.counts = {"step": plan.step_trials, "full": plan.full_trials}
        faults = plan.faults
        # Taken in turn, not drawn, so that the shares are exact. Each group needs clean runs of its own.
        places = [
            ((turn + 0.5) / (weight * other), precision, phase)
            for precision, weight in faults.precisions
            for phase, other in faults.phases
            for turn in range(weight * other)
        ]
        self._cycle = [(precision, phase) for _, precision, phase in sorted(places, key=lambda place: place[0])]

    def ids(self, kind: str) -> Iterator[str]:
        return (f"{kind}-{number:06}" for number in range(self.counts[kind]))

    def __contains__(self, trial_id: object) -> bool:
        kind, _, number = str(trial_id).partition("-")
        known = kind in self.counts and number.isdecimal() and int(number) < self.counts[kind]
        return known and trial_id == f"{kind}-{int(number):06}"

    def groups(self, kind: str) -> list[tuple[str, int]]:
        """The precisions and phases that trials of this kind have."""
        return list(dict.fromkeys(self._cycle[: self.counts[kind]]))

    def group_of(self, trial_id: str) -> tuple[str, int]:
        return self._cycle[int(trial_id.partition("-")[2]) % len(self._cycle)]

    def __getitem__(self, trial_id: str) -> Trial:
        kind, _, number = trial_id.partition("-")
        faults, generator = self._plan.faults, random.Random(f"{self._plan.seed}/{trial_id}")

        def draw(choices: Choices[Any]) -> Any:
            return generator.choices(*zip(*choices, strict=True))[0]

        precision, phase = self.group_of(trial_id)
        site = draw([choice for choice in faults.sites if kind == "full" or choice[0] in STEP_SITES])
        known: dict[str, Any] = {"id": trial_id, "trial": kind, "precision": precision, "phase": phase, "site": site}
        if site == "operator":
            lasting, rate = draw(faults.kinds), draw(faults.rates)
            known.update(module=None, parameter=None, bits=None, bit_count=None)
            return Trial(
                **known,
                step=phase + 1,  # the injector must have seen a pass, to draw from all of its operators
                corruption=generator.choice(list(SHAPES)),
                region="element",
                count=1,
                kind=lasting,
                rate=rate if lasting == "transient" and rate != "once" else None,
                seed=generator.getrandbits(31),
            )
        target = None if site in WHOLE_MODEL_SITES else generator.choice(self._offering[site])
        corruption = draw(faults.corruptions)
        by_bit = corruption in BIT_CORRUPTIONS
        return Trial(
            **known,
            step=phase + (int(number) * STEP_SPREAD // self.counts[kind] if kind == "step" else 0),
            module=target.name if target else None,
            parameter=generator.choice(target.parameters_for(site)) if target and site in PARAMETER_SITES else None,
            corruption=corruption,
            bits=draw(faults.bits) if by_bit else None,
            bit_count=draw(faults.bit_counts) if by_bit else None,
            region=draw(faults.regions),
            count=draw(faults.counts),
            kind=draw(faults.kinds),
            seed=generator.getrandbits(31),
            product=generator.choice(target.products) if target and site == "matmul" else None,
        )
