"""Edits by user code on which replicas disagree. A flip while that code ran looks like one."""

from collections import Counter

from lightning_llmft.core.checksum import checksum
from lightning_llmft.engine.journal import Journal
from lightning_llmft.engine.monitor import Monitor
from lightning_llmft.engine.replicas import Replicas


def reconcile_edits(monitor: Monitor, journal: Journal, replicas: Replicas, names: list[str]) -> list[str]:
    """Gives every replica the edit that most made. In a tie, making none wins; without that, nothing changes.

    Returns the tensors whose edits this rank has replaced.
    """
    team, gaps = monitor.loop.team, journal.open_edits()
    held = {name: [(gap, one.copies[name]) for gap, one in gaps if name in one.copies] for name in names}
    edited = team.union(name for name in names if held[name])
    everyone = team.gather({name: tuple(checksum(copy) for _, copy in held[name]) for name in edited})
    replaced = []
    for name in edited:
        made = {rank: everyone[rank][name] for rank in replicas.group_of(name)}
        votes = Counter(made.values())
        tied = [edit for edit, count in votes.items() if count == max(votes.values())]
        winner = tied[0] if len(tied) == 1 else () if () in tied else None
        loses = winner is not None and made[team.rank] != winner
        source = next(rank for rank, edit in made.items() if edit == winner) if loses else None
        sources = team.gather(source)
        monitor.blame.note_ranks([rank for rank, one in enumerate(sources) if one is not None])
        for sender in sorted({one for one in sources if one is not None}):
            copies = team.broadcast(held[name], sender)
            if sender == source:
                journal.replace_edits(name, copies, monitor.loop.state)
                replaced.append(name)
    return replaced
