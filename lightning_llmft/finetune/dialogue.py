"""Writes messages as one string, and finds the parts of it that the model should learn."""

import re
from typing import NamedTuple, cast

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from lightning_llmft.finetune.examples import Example, Message

_PLACEHOLDER = "\ue000"  # A private-use character, which no answer starts or ends with.


class Rendered(NamedTuple):
    text: str
    learnt: list[tuple[int, int]]  # ranges of characters


class DialogueFormat:
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer
        markers = sorted(tokenizer.get_added_vocab(), key=len, reverse=True)
        self._end_of_turn = re.compile(rf"\s*(?:{'|'.join(map(re.escape, markers))})")

    def render(self, example: Example) -> Rendered:
        messages = example.messages or []
        if not any(map(_is_answer, messages)):
            return Rendered("", [])
        if not self._tokenizer.chat_template:
            return self._plain(messages, example.is_pair)
        try:
            return self._templated(messages)
        except TemplateError as error:
            raise example.row.error(f"the model's chat template rejects the messages: {error}") from error

    def _plain(self, messages: list[Message], is_pair: bool) -> Rendered:
        text, learnt = "", []
        for message in messages:
            if not is_pair:
                text += f"{message['role'].capitalize()}:\n"
            start = len(text)
            text += message["content"]
            if _is_answer(message):
                text += str(self._tokenizer.eos_token)
                learnt.append((start, len(text)))
            text += "\n"
        return Rendered(text, learnt)

    def _templated(self, messages: list[Message]) -> Rendered:
        # Few templates mark their assistant turns, and some write the last turn differently from the
        # others. What changes when an answer is swapped for a placeholder is that answer in any of them.
        text, learnt = self._apply(messages), []
        for index, message in enumerate(messages):
            if _is_answer(message):
                swapped = [*messages[:index], {**message, "content": _PLACEHOLDER}, *messages[index + 1 :]]
                other = self._apply(swapped)
                start = _shared_length(text, other)
                end = len(text) - _shared_length(text[start:][::-1], other[start:][::-1])
                # The marker after an answer is learnt too, or the model would never stop.
                marker = self._end_of_turn.match(text, end)
                if start < end:
                    learnt.append((start, marker.end() if marker else end))
        return Rendered(text, learnt)

    def _apply(self, messages: list[Message]) -> str:
        return cast(str, self._tokenizer.apply_chat_template(messages, tokenize=False))


def _shared_length(one: str, other: str) -> int:
    differences = (index for index, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differences, min(len(one), len(other)))


def _is_answer(message: Message) -> bool:
    return message["role"] == "assistant" and bool(message["content"])
