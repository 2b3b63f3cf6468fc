"""Comparing like devices, which ran the same work on the same numbers."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from lightning_llmft.screen.outcome import Device

# Of rounds on which the devices differ. One that errs always would otherwise fill the memory.
_MOST_KEPT = 1000


class Peers:
    """Devices of one model."""

    def __init__(self, devices: Sequence[Device]) -> None:
        self._devices = devices
        self._next = [0] * len(devices)
        self._has_left = [False] * len(devices)
        self._open: defaultdict[int, dict[int, int]] = defaultdict(dict)
        self._names: dict[int, str] = {}
        self._disputed: list[tuple[str, dict[int, int]]] = []

    def hear(self, device: Device, message: dict[str, Any]) -> None:
        place = self._place(device)
        number, self._next[place] = self._next[place], self._next[place] + 1
        if message["digest"] is not None:
            self._open[number][place] = message["digest"]
            self._names[number] = f"{message['piece']} in {message['format']}"
        self._close(number)

    def leave(self, device: Device) -> None:
        self._has_left[self._place(device)] = True
        for number in list(self._open):
            self._close(number)

    def _place(self, device: Device) -> int:
        return next(place for place, one in enumerate(self._devices) if one is device)

    def _close(self, number: int) -> None:
        if number in self._open and all(
            left or at > number for at, left in zip(self._next, self._has_left, strict=True)
        ):
            digests, name = self._open.pop(number), self._names.pop(number)
            for place in digests:
                self._devices[place].compared_rounds += len(digests) > 1
            if len(set(digests.values())) > 1 and len(self._disputed) < _MOST_KEPT:
                self._disputed.append((name, digests))

    def judge(self) -> None:
        """A majority proves the others wrong. Without one, none of them can be called good."""
        for device in self._devices:
            self.leave(device)
        self._excuse_common_errors()
        for name, digests in self._disputed:
            ((usual, votes),) = Counter(digests.values()).most_common(1)
            for place, digest in digests.items():
                if 2 * votes > len(digests) and digest != usual and not (device := self._devices[place]).proof:
                    device.check = "peers"
                    device.proof = f"its results for {name} differ from those on which {votes} like devices agree"
        for name, digests in self._disputed:
            trusted = {place: digest for place, digest in digests.items() if not self._devices[place].proof}
            for place, digest in trusted.items():
                if others := [self._devices[other].name for other in trusted if trusted[other] != digest]:
                    device, doubt = self._devices[place], f"its results for {name} differ from {others[0]}'s"
                    device.doubt = device.doubt or f"{doubt}, and no majority says which is right"

    def _excuse_common_errors(self) -> None:
        """Chips do not all fail in the same round with the same elements."""
        failures = {(one.check, one.proof, at) for one, at in zip(self._devices, self._next, strict=True)}
        if len(self._devices) > 1 and len(failures) == 1 and self._devices[0].check == "identity":
            for device in self._devices:
                device.doubt = f"{device.proof}, but alike on every such device, which points to the software"
                device.proof = device.check = None
