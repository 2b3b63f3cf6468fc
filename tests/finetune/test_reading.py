"""Files as people save them give the same batches as clean ones, or a message that names the cause."""

import json
from pathlib import Path

import datasets
import pytest

from lightning_llmft import ConfigurationError
from lightning_llmft.finetune import TextData

END = "<|endoftext|>"
PAIRS = [f"2+2, José?\n4{END}", f'Two\nlines\nSay "hi"{END}']
RECORDS = [{"question": "2+2, José?", "answer": "4"}, {"question": "Two\nlines", "answer": 'Say "hi"'}]
CSV = 'question,answer\n"2+2, José?",4\n"Two\nlines","Say ""hi"""\n'
JSONL = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
SHARED = Path(__file__).parents[3] / "shared" / "data" / "text"


def load(source, **options):
    data = TextData(source, **{"tokenizer": "tiny", "held_out": 0, "batch_size": 1, **options})
    data.setup()
    return data


def sequences(source, **options):
    data = load(source, **options)
    return sorted(data.tokenizer.decode(batch["input_ids"][0]) for batch in data.train_dataloader())


def write(folder, name, content):
    path = folder / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_encodings_and_line_ends(tmp_path, encoding, line_end):
    def read(name, text):
        return sequences(write(tmp_path, name, text.replace("\n", line_end).encode(encoding)))

    assert read("mes données.CSV", CSV) == PAIRS
    assert read("a.jsonl", JSONL) == PAIRS
    assert read("a.txt", "Café\n\n  au lait\n") == [f"Café\n\n  au lait{END}"]


SAME_PAIRS = {
    "semicolons.csv": 'question;answer\n2+2, José?;4\n"Two\nlines";"Say ""hi"""\n',
    "sep-line.csv": 'sep=;\nquestion;answer\n2+2, José?;4\n"Two\nlines";"Say ""hi"""\n',
    "spreadsheet.txt": 'question\tanswer\n2+2, José?\t4\n"Two\nlines"\t"Say ""hi"""\n',
    "title.csv": "Exported today,\n\n" + CSV + ",\n\n",
    "joined.csv": "question,answer\n\ufeff" + CSV,
    "padded.csv": ' Question , ANSWER,\n"2+2, José?", 4 ,\n"Two\nlines", "Say ""hi""",\n',
    "fenced.csv": f"```csv\n{CSV}```\n",
    "blank-lines.jsonl": "\n" + JSONL.replace("\n", "\n \n"),
    "number.jsonl": JSONL.replace('"4"', "4"),
    "array.json": json.dumps(RECORDS, indent=2),
    "misnamed.txt": JSONL,
    "completion.jsonl": JSONL.replace("question", "Prompt").replace("answer", "Completion"),
}


@pytest.mark.parametrize("name", SAME_PAIRS)
def test_other_spellings_of_the_same_rows(tmp_path, name):
    assert sequences(write(tmp_path, name, SAME_PAIRS[name])) == PAIRS


def test_one_column_keeps_its_commas(tmp_path):
    path = write(tmp_path, "a.csv", 'text\none, two\n"three, four"\n')
    assert sequences(path) == [f"one, two{END}three, four{END}"]


def test_a_line_separator_inside_a_json_string_is_not_a_line_end(tmp_path):
    assert sequences(write(tmp_path, "a.jsonl", '{"text": "a\u2028b"}')) == [f"a\u2028b{END}"]


def test_a_named_encoding(tmp_path):
    assert sequences(write(tmp_path, "a.csv", CSV.encode("cp1252")), encoding="cp1252") == PAIRS


def test_named_fields_settle_an_ambiguous_row(tmp_path):
    path = write(tmp_path, "a.jsonl", '{"instruction": "Add", "input": "1 2", "output": "3", "text": "all"}')
    with pytest.raises(ConfigurationError, match=r"line 1: .*\[text\] or \[instruction, input, output\]"):
        load(path)
    assert sequences(path, fields=["Text"]) == [f"all{END}"]
    assert sequences(path, fields=["instruction", "input", "output"]) == [f"Add\n\n1 2\n3{END}"]
    assert "Not read: instruction, input, output" in load(path, fields=["text"]).summary
    with pytest.raises(ConfigurationError, match="no field 'txt' \\(did you mean 'text'"):
        load(path, fields=["txt"])


BAD_FILES = {
    "empty.txt": ("", "nothing to train on"),
    "header-only.csv": ("prompt,response\n", "nothing to train on"),
    "windows.csv": (CSV.encode("cp1252"), "line 2: byte 0xe9 .* `encoding`"),
    "book.xlsx": (b"PK\x03\x04", "not a text file"),
    "unknown.csv": ("a,b\n1,2\n", "line 1: the fields are 'a', 'b'"),
    "wide.csv": (CSV + "a,b,c\n", "line 5: the header has 2 columns and this row has 3"),
    "unclosed.csv": ('prompt,response\na,"b\nc,d\n', "line 2: a quoted value does not end"),
    "twice.csv": ("text,Text\na,b\n", "appears twice"),
    "twice.jsonl": ('{"text": "a", "text": "b"}', "line 1: the field 'text' appears twice"),
    "cut.jsonl": (JSONL + '{"question": "a', "line 3: invalid JSON"),
    "list.jsonl": (JSONL + "[1]\n", "line 3: expected an object"),
    "deep.jsonl": ('{"text": ' + "[" * 40 + "]" * 40 + "}", "nested more than 32"),
    "deeper.jsonl": ('{"text": ' + "[" * 100_000, "nested more than 32"),
    "object.jsonl": ('{"text": {"a": 1}}', "line 1: 'text' must be text"),
    "surrogate.jsonl": ('{"text": "\\ud83d"}', "half of a character"),
    "mixed.jsonl": (JSONL + '{"text": "a"}', "line 3: plain text and dialogue"),
    "role.jsonl": ('{"messages": [{"role": "robot", "content": "a"}]}', "message 1 has the role 'robot'"),
    "tool.jsonl": ('{"messages": [{"role": "assistant", "tool_calls": [{}]}]}', "tool call of message 1 has no `name`"),
    "chat.csv": ("messages\nhello\n", "line 2: 'messages' must be a JSON list"),
    "broken.parquet": ("not parquet", "Cannot load the data set"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_bad_files_are_refused_by_name(tmp_path, name):
    content, cause = BAD_FILES[name]
    with pytest.raises(ConfigurationError, match=cause) as error:
        load(write(tmp_path, name, content))
    assert name in str(error.value)


def test_a_missing_file(tmp_path):
    with pytest.raises(ConfigurationError, match="no file or folder"):
        load(tmp_path / "missing")


def test_a_file_over_the_limit(tmp_path):
    with (tmp_path / "big.txt").open("wb") as file:
        file.truncate(256 * 2**20 + 1)
    with pytest.raises(ConfigurationError, match="limit of 256 MiB"):
        load(tmp_path / "big.txt")


def test_hugging_face_data_sets(tmp_path):
    dataset = datasets.Dataset.from_list(RECORDS)
    datasets.DatasetDict(train=dataset, test=dataset.select([1])).save_to_disk(tmp_path / "saved")
    assert sequences(tmp_path / "saved") == PAIRS
    assert sequences(tmp_path / "saved", split="test") == PAIRS[1:]
    assert sequences(tmp_path / "saved", split="train[:1]") == PAIRS[:1]
    with pytest.raises(ConfigurationError, match=r"dev.*train.*test"):
        load(tmp_path / "saved", split="dev")

    (tmp_path / "repository").mkdir()
    dataset.to_parquet(tmp_path / "repository" / "train.parquet")
    assert sequences(tmp_path / "repository") == PAIRS
    assert sequences(tmp_path / "repository" / "train.parquet") == PAIRS


@pytest.mark.skipif(not SHARED.is_dir(), reason="the public data in ../shared/data is absent")
@pytest.mark.parametrize(
    ("name", "start"),
    [("gsm8k_test.jsonl", "Janet"), ("self_instruct_seed_tasks.jsonl", "Is there anything")],
)
def test_public_data_needs_no_options(name, start):
    data = load(SHARED / name, max_length=512)
    tokens, labels = data.train_dataloader().dataset[0]
    assert data.tokenizer.decode(tokens).startswith(start)
    assert labels[0] == -100
    assert labels[-1] == tokens[-1]
