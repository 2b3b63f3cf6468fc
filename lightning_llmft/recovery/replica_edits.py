"""Edits by user code on which replicas disagree. A flip while that code ran looks like one."""

from collections import Counter

from torch import Tensor

from lightning_llmft.engine.attribution import FaultAttribution
from lightning_llmft.engine.ports import Loop
from lightning_llmft.engine.replicas import Replicas
from lightning_llmft.measure.scan import checksum
from lightning_llmft.pytorch.bits import differ_by_single_bits, words
from lightning_llmft.pytorch.shards import local
from lightning_llmft.recovery.step_log import StepLog

# Arithmetic changes a whole tensor, and a fault hardly ever more than this share of it.
_LARGEST_FAULT = 0.01


def deliberate_edits(loop: Loop, log: StepLog, replicas: Replicas, names: list[str]) -> list[str]:
    """Tensors that only some replicas edited, and in no way like a fault: an average kept on rank 0, say."""
    collectives, slots = loop.collectives, loop.state.slots()
    own = {name for _, values in log.open_edits() for name in values.copies if name in names}
    everyone, found = collectives.gather(own), []
    for name in (name for name in names if any(name in edited for edited in everyone)):
        value = local(slots[name].tensor).detach().cpu() if name in slots else None
        source = next((rank for rank in replicas.group_of(name) if name not in everyone[rank]), None)
        for sender in sorted(collectives.union([] if source is None else [source])):
            unedited = collectives.broadcast(value, sender)
            if sender == source and name in own and not _looks_like_a_fault(unedited, value):
                found.append(name)
    return collectives.union(found)


def _looks_like_a_fault(before: Tensor | None, after: Tensor | None) -> bool:
    if before is None or after is None or before.shape != after.shape or before.dtype != after.dtype:
        return False
    changed = int((words(before) != words(after)).sum())
    return changed <= _LARGEST_FAULT * after.numel() or differ_by_single_bits(before, after)


def reconcile_edits(
    loop: Loop, attribution: FaultAttribution, log: StepLog, replicas: Replicas, names: list[str]
) -> list[str]:
    """Gives every replica the edit that most made. In a tie, making none wins; without that, nothing changes.

    Returns the tensors whose edits this rank has replaced.
    """
    collectives, edits = loop.collectives, log.open_edits()
    held = {name: [(number, one.copies[name]) for number, one in edits if name in one.copies] for name in names}
    edited = collectives.union(name for name in names if held[name])
    everyone = collectives.gather({name: tuple(checksum(copy) for _, copy in held[name]) for name in edited})
    replaced = []
    for name in edited:
        made = {rank: everyone[rank][name] for rank in replicas.group_of(name)}
        votes = Counter(made.values())
        tied = [edit for edit, count in votes.items() if count == max(votes.values())]
        winner = tied[0] if len(tied) == 1 else () if () in tied else None
        loses = winner is not None and made[collectives.rank] != winner
        source = next(rank for rank, edit in made.items() if edit == winner) if loses else None
        sources = collectives.gather(source)
        attribution.note_ranks([rank for rank, one in enumerate(sources) if one is not None])
        for sender in sorted({one for one in sources if one is not None}):
            copies = collectives.broadcast(held[name], sender)
            if sender == source:
                log.replace_edits(name, copies)
                replaced.append(name)
    return replaced
