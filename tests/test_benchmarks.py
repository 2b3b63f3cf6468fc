"""The benchmarks still run. What they time is not judged here."""

import re

from benchmarks import false_alarms, overhead

TINY = ["--model", "tiny", "--batch-size", "1", "--max-length", "16"]


def test_overhead(capsys):
    overhead.main([*TINY, "--block", "2", "--blocks", "2"])
    assert re.findall(r"(?m)^(.+): median ratio \d", capsys.readouterr().out) == ["detector", "closed loop"]


def test_false_alarms(capsys):
    false_alarms.main([*TINY, "--steps", "15"])
    assert re.search(r"15 steps, \d+ alarms, 0 severe", capsys.readouterr().out)
