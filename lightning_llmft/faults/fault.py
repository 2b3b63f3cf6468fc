"""The description of a fault, and the record of a flip."""

from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral

from torch import Generator, Tensor

from lightning_llmft.arguments import Problems
from lightning_llmft.pytorch.bits import BIT_FIELDS
from lightning_llmft.pytorch.products import PRODUCTS

MODULE_SITES = ("activation", "activation_grad")
PARAMETER_SITES = ("weight_grad", "weight", "optimizer_state", "update")
CAMPAIGN_SITES = (*MODULE_SITES, *PARAMETER_SITES, "loss", "matmul", "operator")
SITES = (*CAMPAIGN_SITES, "communication")
STAGES = ("before_reduce", "after_reduce")
KINDS = ("transient", "intermittent", "permanent")
BIT_CORRUPTIONS = ("flip", "stuck_at_0", "stuck_at_1")
CORRUPTIONS = (*BIT_CORRUPTIONS, "zero", "random")
REGIONS = ("element", "row", "tile")
MOST_BITS = 16
OPERATOR_SHARES = {"product": 0.6, "attention": 0.2, "other": 0.2}
DIRECTIONS = ("forward", "backward")
# The elements that each shape strikes, counted from a drawn one.
SHAPES = {"zeros": range(0, 256, 8), "run": range(4), "mantissa": range(0, 256, 16)}


@dataclass(frozen=True, kw_only=True)
class Fault:
    """When and where bits flip. Whatever is left open is drawn from the injector's seed.

    Args:
        site: ``activation`` (a module's output), ``activation_grad`` (the gradient of that output),
            ``weight_grad``, ``weight``, ``optimizer_state``, ``update`` (what the optimizer writes), ``loss``,
            ``communication`` (a gradient on its way between ranks), ``matmul`` (a product or convolution, before
            any check of it) or ``operator`` (one execution of one operator in a training pass).
        step: ``trainer.global_step`` before that step's update.
        rate: In place of ``step``: the chance that a new fault of this description arises at each step. For a
            transient ``operator`` fault it is the chance in each pass, replays included, from ``step`` on if given.
        micro_batch: Position in the accumulation window.
        attempt: How often the micro-batch has already run; 1 strikes during the first re-execution.
        module: Pattern of module names, such as ``"*.mlp"``. One match is drawn. At sites that belong to a
            parameter, the parameters inside the matching modules are the candidates.
        parameter: Pattern of parameter names.
        state: Key of the optimizer's state, such as ``"exp_avg"``, for ``optimizer_state`` and ``update``.
            Without it, ``update`` strikes the new weight.
        element: Index into the flattened tensor.
        region: What is struck as one: an ``element``, a ``row`` of the last dimension, or a 16×16 ``tile``.
        count: How many regions are struck: drawn ones, or neighbours starting with that of ``element``.
        corruption: ``flip``, ``stuck_at_0`` or ``stuck_at_1`` for the chosen bits; ``zero`` or ``random`` for
            the whole value; or a function from the struck values and a seeded generator to their new values.
        bits: A position (0 is the least significant), or a field from which one position is drawn:
            ``sign``, ``exponent``, ``top_exponent``, ``mantissa`` or ``any``.
        bit_count: Bits in each element: that one, and others drawn from the whole word.
        kind: ``transient`` strikes once. ``permanent`` strikes in every pass from then on; in stored state
            it holds the bit at its flipped value. ``intermittent`` strikes once, then by chance in each pass.
        probability: That chance.
        rank: The rank that is struck. A sharded tensor is struck in that rank's part.
        stage: For ``communication``: ``before_reduce`` strikes what the rank sends, and ``after_reduce`` what it gets.
        product: For ``matmul``: ``forward``, ``input_grad`` or ``weight_grad``.
        operator: For ``operator``: ``product``, ``attention`` or ``other``. Drawn 60:20:20 among those that run.
        direction: For ``operator``: ``forward``, or ``backward``, which includes recomputation.
        shape: For ``operator``: ``zeros`` (every 8th of 256 elements), ``run`` (the lowest exponent bit of four
            neighbours) or ``mantissa`` (the top two mantissa bits of every 16th of 256). ``corruption`` and ``bits``
            replace what happens to those elements. It is drawn, unless other arguments describe the error.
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
    region: str = "element"
    count: int = 1
    corruption: str | Callable[[Tensor, Generator], Tensor] = "flip"
    bits: int | str = "exponent"
    bit_count: int = 1
    kind: str = "transient"
    probability: float = 0.5
    rank: int | None = None
    stage: str = "before_reduce"
    product: str = "forward"
    operator: str | None = None
    direction: str | None = None
    shape: str | None = None

    def __post_init__(self) -> None:
        with Problems("Fault") as problems:
            problems.one_of("site", self.site, SITES)
            problems.one_of("kind", self.kind, KINDS)
            problems.require(
                self.is_bad_device or (self.step is None) != (self.rate is None), "give either `step` or `rate`"
            )
            problems.integer("step", self.step, 0, optional=True)
            problems.positive("rate", self.rate, 1, optional=True)
            problems.integer("micro_batch", self.micro_batch, 0)
            problems.integer("attempt", self.attempt, 0)
            problems.integer("element", self.element, 0, optional=True)
            problems.integer("count", self.count, 1)
            problems.positive("probability", self.probability, 1)
            problems.integer("rank", self.rank, 0, optional=True)
            problems.one_of("stage", self.stage, STAGES)
            problems.require(
                self.stage != "after_reduce" or self.site == "communication", "`stage` applies only to 'communication'"
            )
            problems.one_of("product", self.product, PRODUCTS)
            problems.require(self.product == "forward" or self.site == "matmul", "`product` applies only to 'matmul'")
            problems.one_of("region", self.region, REGIONS)
            if not callable(self.corruption):
                problems.one_of("corruption", self.corruption, CORRUPTIONS)
            problems.integer("bit_count", self.bit_count, 1, maximum=MOST_BITS)
            problems.require(
                self.corruption in BIT_CORRUPTIONS or (self.bits, self.bit_count) == ("exponent", 1),
                f"`bits` and `bit_count` apply only to the corruptions {', '.join(BIT_CORRUPTIONS)}",
            )
            if isinstance(self.bits, Integral):
                problems.integer("bits", self.bits, 0)
            elif isinstance(self.bits, str):
                problems.one_of("bits", self.bits, BIT_FIELDS)
            else:
                problems.require(False, f"`bits` must be a position or one of {BIT_FIELDS}, got {self.bits!r}")
            for name, sites in (
                ("module", (*MODULE_SITES, *PARAMETER_SITES, "communication", "matmul")),
                ("parameter", (*PARAMETER_SITES, "communication")),
                ("state", ("optimizer_state", "update")),
            ):
                value = getattr(self, name)
                if value is not None:
                    problems.require(isinstance(value, str), f"`{name}` must be a string, got {value!r}")
                    problems.require(
                        self.site in sites or self.site not in SITES,
                        f"`{name}` does not apply to site {self.site!r}, only to {', '.join(sites)}",
                    )
            self._check_operator(problems)

    def _check_operator(self, problems: Problems) -> None:
        for name, allowed in (("operator", OPERATOR_SHARES), ("direction", DIRECTIONS), ("shape", SHAPES)):
            if (value := getattr(self, name)) is not None:
                problems.one_of(name, value, allowed)
                problems.require(self.site == "operator", f"`{name}` applies only to 'operator'")
        if self.site == "operator":
            problems.require(self.element is None, "`element` does not apply to 'operator', whose tensor is drawn")
            problems.require(self.shape is None or not self.sets_elements, "give `shape`, or `count` and `region`")
            problems.require(
                not (self.is_bad_device and (self.micro_batch or self.attempt)),
                "with `rate`, 'operator' strikes any pass, so `micro_batch` and `attempt` do not apply",
            )

    @property
    def is_bad_device(self) -> bool:
        """Whether it arises anew by chance in every pass."""
        return self.site == "operator" and self.rate is not None and self.kind == "transient"

    @property
    def sets_elements(self) -> bool:
        return (self.region, self.count) != ("element", 1)

    @property
    def sets_values(self) -> bool:
        return (self.corruption, self.bits, self.bit_count) != ("flip", "exponent", 1)

    def __str__(self) -> str:
        when = f"step {self.step}" if self.rate is None else f"rate {self.rate:g}"
        when += f" from step {self.step}" if self.is_bad_device and self.step else ""
        window = f", micro-batch {self.micro_batch}" if self.micro_batch else ""
        attempt = f", attempt {self.attempt}" if self.attempt else ""
        target = self.parameter or self.module or " ".join(filter(None, (self.direction, self.operator)))
        rank = "" if self.rank is None else f", rank {self.rank}"
        return f"{self.site} at {when}{window}{attempt}{rank}" + (f" in {target}" if target else "")


@dataclass(frozen=True, kw_only=True)
class Flip:
    """One element that changed.

    Attributes:
        fault: The position of its fault in the injector's list.
        target: The module or tensor. An operator is named as in ``backward mm #3``, that direction's fourth ``mm``.
        bit: The highest bit that changed.
        mask: All the bits that changed.
    """

    fault: int
    step: int
    micro_batch: int
    attempt: int
    site: str
    target: str
    dtype: str
    element: int
    bit: int
    mask: int
    old: float
    new: float
    rank: int = 0
