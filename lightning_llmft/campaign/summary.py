"""What a campaign found, in the terminal and as a page."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table

from lightning_llmft.arguments import file_errors, user_path
from lightning_llmft.campaign.folder import Folder, clean_unit, reference_units
from lightning_llmft.campaign.outcomes import HARMFUL, MEANINGS, NO_OUTCOME, NOT_MASKED, OUTCOMES
from lightning_llmft.campaign.plan import Plan
from lightning_llmft.campaign.plan_checks import unused_keys
from lightning_llmft.faults.fault import CAMPAIGN_SITES
from lightning_llmft.files.documents import replace_file
from lightning_llmft.reports.page import Example, HeatMap, Page, Section, Share
from lightning_llmft.text import counted, listed, printable

Row = dict[str, Any]
_Cells = dict[tuple[Any, str], Counter[str]]
_JUDGED = (*OUTCOMES, "harmless", "harmful")
_AXES = {
    "block": "block",
    "layer": "layer, over all blocks",
    "corruption": "corruption",
    "kind": "kind of fault",
    "phase": "precision and phase",
}


class Tally:
    """Counts over a campaign's rows, taken in one pass."""

    def __init__(self, rows: Iterable[Row]) -> None:
        self.outcomes: dict[str, Counter[str]] = defaultdict(Counter)  # for `step`, `full` and `protected` trials
        self.pairs: Counter[tuple[str, str]] = Counter()  # by the outcomes without and with protection
        # For each kind of trial and each axis: the outcomes, by that axis's value and the site.
        self.cells: dict[tuple[str, str], _Cells] = defaultdict(lambda: defaultdict(Counter))
        self.examples: dict[str, Row] = {}  # the first full trial with each outcome
        self.errors: Counter[str] = Counter()
        self.notable: Counter[str] = Counter()  # what a reader should know to trust the rest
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
            has_found = protected == "stopped" or set(row.get("protected_verdicts") or ()) - {"reproducible"}
            self.notable["found"] += bool(has_found)
            self.notable["protected identical"] += bool(row.get("protected_identical"))
            if outcome in NOT_MASKED:
                self._add_damage(row, is_missed=protected in NOT_MASKED)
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
                self._add_damage(row, is_missed=not row["alarm"])
            self.notable["non-finite"] += not row["finite"]
        else:
            self.notable["identical"] += row["identical"]
            # A masked trial that was not cut short has a whole curve to show.
            if outcome not in self.examples or (self.examples[outcome]["identical"] and not row["identical"]):
                self.examples[outcome] = row

    def _add_damage(self, row: Row, *, is_missed: bool) -> None:
        for axis, value in _axes(row).items():
            if axis in _AXES:
                self.cells[f"missed {row['trial']}", axis][value, row["site"]]["missed" if is_missed else "caught"] += 1


def _axes(row: Row) -> dict[str, Any]:
    axes = {"site": "all", "phase": (row["precision"], row["phase"])}
    several = "" if (row["bit_count"] or 1) == 1 else f", {row['bit_count']} bits"
    axes["corruption"] = f"{row['corruption']}{several}" + f", {row['region']}" * (row["site"] != "operator")
    if row["trial"] == "full":  # in one pass, all kinds are alike
        axes["kind"] = f"in {row['rate']:.1%} of passes" if row.get("rate") else row["kind"]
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


def plain_console() -> Console:
    """Names from the user's model stay text."""
    return Console(markup=False, highlight=False, emoji=False)


def report(out: str | Path) -> Path:
    """Prints what the campaign in ``out`` has found so far. Writes ``out/report.html`` and returns its path."""
    folder = Folder(user_path(out))
    plan, tally = folder.plan, Tally(folder.rows())
    sections = [*_full_sections(folder, tally), *_step_sections(folder, tally)]
    title = f"Fault campaign: {folder.path.absolute().name}"
    page = Page(title=title, facts=_facts(plan, tally), notes=_notes(folder, tally), sections=sections)
    console = plain_console()
    for section in sections:
        console.print(_terminal_table(section))
        console.print(*section.findings, sep="\n")
    for note in page.notes:
        console.print(printable(note), style="yellow")
    with file_errors(f"Cannot write {folder.page}"):
        replace_file(folder.page, page.html().encode(errors="replace"))
    console.print(f"Report: {folder.page}", soft_wrap=True)
    return folder.page


def _terminal_table(section: Section) -> Table:
    table = Table("outcome", *section.columns, title=f"{section.title}, with 95% intervals", title_justify="left")
    for name, cells in section.shares.items():
        table.add_row(name, *(f"{share.count:>6,} {share.percent:>6} ({share.range})" for share in cells))
    return table


def _facts(plan: Plan, tally: Tally) -> dict[str, str]:
    def described(spec: dict[str, Any]) -> str:
        return f"{spec['class_path']}({', '.join(f'{key}={value!r}' for key, value in spec['init_args'].items())})"

    specs = {"Model": plan.model, "Data": plan.data, "Optimizer": plan.optimizer, "Loss": plan.loss}
    facts = {name: described(spec) for name, spec in specs.items() if spec}
    if plan.checkpoint:
        facts["Start"] = plan.checkpoint
    if plan.paired:
        facts["Protection"] = ", ".join(f"{key}={value!r}" for key, value in plan.protection.items()) or "the defaults"
    step, full = (tally.outcomes[kind].total() for kind in ("step", "full"))
    facts["Trials"] = f"{counted(step, 'step trial')}; {counted(full, 'full trial')} of {plan.horizon} steps"
    return facts | {"Devices": f"{', '.join(plan.devices)}; seed {plan.seed}"}


def _notes(folder: Folder, tally: Tally) -> list[str]:
    plan, notable, notes = folder.plan, tally.notable, list(unused_keys(folder.plan))
    done, total = tally.outcomes["step"].total() + tally.outcomes["full"].total(), plan.step_trials + plan.full_trials
    if done < total:
        notes.append(f"Only {done:,} of {total:,} trials have run. The same `run` command goes on with the rest.")
    if notable["inexact step forks"]:
        notes.append(
            f"{counted(notable['inexact step forks'], 'step trial')} ran in a state that differs from the clean "
            "run's, because the recipe does not resume exactly from its checkpoints."
        )
    if notable["inexact full forks"]:
        notes.append(
            f"{counted(notable['inexact full forks'], 'full trial')} differed from the clean run before the fault. "
            "The recipe or the device does not repeat bit for bit, so their outcomes include that noise."
        )
    elif drifting := [f"{precision} at step {phase}" for precision, phase in _drifting_forks(folder)]:
        notes.append(
            f"The recipe does not resume exactly from its checkpoints ({listed(drifting)}). Trials are compared "
            "with clean runs that resumed in the same way."
        )
    return notes + [f"{counted(count, 'run')} failed with: {error}" for error, count in tally.errors.most_common(3)]


def _drifting_forks(folder: Folder) -> Iterator[tuple[str, int]]:
    for precision, phase in folder.trials().groups("full"):
        twin = reference_units(folder.plan, precision, phase)[0]
        if folder.is_prepared(twin):
            forked = folder.prepared(twin)["digests"]["0"]
            if forked != folder.prepared(clean_unit(precision))["digests"].get(str(phase), forked):
                yield precision, phase


def _share_table(columns: dict[str, Counter[str]], outcomes: Sequence[str]) -> dict[str, list[Share]]:
    names = [*outcomes, *(name for name in NO_OUTCOME if any(counts[name] for counts in columns.values()))]
    return {name: [Share(counts[name], counts.total()) for counts in columns.values()] for name in names}


def _full_sections(folder: Folder, tally: Tally) -> Iterator[Section]:
    if not (outcomes := tally.outcomes["full"]):
        return
    protected = "protected, of those not masked" if folder.plan.paired == "damaged" else "protected"
    columns = {"unprotected": outcomes} | ({protected: tally.outcomes["protected"]} if tally.pairs else {})
    findings = [
        f"Of the masked faults, {tally.notable['identical']:,} ended with the clean run's bits, and "
        f"{tally.notable['full unchanged']:,} changed no value to begin with."
    ]
    if tally.pairs:
        findings += _protection_findings(tally)
    if absent := [name for name in OUTCOMES if not outcomes[name]]:
        findings.append(f"Without protection, these did not occur: {', '.join(absent)}.")
    by_site = {site: counts for (_, site), counts in tally.cells["full", "site"].items()}
    sites = [site for site in CAMPAIGN_SITES if site in by_site]
    cells = {(name, site): Share(by_site[site][name], by_site[site].total()) for name in OUTCOMES for site in sites}
    yield Section(
        title="Full trials",
        columns=list(columns),
        shares=_share_table(columns, OUTCOMES),
        findings=findings,
        meanings=MEANINGS,
        examples=[_example(folder, tally.examples[name]) for name in OUTCOMES if name in tally.examples],
        heat_maps=[
            HeatMap(
                title="Outcomes at each site", rows=list(OUTCOMES), columns=sites, cells=cells, good_rows=("masked",)
            ),
            *_heat_maps(folder, tally, "missed full", "caught", "Damage that protection missed"),
            *_heat_maps(folder, tally, "full", "masked", "Not masked"),
        ],
    )


def _protection_findings(tally: Tally) -> Iterator[str]:
    damaged: Counter[str] = Counter()
    masked: Counter[str] = Counter()
    for (bare, protected), count in tally.pairs.items():
        if bare in NOT_MASKED:
            damaged[protected] += count
        elif bare == "masked":
            masked[protected] += count
    notable, stopped = tally.notable, tally.outcomes["protected"]["stopped"]
    yield (
        f"Protection found a fault in {notable['found']:,} of {counted(tally.pairs.total(), 'run')}, and "
        f"{notable['protected identical']:,} ended with the clean run's bits."
    )
    if damaged:
        removed = Share(damaged["masked"], damaged.total())
        yield (
            f"It removed {removed.count:,} of the {counted(removed.total, 'fault')} that did damage: "
            f"{removed.percent} ({removed.range}), {notable['repaired']:,} of them to the bit. "
            f"It stopped the run for {damaged['stopped']:,} more."
        )
    if stopped:
        yield "A stop is the intended answer to a fault that lasts or cannot be repaired, even if it did no damage yet."
    if worse := masked.total() - masked["masked"] - masked["stopped"]:
        yield f"{counted(worse, 'masked fault')} did damage under protection."


def _example(folder: Folder, row: dict[str, Any]) -> Example:
    band = folder.band(row["precision"], row["phase"])
    held_out = "not finite" if row["held_out"] is None else f"{row['held_out']:.4g}"
    stalled = f" Stopped learning: {listed(row['stalled'], 2)}." if row["stalled"] else ""
    target = row.get("target") or row["module"] or f"the {row['site']}"
    error = f"an error of the shape '{row['corruption']}'" if row["site"] == "operator" else row["corruption"]
    caption = (
        f"{row['id']}: {error} at {row['site']} in {target}, {_axes(row)['kind']}. "
        f"Held-out {held_out}; clean {band.twin.held_out:.4g} ± {band.held_out_width:.2g}.{stalled}"
    )
    return Example(row["outcome"], caption, row["phase"], row["losses"], band.twin.losses, band.step_width)


def _step_sections(folder: Folder, tally: Tally) -> Iterator[Section]:
    if not (outcomes := tally.outcomes["step"]):
        return
    findings = [
        f"A fault is harmful if it moves the gradient by {HARMFUL:.0%} of its norm or more. "
        f"{tally.notable['non-finite']:,} gave NaN or infinity, and "
        f"{tally.notable['step unchanged']:,} changed no value."
    ]
    if harmful := tally.notable["harmful in a pass"]:
        seen = Share(tally.notable["harmful alarmed"], harmful)
        findings.append(
            f"The detector raised an alarm for {seen.percent} ({seen.range}) of the {harmful:,} harmful faults in "
            "the passes."
        )
    yield Section(
        title="Step trials",
        columns=["trials"],
        shares=_share_table({"trials": outcomes}, ("harmless", "harmful")),
        findings=findings,
        meanings=MEANINGS,
        heat_maps=[
            *_heat_maps(folder, tally, "step", "harmless", "Harmful"),
            *_heat_maps(folder, tally, "missed step", "caught", "Harmful without an alarm"),
        ],
    )


def _heat_maps(folder: Folder, tally: Tally, kind: str, benign: str, label: str) -> Iterator[HeatMap]:
    in_model_order = (name for target in folder.manifest["targets"] for name in groups_of(target["name"]).values())
    places = {name: place for place, name in enumerate(dict.fromkeys(in_model_order))}
    bits = sorted(axis for trial, axis in tally.cells if trial == kind and axis.startswith("bit "))
    for axis in (*_AXES, *bits):
        if not (counts := tally.cells[kind, axis]):
            continue
        values = sorted({value for value, _ in counts}, key=lambda value: (places.get(value, 0), value))
        if axis == "kind" and values == ["transient"]:
            continue
        names = {value: "{}, step {}".format(*value) if axis == "phase" else str(value) for value in values}
        sites = [site for site in CAMPAIGN_SITES if any(site == struck for _, struck in counts)]
        cells = {
            (names[value], site): Share(outcomes.total() - outcomes[benign], outcomes.total())
            for (value, site), outcomes in counts.items()
        }
        if axis in _AXES:
            yield HeatMap(title=f"{label}, by {_AXES[axis]}", rows=list(names.values()), columns=sites, cells=cells)
        else:
            yield HeatMap(
                title=f"{label}, by the one bit struck in {axis.removeprefix('bit ')}",
                rows=sites,
                columns=list(names.values())[::-1],
                cells={(site, bit): share for (bit, site), share in cells.items()},
                narrow=True,
            )
