import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from lightning_llmft import DualRecovery, FaultInjector, LLMFTWarning
from lightning_llmft.cli.main import main
from tests.support import fit, gradient_fault


def write(*strikes, encoding="utf-8"):
    rows = ({"version": 1, "host": host, "device": "GPU-1", "step": 4, "exclude": bad} for host, bad in strikes)
    Path("llmft-strikes.jsonl").write_text("".join(json.dumps(row) + "\r\n\r\n" for row in rows), encoding=encoding)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_table_and_the_hosts_to_exclude(encoding, capsys):
    write(("n2", False), ("n2", True), ("n3", False), ("n1", True), encoding=encoding)
    assert main(["strikes", "."]) == 0
    assert capsys.readouterr().out.splitlines()[1].split() == ["n2", "GPU-1", "2", "4", "yes"]
    assert main(["strikes", "llmft-strikes.jsonl", "--exclude"]) == 0
    assert capsys.readouterr().out == "n1,n2\n"


def test_only_host_names_reach_a_command_line(capsys):
    write(("n1 Partition=other", True))
    assert main(["strikes", ".", "--exclude"]) == 2
    assert "no host name" in capsys.readouterr().err


def test_a_line_that_a_kill_cut_short_loses_no_other_strike(capsys):
    Path("llmft-strikes.jsonl").write_text('{"version": 1, "ho')
    with pytest.warns(LLMFTWarning, match="line 1"):
        fit([FaultInjector([gradient_fault(2)]), DualRecovery()], steps=3)
    assert main(["strikes", "."]) == 0
    out, err = capsys.readouterr()
    assert out.splitlines()[-1].split()[1:] == ["cpu", "1", "2", "no"]
    assert err.endswith("llmft: warning: llmft-strikes.jsonl: passed over what is no strike, on line 1.\n")


def test_a_terminal_without_accents():
    write(("nœud", False))
    command = [sys.executable, "-m", "lightning_llmft", "strikes", "."]
    assert b"n\\u0153ud" in subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": "ascii"})


def test_a_missing_path(capsys):
    assert main(["strikes", "missing"]) == 2
    assert "no file or folder" in capsys.readouterr().err


def test_a_folder_without_logs_clears_no_device(capsys):
    assert main(["strikes", "."]) == 0
    assert "Nothing is known" in capsys.readouterr().out
    fit([DualRecovery()], steps=2)
    assert main(["strikes", "."]) == 0
    assert "No device has a fault" in capsys.readouterr().out
