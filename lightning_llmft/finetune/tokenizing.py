"""Turns examples into token sequences of bounded length, and accounts for what did not fit."""

from collections.abc import Iterator

import torch
from transformers import PreTrainedTokenizerBase

from lightning_llmft.finetune.batches import IGNORED, Sample
from lightning_llmft.finetune.dialogue import DialogueFormat, without_end
from lightning_llmft.finetune.examples import Example, note_rows

# A tokenizer needs over a hundred bytes of memory for each character of the string that it is given.
_PIECE_LENGTH = 1_000_000


def tokenize(
    examples: list[Example], tokenizer: PreTrainedTokenizerBase, max_length: int, notes: list[str]
) -> list[Sample]:
    """Says in ``notes`` which rows were truncated or left out."""
    if all(example.turns is None for example in examples):
        texts = [without_end(example.text, str(tokenizer.eos_token)) for example in examples]
        note_rows(notes, "left out as empty", [one for one, text in zip(examples, texts, strict=True) if not text])
        return _pack(list(filter(None, texts)), tokenizer, max_length)
    return _mask(examples, tokenizer, max_length, notes)


def _start_tokens(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """What the tokenizer puts before a text. Some put an end token after it too, which would be a second one."""
    encoded = tokenizer("a", return_special_tokens_mask=True)
    return encoded["input_ids"][: [*encoded["special_tokens_mask"], 0].index(0)]


def _pack(texts: list[str], tokenizer: PreTrainedTokenizerBase, max_length: int) -> list[Sample]:
    stream, start = [], _start_tokens(tokenizer)
    for text in texts:
        for index, piece in enumerate(_pieces(text)):
            ids = tokenizer(piece, add_special_tokens=False, verbose=False)["input_ids"]
            ids = ids if index or ids[: len(start)] == start else start + ids
            stream.append(torch.tensor(ids, dtype=torch.int32))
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
    # A chat template writes its own start token.
    start = [] if tokenizer.chat_template else _start_tokens(tokenizer)
    samples, empty, truncated, unlabelled = [], [], [], []
    for example in examples:
        text, learnt, hidden = dialogue.render(example)
        if not learnt:
            empty.append(example)
            continue
        # One call for the whole text gives the tokens that the model will see in use.
        encoded = tokenizer(
            text[: min(learnt[-1][1], _PIECE_LENGTH)],
            add_special_tokens=False,
            return_offsets_mapping=True,
            verbose=False,
        )
        ids, offsets = encoded["input_ids"], encoded["offset_mapping"]
        if ids[: len(start)] != start:
            ids, offsets = start + ids, [(0, 0)] * len(start) + offsets
        tokens = torch.tensor(ids[:max_length], dtype=torch.int32)
        starts, ends = torch.tensor(offsets[:max_length]).T
        labelled = torch.stack([(starts < end) & (ends > begin) for begin, end in learnt]).any(dim=0)
        for begin, end in hidden:
            labelled &= (starts >= end) | (ends <= begin)
        if not labelled[1:].any():
            unlabelled.append(example)
            continue
        if len(ids) > max_length or learnt[-1][1] > _PIECE_LENGTH:
            truncated.append(example)
        samples.append(Sample(tokens, tokens.where(labelled, IGNORED)))
    if (with_tools := [example for example in examples if example.tools]) and dialogue.ignores_tools(with_tools[0]):
        note_rows(notes, "whose tools the model's chat template does not write", with_tools)
    note_rows(notes, "left out for an empty prompt or no response", empty)
    note_rows(notes, f"left out because the prompt alone fills max_length={max_length}", unlabelled)
    note_rows(notes, f"truncated to max_length={max_length}", truncated)
    return samples
