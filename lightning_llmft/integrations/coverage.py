"""What each check covers in this run, and what none does, in the event log."""

from dataclasses import dataclass

from lightning_llmft.engine.events import Event
from lightning_llmft.engine.ports import Loop, Sink
from lightning_llmft.engine.sampling import Sampling
from lightning_llmft.engine.updates import UpdateCheck
from lightning_llmft.engine.verifier import StateVerifier
from lightning_llmft.measure.probes import Probes
from lightning_llmft.pytorch.offloading import offloaded_tensors
from lightning_llmft.text import counted, listed

_NEVER = "The data, samples that the model generates, validation, and flips while your own code runs between steps."


@dataclass(frozen=True)
class Coverage(Event):
    checks: list[dict[str, str]]
    gaps: list[str]


@dataclass(eq=False)
class CoverageSurvey:
    """Much of it shows only once a step has run, and some only in a checked step."""

    _loop: Loop
    _sink: Sink
    _probes: Probes
    _verifier: StateVerifier
    _updates: UpdateCheck
    _sampling: Sampling

    def __post_init__(self) -> None:
        self._told: Coverage | None = None
        self._gaps: list[str] = []

    def tell(self) -> None:
        """If it has changed."""
        self._gaps = []
        covered = {
            "Statistics": self._statistics(),
            "Checksums": self._checksums(),
            "Updates": self._update(),
            "Recomputation": self._recomputation(),
            "Operators": self._operators(),
            "Products": "Linear layers, convolutions and experts, against checksums, in every step."
            * bool(self._probes.products),
            "Replicas": self._replicas(),
        }
        checks = [{"check": name, "covers": text} for name, text in covered.items() if text]
        if (coverage := Coverage(checks, [*self._gaps, _NEVER])) != self._told:
            self._told = coverage
            self._sink.event(coverage)

    def _statistics(self) -> str:
        outputs = self._probes.outputs
        if outputs.unprobed:
            self._gaps.append(f"The outputs of {counted(outputs.unprobed, 'compiled or fused layer')}.")
        gradients, layers = (
            counted(trained_weights(self._loop), "gradient"),
            counted(len(outputs.names), "layer output"),
        )
        return f"Large faults in the loss, {gradients} and {layers}, in every step."

    def _checksums(self) -> str:
        index, verifier = self._loop.state.latest_index, self._verifier
        if on_disk := sum(one.store is None for one in offloaded_tensors(self._loop.state.model)):
            self._gaps.append(f"{counted(on_disk, 'weight')} that are offloaded to disk.")
        if verifier.self_updating:
            self._gaps.append(
                f"Flips in what the recipe changes within a step: {listed(sorted(verifier.self_updating))}."
            )
        turns = f" {len(index.frozen):,} are frozen, and may take turns." if index.frozen else ""
        return f"Any flip in {len(index.names):,} weights, buffers and optimizer tensors, in every step.{turns}"

    def _update(self) -> str:
        self._gaps += self._updates.gaps()
        return self._updates.coverage

    def _recomputation(self) -> str:
        compared, dropped = self._probes.recomputation.regions() if self._probes.recomputation else ([], [])
        if dropped:
            self._gaps.append(f"The checkpointed regions {listed(dropped)}, whose forward pass does not repeat.")
        is_sampled = not (self._sampling.bound and self._sampling.interval == 1)
        if is_sampled and compared:
            self._gaps.append(
                "In unchecked steps, small faults in the backward pass, and outside checkpointed regions."
            )
        elif is_sampled:
            self._gaps.append(
                "In unchecked steps, small faults in the forward and backward pass. With activation checkpointing, "
                "most of the forward pass is covered."
            )
        regions = counted(len(compared), "checkpointed region")
        return f"Faults beyond round-off in the forward pass of {regions}, in every step." * bool(compared)

    def _operators(self) -> str:
        checks = self._probes.operators
        if checks.unseen:
            self._gaps.append(
                f"Small faults in the kernels of {listed(sorted(checks.unseen))}, which are only replayed."
            )
        if checks.too_large:
            self._gaps.append(f"Calls of {listed(sorted(checks.too_large))} that leave no memory for a second result.")
        if self._sampling.bound:
            return "Products, attention, experts, norms, scatters and elementwise operators, in sampled steps."
        self._gaps.append(self._sampling.described())
        return ""

    def _replicas(self) -> str:
        size = self._loop.collectives.size
        is_replicated = size > 1 and self._loop.parallelism.has_whole_replicas
        return f"Any difference between the state of {size:,} ranks, in every step." * is_replicated


def trained_weights(loop: Loop) -> int:
    weights = loop.state.model.parameters() if loop.parallelism.deepspeed else loop.state.trained().values()
    return sum(weight.requires_grad for weight in weights)
