"""Each device's record, from the event logs and the strike logs, judged by the strike log's rules."""

from collections import Counter
from dataclasses import dataclass, field

from lightning_llmft.records import PROOFS_TO_EXCLUDE, Grade, Verdict
from lightning_llmft.reports.run.history import History
from lightning_llmft.reports.run.launches import EvidenceFile, Happening, Launch, Place
from lightning_llmft.reports.run.records import Record


@dataclass
class Device:
    """A device has one record for drills, and one for real faults."""

    place: Place
    is_drill: bool
    faults: list[Happening] = field(default_factory=list)
    evidence: list[EvidenceFile] = field(default_factory=list)
    platform: dict[str, str] = field(default_factory=dict)
    is_listed: bool = False

    def graded(self, grade: str) -> int:
        return sum(fault.evidence == grade for fault in self.faults)

    @property
    def is_persistent(self) -> bool:
        return any(fault.verdict == Verdict.PERSISTENT for fault in self.faults)

    @property
    def is_unproven(self) -> bool:
        return self.graded(Grade.SUSPICION) == len(self.faults)

    @property
    def should_go(self) -> bool:
        return self.is_listed or self.is_persistent or self.graded(Grade.PROOF) >= PROOFS_TO_EXCLUDE

    @property
    def rank(self) -> int | None:
        """Its latest, since a restart may give it another."""
        return next((fault.rank for fault in reversed(self.faults) if fault.rank is not None), None)

    @property
    def tally(self) -> str:
        words = {Grade.PROOF: "proven", Grade.SUSPICION: "suspected", "": "ungraded"}
        parts = [f"{count:,} {word}" for grade, word in words.items() if (count := self.graded(grade))]
        faults = f"{' and '.join(parts) or len(self.faults)} fault{'s' * (len(self.faults) != 1)}"
        return faults + (", one of them persistent" if self.faults[1:] else ", persistent") * self.is_persistent

    def __str__(self) -> str:
        return str(self.place) + ("" if self.rank is None else f" (rank {self.rank})")


def device_records(history: History) -> list[Device]:
    """Of those with a fault, the worst first. Every launch counts, also one whose steps were thrown away."""
    devices: dict[tuple[Place, bool], Device] = {}

    def device(place: Place, is_drill: bool) -> Device:
        return devices.get((place, is_drill)) or devices.setdefault((place, is_drill), Device(place, is_drill))

    logged: Counter[tuple[Place, int, str, bool]] = Counter()
    for launch in history.launches:
        for fault in faults_of(launch):
            if fault.place:
                record = device(fault.place, launch.is_drill)
                record.faults.append(fault)
                # Another host may have another device and driver.
                is_first_host = launch.places and launch.places[0] and launch.places[0].host == fault.place.host
                versions = {key: value for key, value in launch.platform.items() if key not in ("model", "driver")}
                record.platform = launch.platform if is_first_host else versions
                logged[fault.place, fault.step, fault.verdict, launch.is_drill] += 1
    for strike in history.strikes:
        place, is_drill = Place(strike.text("host"), strike.text("device")), _is_drill(strike, history.launches)
        record, step, verdict = device(place, is_drill), strike.fields["step"], strike.text("verdict")
        record.is_listed |= bool(strike.flag("exclude"))
        if logged[key := (place, step, verdict, is_drill)] > 0:
            logged[key] -= 1
        else:  # of a run whose event log is elsewhere, or of the second device of an incident
            fault = Happening(step, strike.time or 0.0, "", rank=strike.count("rank"), place=place, verdict=verdict)
            fault.evidence = strike.text("evidence")
            record.faults.append(fault)
    for launch in history.launches:
        for file in launch.evidence:
            if known := devices.get((file.place, launch.is_drill)):
                known.evidence.append(file)
                known.platform = file.platform or known.platform
    for record in devices.values():
        record.faults.sort(key=lambda fault: fault.time)
    return sorted(devices.values(), key=lambda one: (not one.should_go, -one.graded(Grade.PROOF), -len(one.faults)))


def faults_of(launch: Launch) -> list[Happening]:
    """Without recovery nothing runs again, so only an operator's two results are proof."""
    alarms = [alarm for alarm in launch.alarms if alarm.is_fault]
    for alarm in alarms:
        alarm.evidence = Grade.PROOF if alarm.kind == "operator" else Grade.SUSPICION
    return [incident for incident in launch.incidents if incident.is_fault] + alarms


def _is_drill(strike: Record, launches: list[Launch]) -> bool:
    """Release 0.2.0 did not say, and wrote whole seconds."""
    if (flag := strike.flag("drill")) is not None:
        return flag
    time, step = strike.time or 0.0, strike.fields["step"]
    during = (launch for launch in launches if launch.began - 1 <= time <= launch.last_seen + 1)
    return any(launch.is_drill and any(one.step == step for one in launch.incidents) for launch in during)


def clean_places(history: History, devices: list[Device]) -> dict[str, list[str]]:
    """By host, the devices that took part and have no real fault on record."""
    faulty = {device.place for device in devices if not device.is_drill}
    hosts: dict[str, list[str]] = {}
    for place in dict.fromkeys(place for launch in history.launches for place in launch.places):
        if place and place not in faulty:
            hosts.setdefault(place.host, []).append(place.device)
    return hosts
