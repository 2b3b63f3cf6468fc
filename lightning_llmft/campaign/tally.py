"""Counts over a campaign's rows, taken in one pass."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

from lightning_llmft.campaign.outcomes import NOT_MASKED, OUTCOMES

Row = dict[str, Any]
_JUDGED = (*OUTCOMES, "harmless", "harmful")


class Tally:
    """Attributes:
    outcomes: For ``step``, ``full`` and ``protected`` trials.
    pairs: By the outcomes without and with protection.
    cells: For each kind of trial and each axis: the outcomes, by that axis's value and the site.
    examples: The first full trial with each outcome.
    notable: Counts of what a reader should know to trust the rest.
    """

    def __init__(self, rows: Iterable[Row]) -> None:
        self.outcomes: dict[str, Counter[str]] = defaultdict(Counter)
        self.pairs: Counter[tuple[str, str]] = Counter()
        self.cells: dict[tuple[str, str], dict[tuple[Any, str], Counter[str]]] = defaultdict(
            lambda: defaultdict(Counter)
        )
        self.examples: dict[str, Row] = {}
        self.errors: Counter[str] = Counter()
        self.notable: Counter[str] = Counter()
        seen = set()
        for row in rows:
            if row["id"] not in seen:
                seen.add(row["id"])
                self._add(row)

    def _add(self, row: Row) -> None:
        kind, outcome = row["trial"], row["outcome"]
        self.outcomes[kind][outcome] += 1
        for key in ("error", "protected_error"):
            if row.get(key) and (row[key] in self.errors or len(self.errors) < 1000):
                self.errors[row[key]] += 1
        if (protected := row.get("protected_outcome")) is not None:
            self.outcomes["protected"][protected] += 1
            self.pairs[outcome, protected] += 1
            self.notable["repaired"] += outcome in NOT_MASKED and bool(row.get("protected_identical"))
        if outcome != "unmeasured":
            for axis, value in _axes(row).items():
                self.cells[kind, axis][value, row["site"]][outcome] += 1
        if outcome not in _JUDGED:
            return
        self.notable[f"inexact {kind} forks"] += not row["forked_exactly"]
        self.notable[f"{kind} unchanged"] += row["changed"] == 0
        if kind == "step":
            if outcome == "harmful" and row["site"] != "weight":  # a stored weight is for checksums to find
                self.notable["harmful in a pass"] += 1
                self.notable["harmful alarmed"] += row["alarm"]
            self.notable["non-finite"] += not row["finite"]
        else:
            self.notable["identical"] += row["identical"]
            # A masked trial that was not cut short has a whole curve to show.
            if outcome not in self.examples or (self.examples[outcome]["identical"] and not row["identical"]):
                self.examples[outcome] = row


def _axes(row: Row) -> dict[str, Any]:
    axes = {"site": "all", "phase": (row["precision"], row["phase"])}
    several = "" if (row["bit_count"] or 1) == 1 else f", {row['bit_count']} bits"
    axes["corruption"] = f"{row['corruption']}{several}, {row['region']}"
    if row["module"] is not None:
        axes |= groups_of(row["module"])
    if row["bit_count"] == 1 and row.get("changed"):
        axes[f"bit {row['dtype']}"] = row["bit"]
    return axes


def groups_of(module: str) -> dict[str, str]:
    """`h.3.mlp.fc` is in the block `h.3`, and is the layer `h.*.mlp.fc`."""
    if found := re.fullmatch(r"(.*?\.|)(\d+)(\..+)", module, re.DOTALL):
        return {"block": found[1] + found[2], "layer": f"{found[1]}*{found[3]}"}
    return {"block": module, "layer": module}
