"""The description of a fault, and the record of a flip."""

from dataclasses import dataclass

from lightning_llmft.core.arguments import Problems
from lightning_llmft.core.bits import BIT_FIELDS

MODULE_SITES = ("activation", "activation_grad")
PARAMETER_SITES = ("weight_grad", "weight", "optimizer_state", "update")
SITES = (*MODULE_SITES, *PARAMETER_SITES, "loss")
KINDS = ("transient", "intermittent", "permanent")


@dataclass(frozen=True, kw_only=True)
class Fault:
    """When and where bits flip. Whatever is left open is drawn from the injector's seed.

    Args:
        site: ``activation`` (a module's output), ``activation_grad`` (the gradient of that output),
            ``weight_grad``, ``weight``, ``optimizer_state``, ``update`` (what the optimizer writes) or ``loss``.
        step: ``trainer.global_step`` before that step's update.
        rate: In place of ``step``: the chance that a new fault of this description arises at each step.
        micro_batch: Position in the accumulation window.
        attempt: How often the micro-batch has already run; 1 strikes during the first re-execution.
        module: Pattern of module names, such as ``"*.mlp"``. One match is drawn. At sites that belong to a
            parameter, the parameters inside the matching modules are the candidates.
        parameter: Pattern of parameter names.
        state: Key of the optimizer's state, such as ``"exp_avg"``, for ``optimizer_state`` and ``update``.
            Without it, ``update`` strikes the new weight.
        element: Index into the flattened tensor.
        count: How many elements are struck: drawn ones, or neighbours starting at ``element``.
        bits: A position (0 is the least significant), or a field from which one position is drawn:
            ``sign``, ``exponent``, ``mantissa`` or ``any``.
        kind: ``transient`` strikes once. ``permanent`` strikes in every pass from then on; in stored state
            it holds the bit at its flipped value. ``intermittent`` strikes once, then by chance in each pass.
        probability: That chance.
    """

    site: str
    step: int | None = None
    rate: float | None = None
    micro_batch: int = 0
    attempt: int = 0
    module: str | None = None
    parameter: str | None = None
    state: str | None = None
    element: int | None = None
    count: int = 1
    bits: int | str = "exponent"
    kind: str = "transient"
    probability: float = 0.5

    def __post_init__(self) -> None:
        with Problems("Fault") as problems:
            problems.one_of("site", self.site, SITES)
            problems.one_of("kind", self.kind, KINDS)
            problems.require((self.step is None) != (self.rate is None), "give either `step` or `rate`")
            problems.integer("step", self.step, 0, optional=True)
            problems.positive("rate", self.rate, 1, optional=True)
            problems.integer("micro_batch", self.micro_batch, 0)
            problems.integer("attempt", self.attempt, 0)
            problems.integer("element", self.element, 0, optional=True)
            problems.integer("count", self.count, 1)
            problems.positive("probability", self.probability, 1)
            if isinstance(self.bits, str):
                problems.one_of("bits", self.bits, BIT_FIELDS)
            else:
                problems.integer("bits", self.bits, 0)
            for name, sites in (
                ("module", MODULE_SITES + PARAMETER_SITES),
                ("parameter", PARAMETER_SITES),
                ("state", ("optimizer_state", "update")),
            ):
                value = getattr(self, name)
                if value is not None:
                    problems.require(isinstance(value, str), f"`{name}` must be a string, got {value!r}")
                    problems.require(
                        self.site in sites or self.site not in SITES,
                        f"`{name}` does not apply to site {self.site!r}, only to {', '.join(sites)}",
                    )

    def __str__(self) -> str:
        when = f"step {self.step}" if self.rate is None else f"rate {self.rate:g}"
        window = f", micro-batch {self.micro_batch}" if self.micro_batch else ""
        attempt = f", attempt {self.attempt}" if self.attempt else ""
        target = self.parameter or self.module
        return f"{self.site} at {when}{window}{attempt}" + (f" in {target}" if target else "")


@dataclass(frozen=True, kw_only=True)
class Flip:
    """One bit that flipped. ``fault`` is the position of its fault in the injector's list."""

    fault: int
    step: int
    micro_batch: int
    attempt: int
    site: str
    target: str
    dtype: str
    element: int
    bit: int
    old: float
    new: float
