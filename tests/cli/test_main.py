import subprocess
import sys
from importlib.metadata import version

import pytest

from lightning_llmft.cli.main import main


def test_help_lists_the_commands(capsys):
    assert main(["--help"]) == 0
    assert {"demo", "fit"} <= set(capsys.readouterr().out.split())


@pytest.mark.parametrize("argv", [[], ["fti"]])
def test_no_known_command_is_a_usage_error(argv, capsys):
    assert main(argv) == 2
    assert "usage: llmft" in capsys.readouterr().err


def test_the_package_runs_as_the_command():
    result = subprocess.run([sys.executable, "-m", "lightning_llmft", "--version"], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, f"llmft {version('lightning-llmft')}\n")


@pytest.mark.parametrize("command", ["fit", "demo"])
def test_a_missing_extra_says_what_to_install(command, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "peft", None)  # Python's way to mark a module as absent.
    assert main([command]) == 2
    message = capsys.readouterr().err
    assert "not installed: peft" in message
    assert 'pip install ".[recipes]"' in message
