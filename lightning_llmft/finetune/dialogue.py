"""Writes a dialogue as the one string that the model sees, and finds what it is to learn in that."""

import functools
import json
import re
from dataclasses import replace
from typing import Any, NamedTuple, cast

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from lightning_llmft.finetune.chats import Json, Turn
from lightning_llmft.finetune.examples import Example

Range = tuple[int, int]
_PLACEHOLDER = "\ue000"  # A private-use character, which no answer starts or ends with.
_SOME_ANSWER = Turn("assistant", _PLACEHOLDER)
# A template is a program, and fails like one on a message that it does not expect.
_REJECTIONS = (TemplateError, TypeError, ValueError, LookupError, AttributeError)


class Rendered(NamedTuple):
    """A token is learnt if it touches a ``learnt`` range of characters and no ``hidden`` one."""

    text: str
    learnt: list[Range]
    hidden: list[Range]


def without_end(text: str, *ends: str) -> str:
    """Many files carry the end token already."""
    while end := next((end for end in ends if text.endswith(end)), None):
        text = text.removesuffix(end).rstrip()
    return text


class DialogueFormat:
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer, self._eos = tokenizer, str(tokenizer.eos_token)
        markers = sorted(tokenizer.get_added_vocab(), key=len, reverse=True)
        self._end_of_turn = re.compile(rf"\s*({'|'.join(map(re.escape, markers))})")
        self._wants_json_arguments = False

    def render(self, example: Example) -> Rendered:
        turns = [
            replace(turn, content=without_end(turn.content, *self._ends)) if turn.role == "assistant" else turn
            for turn in example.turns or []
        ]
        if not any(turn.is_learnt for turn in turns):
            return Rendered("", [], [])
        if not self._tokenizer.chat_template:
            return self._plain(turns, example)
        try:
            try:
                self._wants_json_arguments = False
                return self._templated(turns, example.tools)
            except TypeError:  # DeepSeek's templates join the arguments as a string
                self._wants_json_arguments = True
                return self._templated(turns, example.tools)
        except _REJECTIONS as error:
            raise example.row.error(f"the model's chat template rejects the messages: {error}") from error

    def ignores_tools(self, example: Example) -> bool:
        question = [Turn("user", _PLACEHOLDER)]
        try:
            return bool(self._tokenizer.chat_template) and self._apply(question, example.tools) == self._apply(question)
        except _REJECTIONS:
            return False

    @functools.cached_property
    def _ends(self) -> tuple[str, ...]:
        """What an answer must not end with, since an end is written after it."""
        if not self._tokenizer.chat_template:
            return (self._eos,)
        try:
            after = self._apply([Turn("user", "a"), _SOME_ANSWER]).partition(_PLACEHOLDER)[2]
        except _REJECTIONS:
            return ()
        return (marker[1], self._eos) if (marker := self._end_of_turn.match(after)) else ()

    def _plain(self, turns: list[Turn], example: Example) -> Rendered:
        text, learnt, hidden = "", [], []
        if example.tools:
            text = "Tools:\n" + "".join(f"{_dumps(tool['function'])}\n" for tool in example.tools)
        for turn in turns:
            if not example.is_pair:
                text += f"{turn.role.capitalize()}:\n"
            start, length = len(text), len(turn.content)
            calls = [f"<tool_call>{_dumps(call['function'])}</tool_call>" for call in turn.calls]
            text += "\n".join(filter(None, [turn.content, *calls]))
            if turn.role == "assistant" and len(text) > start:
                text += self._eos
            if turn.is_learnt:
                learnt.append((start, len(text)))
                hidden += [(start + begin, start + min(end, length)) for begin, end in turn.hidden if begin < length]
            text += "\n"
        return Rendered(text, learnt, hidden)

    def _templated(self, turns: list[Turn], tools: list[Json]) -> Rendered:
        # Few templates mark their assistant turns, and some write the last turn differently from the
        # others. What changes when an answer is swapped for a placeholder is that answer in any of them.
        text, learnt, hidden = self._apply(turns, tools), [], []

        def changed_by(index: int, content: str) -> Range:
            swapped = [*turns[:index], replace(turns[index], content=content), *turns[index + 1 :]]
            return _difference(text, self._apply(swapped, tools))

        for index, turn in enumerate(turns):
            if turn.calls:
                calls = self._range_of_calls(text, turns, index, tools)
            if not turn.is_learnt:
                continue
            start, end = changed_by(index, _PLACEHOLDER) if turn.content else (0, 0)
            if start < end:
                learnt.append((start, end if turn.calls else self._with_marker(text, end)))
            if turn.calls:
                learnt.append(calls)
            for begin, stop in turn.hidden:
                if turn.content[begin:stop]:
                    hidden.append(changed_by(index, turn.content[:begin] + _PLACEHOLDER + turn.content[stop:]))
        return Rendered(text, sorted(learnt, key=lambda one: one[1]), [one for one in hidden if one[0] < one[1]])

    def _range_of_calls(self, text: str, turns: list[Turn], index: int, tools: list[Json]) -> Range:
        """Results cannot stand without their calls, so the turn is measured where it is the last, and then found."""
        turn, before = turns[index], turns[:index]
        first, *others = turn.calls
        renamed = replace(turn, calls=[{**first, "function": {**first["function"], "name": _PLACEHOLDER}}, *others])
        short = self._apply([*before, turn], tools)
        name_in_short = _shared_length(short, self._apply([*before, renamed], tools))
        name = _shared_length(text, self._apply([*before, renamed, *turns[index + 1 :]], tools))
        if name == len(text) or name_in_short == len(short):
            raise ValueError("it does not write tool calls, so choose a model whose template does")
        start, end = _difference(short, self._apply([*before, _SOME_ANSWER], tools))
        return (
            name - _shared_length(short[start:name_in_short][::-1], text[:name][::-1]),
            name + _shared_length(short[name_in_short : self._with_marker(short, end)], text[name:]),
        )

    def _with_marker(self, text: str, end: int) -> int:
        """The marker after an answer is learnt too, or the model would never stop."""
        marker = self._end_of_turn.match(text, end)
        return marker.end() if marker else end

    def _apply(self, turns: list[Turn], tools: list[Json] | None = None) -> str:
        messages: list[Any] = []
        for turn in turns:
            calls = list(map(_with_json_arguments, turn.calls)) if self._wants_json_arguments else turn.calls
            messages.append({"role": turn.role, "content": turn.content, **turn.details})
            messages[-1].update({"tool_calls": calls} if calls else {})
        return cast(str, self._tokenizer.apply_chat_template(messages, tools=cast(Any, tools or None), tokenize=False))


def _with_json_arguments(call: Json) -> Json:
    return {**call, "function": {**call["function"], "arguments": _dumps(call["function"]["arguments"])}}


def _dumps(value: Json) -> str:
    return json.dumps(value, ensure_ascii=False)


def _difference(text: str, other: str) -> Range:
    start = _shared_length(text, other)
    return start, len(text) - _shared_length(text[start:][::-1], other[start:][::-1])


def _shared_length(one: str, other: str) -> int:
    differences = (index for index, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differences, min(len(one), len(other)))
