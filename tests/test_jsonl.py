import json
import math
from pathlib import Path

import pytest

from lightning_llmft import LLMFTWarning
from lightning_llmft.files.jsonl import JsonLinesWriter


def test_records_are_strict_json_with_a_version():
    JsonLinesWriter(path := Path("new/log.jsonl"), 3).write({"score": math.inf, "text": "a\nb"})
    assert json.loads(path.read_text(), parse_constant=pytest.fail) == {"version": 3, "score": "inf", "text": "a\nb"}


def test_half_a_record_does_not_swallow_the_next():
    (path := Path("log.jsonl")).write_text('{"version": 1, "ste')
    JsonLinesWriter(path, 1).write({"step": 2})
    assert path.read_text().splitlines() == ['{"version": 1, "ste', '{"version": 1, "step": 2}']


def test_a_failure_warns_once_and_writing_resumes():
    (obstacle := Path("folder")).touch()
    writer = JsonLinesWriter(obstacle / "log.jsonl", 1)
    with pytest.warns(LLMFTWarning, match="Training goes on") as caught:
        writer.write({"step": 0})
        writer.write({"step": 1})
    assert len(caught) == 1
    obstacle.unlink()
    writer.write({"step": 2})
    assert json.loads(writer.path.read_text())["step"] == 2
