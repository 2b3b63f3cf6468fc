"""What a file marks as not to be learnt never is. Tool calls, preference pairs and end tokens."""

import json
from pathlib import Path

import datasets
import pytest
from tokenizers import processors

from lightning_llmft import ConfigurationError
from lightning_llmft.finetune import TextData
from lightning_llmft.finetune.tiny import byte_tokenizer

END = "<|endoftext|>"
CHATML = (
    "{% if tools %}<tools>{{ tools | tojson }}{% endif %}{% for m in messages %}<start>{{ m.role }}\n{{ m.content }}"
    "{% for c in m.tool_calls %}<call>{{ c.function | tojson }}</call>{% endfor %}<stop>\n{% endfor %}"
)


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


ASK, RIGHT, WRONG = turn("user", "Legs?"), turn("assistant", "EIGHT"), turn("assistant", "SIX")


def load(rows, **options):
    if isinstance(rows, list):
        Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    data = TextData(
        "rows.jsonl" if isinstance(rows, list) else rows, held_out=0, max_length=2000, **{"tokenizer": "tiny"} | options
    )
    data.setup()
    return data


def seen(data):
    return "|".join(data.tokenizer.decode(tokens) for tokens, _ in data.train_dataloader().dataset)


def learnt(data):
    return "|".join(data.tokenizer.decode(labels[labels != -100]) for _, labels in data.train_dataloader().dataset)


def saved(template=None, markers=("<start>", "<stop>"), surrounds=False):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(list(markers))
    tokenizer.chat_template = template
    if surrounds:
        special = [(token, tokenizer.convert_tokens_to_ids(token)) for token in ("<start>", END)]
        tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(f"<start> $A {END}", None, special)
    tokenizer.save_pretrained("tokenizer")
    return "tokenizer"


@pytest.fixture(params=["plain", "template"])
def style(request):
    """A tokenizer, and the token that ends its answers."""
    return ("tiny", END) if request.param == "plain" else (saved(CHATML), "<stop>")


MARKS = [
    {"weight": 0},
    {"weight": 0.0},
    {"Weight": "0"},
    {"train": False},
    {"training": "False"},
    {"loss": False},
    {"loss": True, "loss_scale": 0},
    {"loss_weight": 0.0},
    {"label": False},
    {"train_detail": []},
]


@pytest.mark.parametrize("mark", MARKS, ids=json.dumps)
def test_a_marked_turn_is_seen_and_not_learnt(mark, style):
    tokenizer, end = style
    data = load([{"messages": [ASK, WRONG | mark, ASK, RIGHT | {"weight": 1, "loss": None}]}], tokenizer=tokenizer)
    assert learnt(data) == f"EIGHT{end}"
    assert f"SIX{end}" in seen(data)
    assert "seen but not learnt: 1 (line 1)" in data.summary


def test_sharegpt_turns_are_marked_alike():
    chat = [("human", "a", None), ("gpt", "SIX", 0), ("human", "b", None), ("gpt", "EIGHT", 1)]
    row = {"conversations": [{"from": role, "value": text, "weight": weight} for role, text, weight in chat]}
    assert learnt(load([row])) == f"EIGHT{END}"


def span(begin, end, train):
    return {"begin_offset": begin, "end_offset": end, "train": train}


@pytest.mark.parametrize(
    "answer",
    [
        {"content": [{"text": "a\r\n"}, {"type": "text", "text": "SIX", "train": False}, {"text": " EIGHT"}]},
        {"content": [{"type": "text", "value": v, "weight": w} for v, w in (("a\n", 1), ("SIX", 0), (" EIGHT", 1))]},
        {"content": "a\r\nSIX EIGHT", "train_detail": [span(0, 2, True), span(3, 5, False), span(6, 11, True)]},
        {"content": "a\nSIX EIGHT", "training_detail": [span(2, 4, False), span(0, 99, True)]},
        {"content": "a\nSIX EIGHT", "train_details": [span(0, 1, True), span(5, 10, True)]},
    ],
)
def test_marked_parts_of_a_turn(answer, style):
    tokenizer, end = style
    data = load([{"messages": [ASK, {"role": "assistant", **answer}]}], tokenizer=tokenizer)
    assert learnt(data) == f"a\n EIGHT{end}"
    assert "a\nSIX EIGHT" in seen(data)


def test_a_token_that_is_partly_marked_is_not_learnt():
    parts = [{"text": "SI", "train": False}, {"text": "X!"}]
    assert learnt(load([{"messages": [ASK, turn("assistant", parts)]}], tokenizer=saved(markers=["SIX"]))) == f"!{END}"


@pytest.mark.parametrize("key", ["label", "kto_tag", "weight"])
@pytest.mark.parametrize(("no", "yes"), [(False, True), (0, 1), ("FALSE", "TRUE"), (-1.0, 1.0), (False, None)])
def test_rows_that_kto_marks_as_bad_are_left_out(key, no, yes):
    for layout in (
        lambda answer: {"messages": [ASK, answer]},
        lambda answer: {"prompt": "Legs?", "completion": answer["content"]},
        lambda answer: {"prompt": [ASK], "completion": [answer]},
        lambda answer: {"instruction": "Legs?", "input": "", "output": answer["content"]},
    ):
        data = load([layout(WRONG) | {key: no}, layout(RIGHT) | {key: yes}])
        assert learnt(data) == f"EIGHT{END}" and "SIX" not in seen(data)
        assert f"marked not to be learnt by `{key}`: 1 (line 1)" in data.summary
        assert (f"without a `{key}`" in data.summary) == (yes is None and key != "weight")


def test_marks_in_tables_and_data_sets():
    Path("a.csv").write_text("prompt;completion;Label\nLegs?;SIX;FALSCH\nLegs?;EIGHT;WAHR\n")
    assert learnt(load("a.csv")) == f"EIGHT{END}"
    rows = [
        {"messages": [ASK, WRONG | {"weight": 0}, ASK, RIGHT], "label": True},
        {"messages": [ASK, WRONG], "label": False},
    ]
    datasets.Dataset.from_list(rows).to_parquet("a.parquet")
    assert learnt(load("a.parquet")) == f"EIGHT{END}"


def test_a_class_is_no_mark():
    assert learnt(load([{"text": "dull", "label": 0}, {"text": "fun", "label": 1}])) == f"dull{END}fun{END}"
    for classes in ([0, 2], ["no", "maybe"]):
        data = load([{"prompt": "a", "response": "b", "label": label} for label in classes])
        assert learnt(data) == f"b{END}|b{END}" and "Not read: label" in data.summary
    assert learnt(load([{"claim": "a", "label": False}], fields=["claim", "label"])) == f"False{END}"


def test_other_weights_and_unknown_fields_are_reported():
    data = load([{"messages": [ASK, RIGHT | {"loss_scale": 2.5, "skip": True}]}])
    assert learnt(data) == f"EIGHT{END}"
    assert "other than 0 or 1, which counts as 1: 1" in data.summary and "Not read: a message's skip" in data.summary


def test_answers_within_a_prompt_are_not_learnt(style):
    tokenizer, end = style
    assert learnt(load([{"prompt": [ASK, WRONG, ASK], "completion": [RIGHT]}], tokenizer=tokenizer)) == f"EIGHT{end}"


def calling(**call):
    return [{"messages": [ASK, turn("assistant", None, tool_calls=[call])]}]


REFUSED = {
    "nothing to train on.*marked not to be learnt": [{"messages": [ASK, WRONG | {"weight": 0}]}],
    "line 1: message 2 has `weight` 'low'": [{"messages": [ASK, WRONG | {"weight": "low"}]}],
    "line 1: message 2 has a `mask`": [{"messages": [ASK, WRONG | {"mask": True}]}],
    "line 1: message 2 needs a `begin_offset`": [{"messages": [ASK, WRONG | {"train_detail": [{"train": False}]}]}],
    "line 2: `label` is 'bad'": [{"messages": [ASK, WRONG], "label": label} for label in (True, "bad")],
    "line 3: `label` is 'n/a'": [{"messages": [ASK, WRONG], "label": label} for label in (0, 1, "n/a")],
    "line 4: `label` is '2'": [{"messages": [ASK, WRONG], "label": label} for label in (0, 1, 1, 2)],
    "`weight` is 'inf'": [{"messages": [ASK, WRONG], "label": False, "weight": weight} for weight in (1, "inf")],
    "`completion_mask` marks tokens": [{"text": "ab", "completion_mask": [0, 1]}],
    "`labels` marks tokens": [{"text": "ab", "labels": [-100, 5]}],
    "the fields are 'segments'": [{"segments": [{"label": False, "text": "SIX"}]}],
    "part of type 'image_url'": [{"messages": [turn("user", [{"type": "image_url", "value": "a.png"}]), RIGHT]}],
    "tool call of message 2, invalid JSON": calling(function={"name": "f", "arguments": "{a: 1}"}),
    "`arguments` of a tool call of message 2 must be": calling(name="f", arguments=[1]),
    "each entry of 'tools' must be a function": [{"messages": [ASK, RIGHT], "tools": [{"type": "function"}]}],
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_cannot_be_read_is_refused(cause):
    with pytest.raises(ConfigurationError, match=cause):
        load(REFUSED[cause])


PREFERENCES = {
    "prompt, chosen": {"prompt": "Legs?", "chosen": "EIGHT", "rejected": "SIX"},
    "prompt, chosen ": {"prompt": [ASK], "chosen": [RIGHT], "rejected": [WRONG]},
    "prompt, chosen  ": {"prompt": "Legs?", "chosen": [ASK, RIGHT], "rejected": [ASK, WRONG]},
    "chosen": {"chosen": [ASK, RIGHT], "rejected": [ASK, WRONG]},
    "conversations, chosen": {"conversations": [ASK, WRONG, ASK], "chosen": RIGHT, "rejected": WRONG},
    "messages": {"messages": [ASK, RIGHT], "rejected_response": "SIX"},
    "instruction, input, chosen": {"instruction": "Legs?", "input": "", "chosen": "EIGHT", "rejected": "SIX"},
}


@pytest.mark.parametrize("fields", PREFERENCES)
def test_preference_pairs_are_refused_with_the_fields_that_read_the_chosen_answer(fields):
    with pytest.raises(ConfigurationError, match=rf"line 1: this is a preference pair.*\[{fields.strip()}\]"):
        load([PREFERENCES[fields]])
    data = load([PREFERENCES[fields]], fields=fields.strip().split(", "))
    assert learnt(data) == f"EIGHT{END}"
    assert seen(data).count("Legs?") == 1 + fields.startswith("conversations")


def test_other_preference_pairs():
    Path("a.csv").write_text("prompt,chosen,rejected\nLegs?,EIGHT,SIX\n")
    for source in (
        "a.csv",
        [{"input": {"messages": [ASK]}, "preferred_output": [RIGHT], "non_preferred_output": [WRONG]}],
    ):
        with pytest.raises(ConfigurationError, match="line 1: this is a preference pair"):
            load(source)
    with pytest.raises(ConfigurationError, match="the answer not to learn"):
        load("a.csv", fields=["prompt", "rejected"])
    assert learnt(load([{"messages": [ASK, RIGHT], **PREFERENCES["chosen"]}])) == f"EIGHT{END}"


TOOL = {"name": "count", "parameters": {"type": "object", "properties": {"n": {"type": "integer", "minimum": 0}}}}
CALL = {"name": "count", "arguments": {"n": 3, "of": "légs", "exact": True}}
ENCODED = CALL | {"arguments": json.dumps(CALL["arguments"])}
RESULT = '{"legs": 8}'
TOOL_CHATS = {
    "OpenAI": {
        "messages": [
            ASK,
            turn("assistant", None, tool_calls=[{"id": "a", "type": "function", "function": ENCODED}]),
            turn("tool", RESULT, tool_call_id="a"),
            RIGHT,
        ],
        "tools": [{"type": "function", "function": TOOL}],
    },
    "OpenAI's older": {
        "messages": [
            ASK,
            {"role": "assistant", "function_call": ENCODED},
            turn("function", RESULT, name="count"),
            RIGHT,
        ],
        "functions": [TOOL],
    },
    "TRL": {
        "prompt": [ASK],
        "completion": [{"role": "assistant", "tool_calls": [{"function": CALL}]}, turn("tool", {"legs": 8}), RIGHT],
        "tools": json.dumps([{"type": "function", "function": TOOL}]),
    },
    "ms-swift": {
        "messages": [ASK, turn("tool_call", json.dumps(CALL)), turn("tool_response", RESULT), RIGHT],
        "tools": [json.dumps(TOOL)],
    },
    "ShareGPT": {
        "conversations": [
            {"from": role, "value": value}
            for role, value in {
                "human": "Legs?",
                "function_call": json.dumps([CALL]),
                "observation": RESULT,
                "gpt": "EIGHT",
            }.items()
        ],
        "tools": json.dumps([TOOL]),
    },
    "LlamaFactory": {
        "messages": [
            ASK,
            turn("assistant", [{"type": "tool_call", "value": json.dumps(CALL)}]),
            turn("tool", RESULT),
            RIGHT,
        ],
        "tools": json.dumps([TOOL]),
    },
}
WRITTEN = json.dumps(CALL, ensure_ascii=False)


@pytest.mark.parametrize("name", TOOL_CHATS)
def test_calls_are_learnt_and_tools_and_results_only_seen(name):
    call = f"<tool_call>{WRITTEN}</tool_call>{END}"
    data = load([TOOL_CHATS[name]])
    assert learnt(data) == f"{call}EIGHT{END}"
    assert (
        seen(data)
        == f"Tools:\n{json.dumps(TOOL)}\nUser:\nLegs?\nAssistant:\n{call}\nTool:\n{RESULT}\nAssistant:\nEIGHT{END}"
    )
    data = load([TOOL_CHATS[name]], tokenizer=saved(CHATML))
    assert learnt(data) == f"<call>{WRITTEN}</call><stop>EIGHT<stop>"
    assert json.dumps(TOOL) in seen(data) and RESULT in seen(data)


def test_marks_on_calls_and_on_the_text_before_them(style):
    tokenizer, _ = style
    call, result = turn("tool_call", json.dumps(CALL)), turn("tool", RESULT)
    assert "count" not in learnt(
        load([{"messages": [ASK, call | {"loss": False}, result, RIGHT]}], tokenizer=tokenizer)
    )
    text = learnt(load([{"messages": [ASK, WRONG | {"loss": False}, call, call, result, RIGHT]}], tokenizer=tokenizer))
    assert "SIX" not in text and text.count(WRITTEN) == 2


def test_the_nulls_that_arrow_adds_to_arguments_are_not_learnt():
    rows = [*calling(name="f", arguments={"a": 1}), *calling(name="g", arguments={"b": "x"})]
    rows = [{"messages": [ASK | {"tool_calls": None}, row["messages"][1]]} for row in rows]
    datasets.Dataset.from_list(rows).to_parquet("a.parquet")
    assert learnt(load("a.parquet")) == learnt(load(rows))


def test_a_template_without_tools_is_named():
    tokenizer = saved("{% for m in messages %}{{ m.content }}<stop>{% endfor %}")
    with pytest.raises(ConfigurationError, match=r"line 1: .*does not write tool calls"):
        load([TOOL_CHATS["OpenAI"]], tokenizer=tokenizer)
    assert "does not write: 1" in load([{"messages": [ASK, RIGHT], "tools": [TOOL]}], tokenizer=tokenizer).summary


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "llama3_1", "gptoss", "gemma4", "glm4moe"])
def test_calls_in_real_templates(name):
    path = Path(pytest.importorskip("trl").__file__).parent / "chat_templates" / f"{name}.jinja"
    if not path.exists():
        pytest.skip("this release of TRL lacks the template")
    _, call, result, _ = TOOL_CHATS["OpenAI"]["messages"]
    wrong = turn("assistant", None, weight=0, tool_calls=[{"name": "count", "arguments": {"of": "SIX"}}])
    data = load([{"messages": [ASK, wrong, result, call, result, RIGHT]}], tokenizer=saved(path.read_text()))
    assert "SIX" in seen(data)
    assert all(word in learnt(data) for word in ("count", "légs", "EIGHT"))
    assert not any(word in learnt(data) for word in ("SIX", "legs", "Legs"))


@pytest.mark.parametrize("surrounds", [False, True])
@pytest.mark.parametrize("tail", ["", END, f"{END}\n", END * 2])
def test_one_end_token_whoever_adds_it(tail, surrounds):
    tokenizer, start = saved(surrounds=surrounds), "<start>" * surrounds
    assert (
        seen(load([{"text": f"a{tail}"}, {"text": f"{start}b"}], tokenizer=tokenizer)) == f"{start}a{END}{start}b{END}"
    )
    data = load([{"prompt": "a", "response": f"b{tail}"}], tokenizer=tokenizer)
    assert (seen(data), learnt(data)) == (f"{start}a\nb{END}", f"b{END}")


@pytest.mark.parametrize("tail", [END, "<stop>"])
def test_a_template_writes_the_only_end_token(tail):
    data = load([{"messages": [ASK, turn("assistant", f"EIGHT{tail}")]}], tokenizer=saved(CHATML))
    assert seen(data).endswith("\nEIGHT<stop>") and learnt(data) == "EIGHT<stop>"
