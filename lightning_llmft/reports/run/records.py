"""The lines of an event log or a strike log, whose fields may hold anything."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from lightning_llmft.errors import ConfigurationError
from lightning_llmft.files.decoding import LONGEST_LINE, lines_of
from lightning_llmft.text import printable

# Of both logs.
NEWEST_VERSION = 1
_LONGEST_TEXT, _MOST_ITEMS = 700, 100
_LARGEST = 1 << 48
# The year 9000, in seconds. Later times cannot be written in every time zone.
_LAST_TIME = 2.2e11
# So many lines without a record, and it is some other file.
_PATIENCE = 20


class Record:
    """A field of the wrong type reads as missing."""

    __slots__ = ("fields",)

    def __init__(self, fields: object) -> None:
        self.fields: dict[str, Any] = fields if isinstance(fields, dict) else {}

    def text(self, key: str) -> str:
        return shown(self.fields.get(key))

    def count(self, key: str) -> int | None:
        return value if is_count(value := self.fields.get(key)) else None

    def seconds(self, key: str) -> float:
        value = self.fields.get(key)
        return float(value) if isinstance(value, int | float) and 0 <= value < _LARGEST else 0.0

    def flag(self, key: str) -> bool | None:
        return value if isinstance(value := self.fields.get(key), bool) else None

    def items(self, key: str) -> list[Any]:
        return value if isinstance(value := self.fields.get(key), list) else []

    def texts(self, key: str) -> list[str]:
        return list(filter(None, map(shown, self.items(key)[:_MOST_ITEMS])))

    @property
    def time(self) -> float | None:
        try:
            moment = datetime.fromisoformat(self.fields["time"])
            seconds = moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
        except (KeyError, TypeError, ValueError, OverflowError):
            return None
        return seconds if 0 <= seconds < _LAST_TIME else None

    @property
    def is_event(self) -> bool:
        return isinstance(self.fields.get("event"), str) and "time" in self.fields and self.count("step") is not None

    @property
    def is_strike(self) -> bool:
        is_placed = self.text("host") and self.text("device")
        return bool(is_placed) and self.flag("exclude") is not None and self.count("step") is not None


def is_count(value: object) -> bool:
    return type(value) is int and 0 <= value < _LARGEST


def number(value: object) -> float | None:
    """Logs spell out what is not finite."""
    try:
        return float(value) if isinstance(value, int | float | str) and not isinstance(value, bool) else None
    except ValueError:
        return None
    except OverflowError:
        return math.inf


def shown(value: object) -> str:
    if not isinstance(value, str):
        return ""
    text = value if len(value) <= _LONGEST_TEXT else value[:_LONGEST_TEXT] + "…"
    return text if text.isprintable() else printable(text)


def utc(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%d %H:%M:%S} UTC"


@dataclass
class Log:
    """Attributes:
    damaged: How many lines held no record, apart from those that a kill has cut short.
    is_cut: Whether the last line is cut short.
    """

    path: Path
    damaged: int = 0
    is_cut: bool = False
    whole: int = field(default=0, repr=False)

    def records(self, *, of_strikes: bool = False) -> Iterator[Record]:
        unread = 0
        for line in self._lines():
            record = self._parsed(line)
            if record and (record.is_strike if of_strikes else record.is_event):
                # A launch that follows a kill starts on a new line.
                self.damaged += max(unread - (record.fields.get("event") == "start"), 0)
                self.whole, unread = self.whole + 1, 0
                yield record
            elif (unread := unread + 1) > _PATIENCE and not self.whole:
                return
        self.is_cut |= unread > 0
        self.damaged += max(unread - 1, 0)
        if self.whole and self.damaged > max(self.whole, _PATIENCE):
            share = f"{self.damaged:,} of its {self.damaged + self.whole:,} lines"
            raise ConfigurationError(f"{self.path} is too damaged for a report: {share} hold no record.")

    def _lines(self) -> Iterator[str]:
        try:
            yield from lines_of(self.path, on_cut=self._note_broken_archive)
        except ConfigurationError as error:
            if error.__cause__:
                raise
            message = (
                f"{self.path} is damaged after record {self.whole:,}: a line has over {LONGEST_LINE:,} characters."
            )
            raise ConfigurationError(message) from None

    def _parsed(self, line: str) -> Record | None:
        try:
            record = Record(json.loads(line.lstrip("\ufeff").removesuffix("\x1a") or "null"))
        except (ValueError, RecursionError):
            return None
        if (version := record.count("version")) is None:
            return None
        if version > NEWEST_VERSION and ("event" in record.fields or "exclude" in record.fields):
            raise NewerLog(f"{self.path} has version {version}. Upgrade lightning-llmft.")
        return record

    def _note_broken_archive(self, _: str) -> None:
        self.damaged += 1


class NewerLog(ConfigurationError):
    pass
