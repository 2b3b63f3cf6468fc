"""Turns examples into token sequences of bounded length, and accounts for what did not fit."""

import re
from collections.abc import Iterator
from typing import cast

import torch
from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from lightning_llmft.finetune.batches import IGNORED, Sample
from lightning_llmft.finetune.examples import Example, Message

# A dialogue as one string, and the ranges of its characters that the model should learn.
Rendered = tuple[str, list[tuple[int, int]]]
_PLACEHOLDER = "\ue000"  # A private-use character, which no answer starts or ends with.
# A tokenizer needs over a hundred bytes of memory for each character of the string that it is given.
_PIECE_LENGTH = 1_000_000


class DialogueFormat:
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer
        markers = sorted(tokenizer.get_added_vocab(), key=len, reverse=True)
        self._end_of_turn = re.compile(rf"\s*(?:{'|'.join(map(re.escape, markers))})")

    def render(self, example: Example) -> Rendered:
        messages = example.messages or []
        if not any(map(_is_answer, messages)):
            return "", []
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
        return text, learnt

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
        return text, learnt

    def _apply(self, messages: list[Message]) -> str:
        return cast(str, self._tokenizer.apply_chat_template(messages, tokenize=False))


def _shared_length(one: str, other: str) -> int:
    differences = (index for index, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differences, min(len(one), len(other)))


def _is_answer(message: Message) -> bool:
    return message["role"] == "assistant" and bool(message["content"])


def tokenize(
    examples: list[Example], tokenizer: PreTrainedTokenizerBase, max_length: int, notes: list[str]
) -> list[Sample]:
    """Says in ``notes`` which rows were truncated or left out."""
    if all(example.messages is None for example in examples):
        _note(notes, "left out as empty", [example for example in examples if not example.text])
        return _pack([example.text for example in examples if example.text], tokenizer, max_length)
    return _mask(examples, tokenizer, max_length, notes)


def _pack(texts: list[str], tokenizer: PreTrainedTokenizerBase, max_length: int) -> list[Sample]:
    stream = []
    for text in texts:
        for index, piece in enumerate(_pieces(text)):
            ids = tokenizer(piece, add_special_tokens=index == 0, verbose=False)["input_ids"]
            stream.append(torch.tensor(ids, dtype=torch.int32))
        if ids[-1:] != [tokenizer.eos_token_id]:
            stream.append(torch.tensor([tokenizer.eos_token_id], dtype=torch.int32))
    blocks = torch.cat(stream).split(max_length) if stream else ()
    # A last block of one token is the final end-of-text token, with nothing to predict it from.
    return [Sample(block, block) for block in blocks if len(block) > 1]


def _pieces(text: str) -> Iterator[str]:
    start = 0
    while len(text) - start > _PIECE_LENGTH:
        limit = start + _PIECE_LENGTH
        end = text.rfind("\n", start, limit) + 1 or limit
        yield text[start:end]
        start = end
    yield text[start:]


def _mask(
    examples: list[Example], tokenizer: PreTrainedTokenizerBase, max_length: int, notes: list[str]
) -> list[Sample]:
    dialogue = DialogueFormat(tokenizer)
    samples, empty, truncated, unlabelled = [], [], [], []
    for example in examples:
        text, learnt = dialogue.render(example)
        if not learnt:
            empty.append(example)
            continue
        # One call for the whole text gives the tokens that the model will see in use. A chat template
        # writes its own start token.
        encoded = tokenizer(
            text[: min(learnt[-1][1], _PIECE_LENGTH)],
            add_special_tokens=not tokenizer.chat_template,
            return_offsets_mapping=True,
            verbose=False,
        )
        tokens = torch.tensor(encoded["input_ids"][:max_length], dtype=torch.int32)
        starts, ends = torch.tensor(encoded["offset_mapping"][:max_length]).T
        labelled = torch.stack([(starts < end) & (ends > start) for start, end in learnt]).any(dim=0)
        if not labelled[1:].any():
            unlabelled.append(example)
            continue
        if len(encoded["input_ids"]) > max_length or learnt[-1][1] > _PIECE_LENGTH:
            truncated.append(example)
        samples.append(Sample(tokens, tokens.where(labelled, IGNORED)))
    _note(notes, "left out for an empty prompt or no response", empty)
    _note(notes, f"left out because the prompt alone fills max_length={max_length}", unlabelled)
    _note(notes, f"truncated to max_length={max_length}", truncated)
    return samples


def _note(notes: list[str], what: str, examples: list[Example]) -> None:
    if examples:
        positions = ", ".join(example.row.position for example in examples[:3])
        notes.append(f"Rows {what}: {len(examples):,} ({positions}{', ...' if len(examples) > 3 else ''}).")
