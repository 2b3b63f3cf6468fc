"""Finds the text, the chat or the prompt and response in a row."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

from lightning_llmft.finetune.chats import Json, Turn, read_tools, read_turns, text_of
from lightning_llmft.finetune.marks import LABELS, refuse_token_masks, row_marks, weight_of
from lightning_llmft.finetune.rows import REJECTED, Row, is_blank, matching_layouts, no_layout, preference_pair

_TOOLS = ("tools", "functions")


@dataclass(frozen=True, slots=True)
class Example:
    """A plain text, or turns of which the assistant's are learnt. A prompt and response are two turns."""

    row: Row
    text: str = ""
    turns: list[Turn] | None = None
    is_pair: bool = False
    tools: list[Json] = field(default_factory=list)


def read_examples(rows: Iterable[Row], fields: Sequence[str] | None, notes: list[str]) -> list[Example]:
    """One example a row that is to be learnt. Says in ``notes`` which fields were read and which were not."""
    examples: list[Example] = []
    layouts: list[tuple[str, ...]] = []
    used: dict[str, None] = {}
    seen: dict[str, None] = {}
    for row in chain.from_iterable(map(_instances, rows)):
        layouts.append(layout := _layout(row, fields))
        example = _example(row, layout)
        if examples and (example.turns is None) != (examples[0].turns is None):
            raise row.error(f"plain text and dialogue cannot be mixed (compare {examples[0].row.position})")
        used |= dict.fromkeys(layout)
        if example.turns is not None and not example.is_pair:
            keys = [key for key in _TOOLS if key in row.values and key not in layout]
            example = replace(example, tools=[tool for key in keys for tool in read_tools(row, key)])
            used |= dict.fromkeys(keys)
        examples.append(example)
        seen |= dict.fromkeys(row.values)
        seen |= {f"a message's {key}": None for turn in example.turns or () for key in turn.unread}
    marks = row_marks([one.row for one in examples], layouts, is_text=bool(examples) and examples[0].turns is None)
    used |= dict.fromkeys(marks)
    if unused := [key for key in seen if key not in used]:
        notes.append(f"Fields read: {', '.join(used)}. Not read: {', '.join(unused[:12])}.")
    return _without_marked(examples, marks, notes)


def _without_marked(examples: list[Example], marks: list[str], notes: list[str]) -> list[Example]:
    kept, left_out, masked, weighted = [], [], [], []
    for example in examples:
        answers = [turn for turn in example.turns or () if turn.role == "assistant"]
        has_marks = any(turn.hidden or not turn.weight for turn in answers)
        weight = weight_of(example.row, "the row", example.row.values, marks)
        if not weight or (has_marks and not any(turn.is_learnt for turn in answers)):
            left_out.append(example)
            continue
        kept.append(example)
        masked += [example] * has_marks
        weighted += [example] * (not {weight, *(turn.weight for turn in answers)} <= {0, 1})
    note_rows(notes, "left out as marked not to be learnt" + f" by `{'`, `'.join(marks)}`" * bool(marks), left_out)
    for key in (key for key in marks if key in LABELS):
        note_rows(notes, f"without a `{key}`, which are learnt", [e for e in kept if is_blank(e.row.values.get(key))])
    note_rows(notes, "with answers, or parts of them, that are seen but not learnt", masked)
    note_rows(notes, "with a weight other than 0 or 1, which counts as 1", weighted)
    return kept


def note_rows(notes: list[str], what: str, examples: list[Example]) -> None:
    if examples:
        positions = ", ".join(example.row.position for example in examples[:3])
        notes.append(f"Rows {what}: {len(examples):,} ({positions}{', ...' if len(examples) > 3 else ''}).")


def _instances(row: Row) -> list[Row]:
    """Self-Instruct keeps each instruction's inputs and outputs in a list."""
    instances = row.values.get("instances")
    if not (instances and isinstance(instances, list) and all(isinstance(i, dict) for i in instances)):
        return [row]
    shared = [pair for pair in row.values.items() if pair[0] != "instances"]
    return [Row.of(row.source, row.position, [*shared, *instance.items()]) for instance in instances]


def _layout(row: Row, fields: Sequence[str] | None) -> tuple[str, ...]:
    values, layouts = row.values, matching_layouts(row.values, fields)
    if not layouts:
        raise row.error(no_layout(values, fields))
    refuse_token_masks(row)
    if rejected := [key for key in REJECTED if not is_blank(values.get(key))]:
        # UltraFeedback's split for supervised training repeats the chosen chat as `messages`.
        if not (fields or (layouts == [("messages",)] and values["messages"] == values.get("chosen"))):
            raise row.error(preference_pair(values))
        if layouts[0][-1] in rejected:
            raise row.error(f"`fields` ends with {layouts[0][-1]!r}, which is the answer not to learn")
    if len(layouts) > 1:
        choices = " or ".join(f"[{', '.join(layout)}]" for layout in layouts)
        raise row.error(f"the row can be read in more than one way. Set `fields` to {choices}")
    return layouts[0]


def _example(row: Row, layout: tuple[str, ...]) -> Example:
    if len(layout) > 1:
        return _pair(row, layout)
    key = layout[0]
    value = row.values[key]
    is_chat = key in ("messages", "conversations")
    # A table holds a chat as JSON in one cell.
    if isinstance(value, str) and key != "text" and re.match(r'\s*\[\s*\{\s*"', value):
        value = row.json(repr(key), value)
    if not (is_chat or isinstance(value, list)):
        return Example(row, text=text_of(row, repr(key), value))
    if value and not isinstance(value, list):
        raise row.error(f'{key!r} must be a JSON list such as [{{"role": "user", "content": "..."}}]')
    return Example(row, turns=read_turns(row, value or []))


def _pair(row: Row, layout: tuple[str, ...]) -> Example:
    *prompts, response = parts = [_part(row, key) for key in layout]
    if all(isinstance(part, str) for part in parts):
        prompt = "\n\n".join(filter(None, map(str, prompts)))
        # Without its prompt, a response is a damaged row rather than something to learn.
        pair = [Turn("user", prompt), Turn("assistant", str(response))] if prompt else []
        return Example(row, turns=pair, is_pair=True)
    # TRL's conversational rows. Answers within the prompt are context.
    context: list[Turn] = []
    for key, part in zip(layout, prompts, strict=False):
        context += [Turn("system" if key == "system" else "user", part)] * bool(part) if isinstance(part, str) else part
    answers = [Turn("assistant", response)] if isinstance(response, str) else response
    if _said(answers[: len(context)]) == _said(context):  # a chosen chat may repeat its prompt
        answers = answers[len(context) :]
    return Example(row, turns=[replace(turn, weight=0.0) for turn in context] + answers if context else [])


def _part(row: Row, key: str) -> str | list[Turn]:
    value: Any = row.values[key]
    if isinstance(value, str) and re.match(r'\s*\[\s*\{\s*"(role|content|from)"', value):
        try:
            return read_turns(row, row.json(repr(key), value))
        except ValueError:  # a text that merely starts like a chat
            if re.search(r'"(role|from)"\s*:', value) and re.search(r'"(content|value)"\s*:', value):
                raise
    messages = [value] if isinstance(value, dict) and value.keys() & {"role", "from"} else value
    return read_turns(row, messages) if isinstance(messages, list) else text_of(row, repr(key), value)


def _said(turns: list[Turn]) -> list[tuple[str, str]]:
    return [(turn.role, turn.content) for turn in turns]
