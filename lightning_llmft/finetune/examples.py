"""Finds the text, the chat or the prompt and response in a row."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

from lightning_llmft.finetune.rows import Row, decode_json, field_key, matching_layouts, no_layout

_ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "tool": "tool",
}
_SURROGATE = re.compile("[\ud800-\udfff]")

Message = dict[str, str]


@dataclass(frozen=True, slots=True)
class Example:
    """A plain text, or messages whose assistant turns are learnt. A prompt and response are two messages."""

    row: Row
    text: str = ""
    messages: list[Message] | None = None
    is_pair: bool = False


def read_examples(rows: Iterable[Row], fields: Sequence[str] | None, notes: list[str]) -> list[Example]:
    """One example a row. Says in ``notes`` which fields were read and which were not."""
    examples: list[Example] = []
    used: dict[str, None] = {}
    seen: dict[str, None] = {}
    for row in chain.from_iterable(map(_instances, rows)):
        layout = _layout(row, fields)
        example = _example(row, layout)
        if examples and (example.messages is None) != (examples[0].messages is None):
            raise row.error(f"plain text and dialogue cannot be mixed (compare {examples[0].row.position})")
        examples.append(example)
        used |= dict.fromkeys(layout)
        seen |= dict.fromkeys(row.values)
    if unused := [key for key in seen if key not in used]:
        notes.append(f"Fields read: {', '.join(used)}. Not read: {', '.join(unused[:12])}.")
    return examples


def _instances(row: Row) -> list[Row]:
    """Self-Instruct keeps each instruction's inputs and outputs in a list."""
    instances = row.values.get("instances")
    if not (instances and isinstance(instances, list) and all(isinstance(i, dict) for i in instances)):
        return [row]
    shared = [pair for pair in row.values.items() if pair[0] != "instances"]
    return [Row.of(row.source, row.position, [*shared, *instance.items()]) for instance in instances]


def _layout(row: Row, fields: Sequence[str] | None) -> tuple[str, ...]:
    layouts = matching_layouts(row.values, fields)
    if not layouts:
        raise row.error(no_layout(row.values, fields))
    if len(layouts) > 1:
        choices = " or ".join(f"[{', '.join(layout)}]" for layout in layouts)
        raise row.error(f"the row can be read in more than one way. Set `fields` to {choices}")
    return layouts[0]


def _example(row: Row, layout: tuple[str, ...]) -> Example:
    if len(layout) > 1:
        *prompts, response = (_text(row, repr(key), row.values[key]) for key in layout)
        prompt = "\n\n".join(filter(None, prompts))
        pair = [{"role": "user", "content": prompt}, {"role": "assistant", "content": response}]
        # Without its prompt, a response is a damaged row rather than something to learn.
        return Example(row, messages=pair if prompt else [], is_pair=True)
    key = layout[0]
    value = row.values[key]
    is_chat = key in ("messages", "conversations")
    # A table holds a chat as JSON in one cell.
    if isinstance(value, str) and key != "text" and re.match(r'\s*\[\s*\{\s*"', value):
        value = _json_cell(row, key, value.strip())
    if not (is_chat or isinstance(value, list)):
        return Example(row, text=_text(row, repr(key), value))
    if value and not isinstance(value, list):
        raise row.error(f'{key!r} must be a JSON list such as [{{"role": "user", "content": "..."}}]')
    return Example(row, messages=[_message(row, n, item) for n, item in enumerate(value or [], 1)])


def _json_cell(row: Row, key: str, cell: str) -> Any:
    try:
        value, end = decode_json(cell)
    except ValueError as error:
        raise row.error(f"in {key!r}, {error}") from error
    if end < len(cell):
        raise row.error(f"in {key!r}, text follows the list of messages")
    return value


def _message(row: Row, number: int, item: Any) -> Message:
    values = Row.of(row.source, row.position, item.items()).values if isinstance(item, dict) else {}
    if values.get("tool_calls") or values.get("function_call"):
        raise row.error(f"message {number} holds a tool call, and only text is supported")
    role, content = ("from", "value") if "from" in values else ("role", "content")
    if role not in values or content not in values:
        raise row.error(f"message {number} needs a `role` and a `content`")
    speaker = _ROLES.get(field_key(str(values[role])))
    if speaker is None:
        raise row.error(f"message {number} has the role {values[role]!r}, not one of {', '.join(_ROLES)}")
    body = values[content]
    if isinstance(body, list) and all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in body):
        body = "".join(part["text"] for part in body)
    return {"role": speaker, "content": _text(row, f"message {number}", body)}


def _text(row: Row, what: str, value: Any) -> str:
    if value is None or (isinstance(value, float) and value != value):  # pandas writes a blank as NaN.
        return ""
    if not isinstance(value, str | int | float):
        raise row.error(f"{what} must be text, but is a {type(value).__name__}")
    # Leading space stays: it is indentation in code.
    text = str(value).replace("\r\n", "\n").rstrip()
    if broken := _SURROGATE.search(text):
        raise row.error(f"{what} holds {broken.group()!a}, which is half of a character")
    return text
