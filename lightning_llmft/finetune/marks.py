"""How data formats say that a row, a turn or a part of one is not to be learnt."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from lightning_llmft.finetune.rows import Row, is_blank

# OpenAI and ShareGPT; Axolotl; ms-swift; LlamaFactory.
WEIGHTS = ("weight", "train", "training", "loss", "loss_scale", "loss_weight")
# KTO's verdict on an answer. Other data sets keep a class in `label`.
LABELS = ("label", "kto_tag")
# Axolotl's ranges of characters.
RANGES = ("train_detail", "train_details", "training_detail", "training_details")
_TOKEN_MASKS = ("completion_mask", "assistant_masks", "loss_mask", "loss_weights")
_IGNORED_TOKEN = ("-100", -100)
# A spreadsheet writes its booleans in the user's language.
_WORDS = dict.fromkeys(("true", "yes", "wahr", "vrai", "verdadero", "verdadeiro", "vero", "desirable"), 1.0)
_WORDS |= dict.fromkeys(("false", "no", "falsch", "faux", "falso", "undesirable"), 0.0)


def as_weight(value: Any) -> float | None:
    """``None`` if it is neither a boolean nor a number."""
    word = str(value).strip().casefold()
    try:
        number = _WORDS[word] if word in _WORDS else float(word.replace(",", ".").replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        return None
    return max(number, 0.0) if math.isfinite(number) else None


def weight_of(row: Row, what: str, values: Mapping[str, Any], keys: Sequence[str] = (*WEIGHTS, *LABELS)) -> float:
    """0 if any mark says not to learn it, and 1 without marks."""
    weight = 1.0
    for key in (key for key in keys if not is_blank(values.get(key))):
        if (found := as_weight(values[key])) is None and key != "label":
            raise row.error(
                f"{what} has `{key}` {values[key]!r}, where true, false or a number says whether to learn it"
            )
        weight *= 1.0 if found is None else found
    return weight


def row_marks(rows: Sequence[Row], layouts: Sequence[tuple[str, ...]], *, is_text: bool) -> list[str]:
    """The columns that say whether a row is to be learnt. Only the whole column tells a mark from a class or a note."""
    read, marks = {key for layout in set(layouts) for key in layout}, []
    for key in (key for key in (*WEIGHTS, *LABELS) if key not in read):
        filled = [row for row in rows if not is_blank(row.values.get(key))]
        words = [str(row.values[key]).strip().casefold() for row in filled]
        weights = list(map(as_weight, words))
        is_verdict = key in LABELS
        odd = [
            row for row, one in zip(filled, weights, strict=True) if one is None or (is_verdict and one not in (0, 1))
        ]
        # One stray cell, such as a total, must not turn verdicts into classes.
        are_classes = is_text or 2 * len(odd) >= len(filled) or sum(one is not None and one > 1 for one in weights) > 1
        if key == "label" and are_classes and not {"true", "false"} & {*words}:
            continue
        if odd and (len(odd) < len(filled) or is_verdict):
            raise odd[0].error(
                f"`{key}` is {odd[0].values[key]!r}, where true, false, 1 or 0 says whether to learn the row. If it "
                "means something else, rename the field"
            )
        if filled and not odd:
            marks.append(key)
    return marks


def refuse_token_masks(row: Row) -> None:
    labels = row.values.get("labels")
    hides_tokens = isinstance(labels, list) and any(label in _IGNORED_TOKEN or label is False for label in labels)
    for key in (*_TOKEN_MASKS, *["labels"] * hides_tokens):
        if not is_blank(row.values.get(key)):
            raise row.error(
                f"`{key}` marks tokens or steps that are not to be learnt, and cannot be matched to the text. Give "
                "`messages`, or a prompt and a response, without that field"
            )


def learnt_by_ranges(row: Row, what: str, ranges: Any, length: int) -> list[bool]:
    """For each character. As in Axolotl, both offsets are inclusive, and what no range names is not learnt."""
    learnt, hidden = [False] * length, []
    try:
        for entry in ranges:
            begin, end = int(entry["begin_offset"]), int(entry["end_offset"])
            if not 0 <= begin <= end or (weight := as_weight(entry["train"])) is None:
                raise ValueError
            place = slice(begin, end + 1)
            learnt[place] = [True] * len(learnt[place])
            hidden += [place] * (not weight)
    except (KeyError, TypeError, ValueError):
        raise row.error(f"{what} needs a `begin_offset`, an `end_offset` and `train` in each of its ranges") from None
    for place in hidden:
        learnt[place] = [False] * len(learnt[place])
    return learnt
