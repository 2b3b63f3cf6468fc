import json

import pytest
import torch

from lightning_llmft import ConfigurationError
from lightning_llmft.finetune import TextData
from lightning_llmft.finetune.tiny import byte_tokenizer

END = "<|endoftext|>"
CHAT = [
    {"role": "system", "content": "Be brief"},
    {"role": "user", "content": "a"},
    {"role": "assistant", "content": "a"},
    {"role": "user", "content": "More"},
    {"role": "assistant", "content": "Oui, café"},
]


@pytest.fixture
def load(tmp_path):
    def load(rows, **options):
        path = tmp_path / "rows.jsonl"
        path.write_text("\n".join(map(json.dumps, rows)))
        data = TextData(path, **{"tokenizer": "tiny", "held_out": 0, **options})
        data.setup()
        return data

    return load


def seen_and_learnt(data):
    (batch,) = data.train_dataloader()
    labels = batch["labels"][0]
    return data.tokenizer.decode(batch["input_ids"][0]), data.tokenizer.decode(labels[labels != -100])


def with_template(folder, template):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    return str(folder)


def test_the_prompt_is_masked(load):
    assert seen_and_learnt(load([{"prompt": "Où?", "response": "Ici"}])) == (f"Où?\nIci{END}", f"Ici{END}")


@pytest.mark.parametrize(
    "row",
    [
        {"messages": CHAT},
        {"messages": json.dumps(CHAT)},
        {"conversations": [{"from": m["role"].replace("user", "Human"), "value": m["content"]} for m in CHAT]},
        {"messages": [{**m, "content": [{"type": "text", "text": m["content"]}]} for m in CHAT]},
    ],
)
def test_a_chat_without_a_template_trains_on_assistant_turns(load, row):
    seen, learnt = seen_and_learnt(load([row]))
    assert seen == f"System:\nBe brief\nUser:\na\nAssistant:\na{END}\nUser:\nMore\nAssistant:\nOui, café{END}"
    assert learnt == f"a{END}Oui, café{END}"


def test_a_chat_template_is_followed_even_where_it_writes_the_last_turn_differently(load, tmp_path):
    template = (
        "{% for m in messages %}[{{ m.role }}]{% if loop.last %}(think){% endif %}"
        "{{ m.content }}{{ eos_token }}{% endfor %}"
    )
    data = load([{"messages": CHAT}], tokenizer=with_template(tmp_path / "chat", template))
    assert seen_and_learnt(data) == (
        data.tokenizer.apply_chat_template(CHAT, tokenize=False),
        f"a{END}Oui, café{END}",
    )


def test_a_template_that_rejects_a_chat_names_the_line(load, tmp_path):
    tokenizer = with_template(tmp_path / "chat", "{{ raise_exception('roles must alternate') }}")
    with pytest.raises(ConfigurationError, match=r"line 1: .* roles must alternate"):
        load([{"messages": CHAT}], tokenizer=tokenizer)


def test_rows_that_do_not_fit_are_counted_and_padding_is_masked(load):
    pairs = [("a", "b"), ("a", "b" * 20), ("a" * 20, "b"), ("a", None), ("", "b")]
    data = load([{"prompt": prompt, "response": response} for prompt, response in pairs], max_length=8)
    assert "2 sequences to train on" in data.summary
    assert "truncated to max_length=8: 1 (line 2)" in data.summary
    assert "fills max_length=8: 1 (line 3)" in data.summary
    assert "no response: 2 (line 4, line 5)" in data.summary
    (batch,) = data.train_dataloader()
    assert sorted(batch["attention_mask"].sum(dim=1).tolist()) == [4, 8]
    assert (batch["labels"][batch["attention_mask"] == 0] == -100).all()


def test_packing_loses_no_text(load):
    texts = ["line of text\n" * 80_000 + "end", "second"]
    data = load([{"text": text} for text in texts], max_length=512)
    tokens = torch.cat([sample.tokens for sample in data.train_dataloader().dataset])
    assert data.tokenizer.decode(tokens) == END.join([*texts, ""])


def test_the_order_depends_on_the_seed_alone_and_the_held_out_rows_on_nothing(load):
    def read(seed):
        rows = [{"prompt": f"{n:02}", "response": "x"} for n in range(40)]
        data = load(rows, seed=seed, held_out=0.5, max_held_out=5, batch_size=1)
        loaders = data.train_dataloader(), data.val_dataloader()
        return [[tuple(batch["input_ids"][0].tolist()) for batch in loader] for loader in loaders]

    before = torch.get_rng_state()
    training, held_out = read(1)
    assert torch.equal(torch.get_rng_state(), before)
    assert (len(held_out), len({*training, *held_out})) == (5, 40)
    assert read(1) == [training, held_out]
    other_training, other_held_out = read(2)
    assert other_training != training
    assert other_held_out == held_out


def test_all_wrong_arguments_are_reported_at_once():
    with pytest.raises(ConfigurationError, match=r"batch_size.*held_out.*fields.*encoding"):
        TextData(tokenizer="tiny", batch_size=0, held_out=5, fields="text", encoding="klingon")
