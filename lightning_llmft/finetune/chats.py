"""The turns of a chat and their tool calls, in the spellings of OpenAI, ShareGPT and the common trainers."""

import json
import re
from dataclasses import dataclass, field
from itertools import groupby
from operator import itemgetter
from typing import Any

from lightning_llmft.finetune.marks import LABELS, RANGES, WEIGHTS, learnt_by_ranges, weight_of
from lightning_llmft.finetune.rows import Row, field_key, is_blank, with_numbers

_ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "tool_call": "call",
    "function_call": "call",
    "tool": "tool",
    "function": "tool",
    "observation": "tool",
    "tool_response": "tool",
    "function_response": "tool",
    "ipython": "tool",
}
_TEXT_PARTS = (None, "text", "input_text", "output_text")
_OF_RESULTS = ("name", "tool_call_id")
_READ = {"role", "from", "content", "value", "tool_calls", "function_call", *_OF_RESULTS, *WEIGHTS, *LABELS, *RANGES}
_SURROGATE = re.compile("[\ud800-\udfff]")

Json = dict[str, Any]


@dataclass(slots=True)
class Turn:
    """Attributes:
    calls: In the form that chat templates take, with the arguments as a dict.
    weight: 0 for a turn that is seen but not learnt.
    hidden: Ranges of the content that are not learnt, though the rest of the turn is.
    details: Which call a tool's result answers.
    unread: The message's other fields.
    """

    role: str
    content: str
    calls: list[Json] = field(default_factory=list)
    weight: float = 1.0
    hidden: list[tuple[int, int]] = field(default_factory=list)
    details: Json = field(default_factory=dict)
    unread: list[str] = field(default_factory=list)

    @property
    def is_learnt(self) -> bool:
        shown = len(self.content) - sum(len(self.content[start:end]) for start, end in self.hidden)
        return self.role == "assistant" and self.weight > 0 and bool(shown or self.calls)


def read_turns(row: Row, items: list[Any]) -> list[Turn]:
    turns: list[Turn] = []
    for number, item in enumerate(items, 1):
        turn = _turn(row, f"message {number}", item)
        if turn.role == "call" and turns and (last := turns[-1]).role == "assistant":
            # One answer, which ms-swift writes as a message for its text and one for each call.
            if not (last.weight or last.calls):
                last.weight, last.hidden = 1.0, [(0, len(last.content))]
            last.calls += turn.calls
            last.weight *= turn.weight
            continue
        turn.role = "assistant" if turn.role == "call" else turn.role
        turns.append(turn)
    _name_results(turns)
    return turns


def _name_results(turns: list[Turn]) -> None:
    """Some templates want the function's name with its result, which most formats leave to the order or an id."""
    waiting: list[Json] = []
    for turn in turns:
        if turn.role != "tool":
            waiting = list(turn.calls)
        elif waiting:
            named = (call for call in waiting if "id" in call and call["id"] == turn.details.get("tool_call_id"))
            waiting.remove(call := next(named, waiting[0]))
            turn.details.setdefault("name", call["function"]["name"])


def read_tools(row: Row, key: str) -> list[Json]:
    tools = [_fields(row, f"an entry of {key!r}", tool) for tool in _listed(row, repr(key), row.values[key])]
    functions = [
        tool.get("function") or {k: v for k, v in tool.items() if v is not None and k != "type"} for tool in tools
    ]
    if not all(isinstance(function, dict) and function.get("name") for function in functions):
        raise row.error(f"each entry of {key!r} must be a function with a `name`")
    return [{"type": "function", "function": _plain_json(row, repr(key), function)} for function in functions]


def text_of(row: Row, what: str, value: Any) -> str:
    # Leading space stays: it is indentation in code.
    return _raw_text(row, what, value).replace("\r\n", "\n").rstrip()


def _raw_text(row: Row, what: str, value: Any) -> str:
    if value is None or (isinstance(value, float) and value != value):  # pandas writes a blank as NaN.
        return ""
    if not isinstance(value, str | int | float):
        raise row.error(f"{what} must be text, but is a {type(value).__name__}")
    if broken := _SURROGATE.search(text := str(value)):
        raise row.error(f"{what} holds {broken.group()!a}, which is half of a character")
    return text


def _turn(row: Row, what: str, item: Any) -> Turn:
    item = row.json(what, item) if isinstance(item, str) and item.startswith("{") else item
    values = _fields(row, what, item) if isinstance(item, dict) else {}
    role, content = ("from", "value") if "from" in values else ("role", "content")
    calls = [call for key in ("tool_calls", "function_call") for call in _listed(row, what, values.get(key))]
    if role not in values or not (content in values or calls):
        raise row.error(f"{what} needs a `role` and a `content`")
    speaker = _ROLES.get(field_key(str(values[role])).replace("-", "_"))
    if speaker is None:
        raise row.error(f"{what} has the role {values[role]!r}, not one of {', '.join(_ROLES)}")
    if not is_blank(values.get("mask")):
        raise row.error(f"{what} has a `mask`, which may mean to learn it or not to. Write `weight`: 0 or 1 instead")
    body, weight = values.get(content), weight_of(row, what, values)
    if speaker == "call":
        body, calls = None, calls + _listed(row, what, body)
    elif speaker == "tool" and isinstance(body, dict | list) and not _are_parts(body):
        body = json.dumps(with_numbers(body), ensure_ascii=False)
    pieces = []
    for part in body if isinstance(body, list) else [{"text": body}]:
        part = _fields(row, what, part) if isinstance(part, dict) else {"text": part}
        key = next((key for key in ("text", "value", "content") if part.get(key) is not None), "text")
        share = weight_of(row, f"a part of {what}", part)
        if part.get("type") == "tool_call":
            calls += _listed(row, what, part.get(key))
            weight *= share
        elif part.get("type") in _TEXT_PARTS and key in part:
            pieces.append((_raw_text(row, what, part[key]), share > 0))
        else:
            raise row.error(f"{what} has a part of type {part.get('type')!r}, and only text and tool calls are read")
    if calls and speaker not in ("assistant", "call"):
        raise row.error(f"{what} holds a tool call, but is not the assistant's")
    calls = [_fields(row, f"a tool call of {what}", call) for call in calls]
    for call in calls:
        weight *= weight_of(row, f"a tool call of {what}", call)
    for ranges in (values[key] for key in RANGES if not is_blank(values.get(key))):
        characters = [(character, is_learnt) for text, is_learnt in pieces for character in text]
        named = learnt_by_ranges(row, what, _listed(row, what, ranges), len(characters))
        pieces = [(one, is_learnt and too) for (one, is_learnt), too in zip(characters, named, strict=True)]
        weight *= any(named)
    text, hidden = _joined(pieces)
    details = {key: text_of(row, what, values[key]) for key in _OF_RESULTS if speaker == "tool" and values.get(key)}
    unread = [key for key, value in values.items() if key not in _READ and not is_blank(value)]
    return Turn(speaker, text, [_call(row, what, call) for call in calls], weight, hidden, details, unread)


def _are_parts(body: Any) -> bool:
    return isinstance(body, list) and all(
        isinstance(p, dict) and (p.get("type") == "text" or "text" in p) for p in body
    )


def _joined(pieces: list[tuple[str, bool]]) -> tuple[str, list[tuple[int, int]]]:
    text, hidden = "", []
    for is_learnt, group in groupby(pieces, itemgetter(1)):
        start = len(text)
        text += "".join(piece for piece, _ in group).replace("\r\n", "\n")
        hidden += [(start, len(text))] * (not is_learnt)
    return text.rstrip(), hidden


def _call(row: Row, what: str, call: Json) -> Json:
    what = f"a tool call of {what}"
    function = _fields(row, what, call.get("function") or call)
    if not (name := text_of(row, what, function.get("name"))):
        raise row.error(f"{what} has no `name`")
    arguments = function.get("arguments", function.get("parameters"))
    arguments = {} if is_blank(arguments) else row.json(what, arguments) if isinstance(arguments, str) else arguments
    if not isinstance(arguments, dict):
        raise row.error(f"the `arguments` of {what} must be a JSON object")
    named = {"id": text_of(row, what, call["id"])} if call.get("id") else {}
    return {**named, "type": "function", "function": {"name": name, "arguments": _plain_json(row, what, arguments)}}


def _plain_json(row: Row, what: str, value: Json) -> Json:
    # Arrow reads some strings as dates.
    return json.loads(_raw_text(row, what, json.dumps(with_numbers(value), ensure_ascii=False, default=str)))


def _listed(row: Row, what: str, value: Any) -> list[Any]:
    """Tables, and data sets with a fixed schema, hold these as JSON in a string."""
    value = None if is_blank(value) else row.json(what, value) if isinstance(value, str) else value
    return value if isinstance(value, list) else [] if value is None else [value]


def _fields(row: Row, what: str, value: Any) -> Json:
    value = row.json(what, value) if isinstance(value, str) else value
    if not isinstance(value, dict):
        raise row.error(f"{what} must be a JSON object")
    return Row.of(row.source, row.position, value.items()).values
