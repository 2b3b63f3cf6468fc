"""From evidence to an incident that every rank records alike."""

import time
from dataclasses import replace

from lightning_llmft.engine import explain
from lightning_llmft.engine.monitor import Monitor
from lightning_llmft.engine.rollback import Outcome
from lightning_llmft.records import Incident, Verdict
from lightning_llmft.recovery.strikes import Strikes
from lightning_llmft.recovery.verdict import Evidence, decide
from lightning_llmft.text import listed


class Verdicts:
    def __init__(self, monitor: Monitor, strikes: Strikes) -> None:
        self._monitor, self._collectives = monitor, monitor.loop.collectives
        self._strikes = strikes
        self._places = self._collectives.places()
        self._started = time.perf_counter()

    def start_clock(self) -> None:
        self._started = time.perf_counter()

    def reach(
        self, step: int, reason: str, evidence: Evidence, outcome: Outcome | None, unregistered: list[str]
    ) -> Incident:
        collectives, monitor = self._collectives, self._monitor
        blamed = monitor.blame.peek(monitor.guard.self_updating)
        monitor.blame.clear()
        # Damage on every rank has come through a collective.
        is_known = decide(evidence)[0] != Verdict.REPRODUCIBLE and (
            collectives.is_alone or len(blamed) < collectives.size
        )
        ranks = blamed if is_known else []
        places = [self._places[rank] for rank in ranks]
        count = max((self._strikes.count(place) + 1 for place in places), default=0)
        if self._strikes.limit is not None and count > self._strikes.limit:
            evidence = replace(evidence, strikes=count)
        verdict, action = decide(evidence)
        seconds, self._started = time.perf_counter() - self._started, time.perf_counter()
        where = listed(
            (
                f"host {place.host}, rank {rank}, device {place.device}"
                for rank, place in zip(ranks, places, strict=True)
            ),
            separator="; ",
        )
        message = f"step {step}: {reason}. " + explain.verdict(evidence, outcome, seconds, where, unregistered)
        if verdict in (Verdict.TRANSIENT, Verdict.CORRUPT_STATE) and not collectives.is_alone:
            message += f" At fault: {where}." if ranks else " The evidence points to no single rank."
        if count > 1 and not evidence.strikes:
            message += f" That makes {count:,} faults on this device."
        place = places[0]._asdict() if ranks else {}
        fields = {"rank": ranks[0] if ranks else None, "message": message, "seconds": seconds, **place}
        incident = collectives.broadcast(Incident(step=step, verdict=verdict, action=action, **fields))
        self._strikes.add(incident, dict(zip(ranks, places, strict=True)))
        return incident
