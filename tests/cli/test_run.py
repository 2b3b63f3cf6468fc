"""`llmft run`, with real commands. `make trainers` does the same with the trainers that people install."""

import inspect
import json
import os
import pty
import signal
import subprocess
import sys
import time
import venv
from pathlib import Path

import pytest

import lightning_llmft
from lightning_llmft.cli.main import main
from lightning_llmft.unedited.options import OPTIONS, callbacks_for

ROOT = Path(__file__).parents[2]
LLMFT = [sys.executable, "-m", "lightning_llmft", "run"]
FAULTS = [
    *("--fault", "site=weight,step=10,parameter=head.weight,bits=sign,count=64,rank=0"),
    *("--fault", "site=weight_grad,step=11,parameter=head.weight,bits=top_exponent,rank=0"),
]
SCRIPT = """
import hashlib, sys, torch

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.body = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Dropout(0.1))
        self.head = torch.nn.Linear(16, 8)

    def forward(self, rows):
        return {"loss": (self.head(self.body(rows)) - rows).square().mean()}

torch.manual_seed(0)
rows = torch.randn(256, 8)
if sys.argv[1] == "transformers":
    import transformers

    class Subclass(transformers.Trainer):
        def train(self, **options):
            return super().train(**options)

    settings = transformers.TrainingArguments("out", use_cpu=True, max_steps=12, report_to="none", disable_tqdm=True)
    Subclass(model := Net(), settings, train_dataset=[{"rows": row} for row in rows]).train()
else:
    package = __import__(sys.argv[1])

    class Module(Net, package.LightningModule):
        def training_step(self, batch):
            return self(batch)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    trainer = package.Trainer(max_steps=12, accelerator="cpu", default_root_dir="out", logger=False)
    trainer.fit(model := Module(), torch.utils.data.DataLoader(rows, batch_size=4, shuffle=True))
print("weights", hashlib.sha256(b"".join(one.detach().numpy().tobytes() for one in model.parameters())).hexdigest())
"""


@pytest.fixture(autouse=True)
def _this_checkout(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


def run(*command):
    return subprocess.run(command, capture_output=True, text=True, check=False)


def python(code, *options):
    return run(*LLMFT, *options, "--", sys.executable, "-c", code)


def weights(*command):
    done = run(*command)
    assert done.returncode == 0, done.stderr
    assert "NOT protected" not in done.stderr
    assert done.stderr.endswith("llmft: protected 1 training run.\n") == (list(command[: len(LLMFT)]) == LLMFT)
    return {line.split("weights ")[-1][:64] for line in done.stdout.splitlines() if "weights " in line}


def repairs():
    events = map(json.loads, Path("out/llmft-events.jsonl").read_text().splitlines())
    return [one["action"] for one in events if one["event"] == "incident" and one["verdict"] != "reproducible"]


@pytest.mark.parametrize(
    ("package", "launcher"),
    [
        ("transformers", []),
        pytest.param("lightning", [], marks=pytest.mark.slow),
        pytest.param("pytorch_lightning", [], marks=pytest.mark.slow),
        pytest.param(
            "transformers",
            ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"],
            marks=pytest.mark.slow,
        ),
    ],
)
def test_an_unedited_script_ends_with_its_own_bits_after_faults(package, launcher):
    Path("train.py").write_text(SCRIPT)
    command = [sys.executable, *launcher, "train.py", package]
    assert len(bare := weights(*command)) == 1
    assert weights(*LLMFT, *FAULTS, "--", *command) == bare
    assert repairs() == ["rollback", "replay"]
    assert weights(*LLMFT, "--no-recovery", *FAULTS, "--", *command) != bare
    assert not list(Path().glob(".llmft-run-*"))


@pytest.mark.slow
def test_a_bad_device_gives_its_own_exit_code():
    Path("train.py").write_text(SCRIPT)
    Path("llmft.yaml").write_text("faults: {site: weight, step: 5, parameter: head.weight, kind: permanent}")
    done = run(*LLMFT, "--config", "llmft.yaml", "--", sys.executable, "train.py", "lightning")
    assert done.returncode == 75
    assert done.stderr.splitlines()[-1].startswith("llmft: step 5")


@pytest.mark.slow
def test_a_script_keeps_its_own_callbacks():
    own = 'logger=False, callbacks=[__import__("lightning_llmft").FaultDetector(event_log="own.jsonl")])'
    Path("train.py").write_text(SCRIPT.replace("logger=False)", own))
    done = run(*LLMFT, "--", sys.executable, "train.py", "lightning")
    assert "so `llmft run` adds none" in done.stderr and "NOTHING" not in done.stderr
    assert Path("own.jsonl").exists()


@pytest.mark.slow
def test_a_loop_after_a_protected_fit_is_told_too():
    Path("train.py").write_text(f"{SCRIPT}\nfor _ in range(9): torch.optim.SGD([rows]).step()")
    lines = run(*LLMFT, "--", sys.executable, "train.py", "lightning").stderr.splitlines()
    assert lines[-1].startswith("llmft: protected 1 training run, but not all: SGD steps outside")


@pytest.mark.parametrize(
    ("code", "status"), [("pass", 0), ("raise SystemExit(7)", 7), ("import os; os.kill(os.getpid(), 9)", 137)]
)
def test_the_exit_code_is_passed_on_and_an_idle_command_is_told(code, status):
    done = python(code)
    assert done.returncode == status
    assert "NOTHING WAS PROTECTED: no Lightning or transformers Trainer has begun to train" in done.stderr


def test_a_python_that_ignores_the_environment_is_told():
    assert "no Python process has reported" in run(*LLMFT, "--", sys.executable, "-I", "-c", "pass").stderr


def test_a_loop_without_a_trainer_is_told_at_once():
    loop = "import sys, torch\nsgd = torch.optim.SGD([torch.zeros(1)])\nfor _ in range(9): sgd.step()\nsys.exit('over')"
    first, second, third = python(loop).stderr.splitlines()[-3:]
    assert "NOT protected: SGD steps outside" in first and second == "over" and "Guard" in third


def test_an_environment_without_the_package_stops_before_it_trains(monkeypatch):
    venv.create("other")
    Path("transformers").mkdir()
    Path("transformers/trainer.py").write_text("class Trainer:\n    def train(self): print('trained')")
    code = f"import sys; sys.path.remove({str(ROOT)!r}); import transformers.trainer as t; t.Trainer().train()"
    done = run(*LLMFT, "--", "other/bin/python", "-c", code)
    assert (done.returncode, done.stdout) == (1, "")
    assert "other/bin/python cannot import lightning_llmft" in done.stderr


def test_the_users_own_sitecustomize_and_path_still_work(monkeypatch):
    Path("mine").mkdir()
    Path("mine/sitecustomize.py").write_text("MARK = 'mine'")
    monkeypatch.setenv("PYTHONPATH", f"{ROOT}{os.pathsep}mine")
    code = "import sys, sitecustomize; print(sitecustomize.MARK, sys.path, 'torch' in sys.modules)"
    assert python(code).stdout == run(sys.executable, "-c", code).stdout != ""


COUNTS_SIGNALS = """
import pathlib, signal, sys, time
seen = []
signal.signal({number}, lambda *_: seen.append(1))
pathlib.Path("ready").touch()
while not seen: time.sleep(0.01)
time.sleep(0.5)
sys.exit(40 + len(seen))
"""


def once_ready(process):
    while not Path("ready").exists():
        assert process.poll() is None
        time.sleep(0.01)
    return process


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP])
def test_a_signal_reaches_the_command(number):
    process = once_ready(subprocess.Popen([*LLMFT, "--", sys.executable, "-c", COUNTS_SIGNALS.format(number=number)]))
    process.send_signal(number)
    assert process.wait() == 41


def test_ctrl_c_reaches_it_once():
    keyboard, terminal = pty.openpty()
    command = [*LLMFT, "--", sys.executable, "-c", COUNTS_SIGNALS.format(number=signal.SIGINT)]
    on_terminal = f"import os, sys; os.login_tty({terminal}); os.execv(sys.argv[1], sys.argv[1:])"
    process = once_ready(subprocess.Popen([sys.executable, "-c", on_terminal, *command], pass_fds=[terminal]))
    os.write(keyboard, b"\x03")
    assert process.wait() == 41
    os.close(keyboard), os.close(terminal)


def test_flags_win_over_the_file_and_arguments_stay_as_typed():
    Path("llmft.yaml").write_text("Snapshot-Every: 7\nbudget: inf\nobservers: Mine\nsnapshot_dir: here\nprobation: 1")
    code = "import os, sys; print(os.environ['LLMFT_RUN_OPTIONS']); print(sys.argv[1:])"
    words = ["--config", "$HOME *", "--", "--help"]
    done = run(
        *LLMFT, "--config", "llmft.yaml", "--max_skips=3", "--probation", "2", "--", sys.executable, "-c", code, *words
    )
    options, argv = done.stdout.splitlines()
    detector, recovery = callbacks_for(json.loads(options))
    assert (recovery.snapshot_every, recovery.probation, recovery.observers) == (7, 2, ["Mine"])
    assert (detector.budget, recovery.snapshot_dir, argv) == (float("inf"), Path("here").absolute(), str(words))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("\nsnapshot_evry: 3", "did you mean 'snapshot_every'?"),
        ("\nsnapshot_every: 0", "line 2, sets `snapshot_every`"),
        ("- a", "must hold options"),
        ("a: 1\nb: 1\nc: 1\nd: 1", "the trainer's own config"),
        ("recovery: false\nprobation: 3", "`probation` has no effect without `recovery`"),
        ("stop_on_alarm: true", "needs --no-recovery"),
        ("faults: [{site: loss, stp: 3}]", "did you mean 'step'?"),
        ("faults: [3]", "`faults` must be a list of mappings"),
    ],
)
def test_a_wrong_option_is_refused_before_the_command_starts(config, message, capsys):
    Path("llmft.yaml").write_text(config)
    assert main(["run", "--config", "llmft.yaml", "--", "touch", "started"]) == 2
    assert message in capsys.readouterr().err
    assert not Path("started").exists()


def test_a_missing_command(capsys):
    assert (main(["run"]), main(["run", "--", "train.py"])) == (2, 127)
    assert "Did you mean `python train.py`?" in capsys.readouterr().err


def test_every_plain_argument_of_the_callbacks_is_an_option():
    for name in ("FaultDetector", "DualRecovery"):
        arguments = set(inspect.signature(getattr(lightning_llmft, name)).parameters) - {"on_incident"}
        assert arguments == {key for key, option in OPTIONS.items() if option.callback == name}
