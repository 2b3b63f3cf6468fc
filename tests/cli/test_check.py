"""`llmft check`, with real commands."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from lightning_llmft.cli.main import main
from tests.cli.test_run import ROOT, SCRIPT

CHECK = [sys.executable, "-m", "lightning_llmft", "check", "--steps", "12"]
LONG = SCRIPT.replace("max_steps=12", "max_steps=1000") + "\nopen('finished', 'w')"
SAME_BITS = "The run ended with the bare run's bits."
OWN_CALLBACKS = """
import os, lightning as L, torch, lightning_llmft as llmft
from lightning.pytorch.callbacks import LearningRateMonitor, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from tests.support import TinyLM, loader

class Best(L.Callback):
    def on_train_batch_end(self, trainer, module, *_):
        torch.save(module.state_dict(), "out/best.pt")
        trainer.save_checkpoint("out/by-hand.ckpt")
        os.makedirs(folder := f"out/{trainer.global_step}.tmp")
        torch.save(module.state_dict(), f"{folder}/weights.pt")
        os.rename(folder, folder.removesuffix(".tmp"))

L.seed_everything(0)
print("started", file=open("out/log.txt", "w"))
print("new", file=open("new.txt", "w"))
callbacks = [
    Best(), LearningRateMonitor(), ModelCheckpoint("out", "model", every_n_train_steps=1, save_last=True),
    llmft.FaultDetector(budget=0.5, event_log="out/events.jsonl"), llmft.FeatureExtractor(path="out/features.jsonl"),
    llmft.DualRecovery(snapshot_dir="out/snapshots", on_incident=lambda _: open("paged", "w")),
]
model = TinyLM()
try:
    trainer = L.Trainer(max_steps=100, accelerator="cpu", logger=CSVLogger("out"), callbacks=callbacks)
    trainer.fit(model, loader(), loader(2), ckpt_path="out/last.ckpt")
finally:
    torch.save(model.state_dict(), "final.pt")
"""
GUARDED = """
import torch, accelerate, lightning_llmft as llmft
from tests.support import TinyLM, loader

torch.manual_seed(0)
accelerator, model = accelerate.Accelerator(cpu=True, project_dir="out", gradient_accumulation_steps=2), TinyLM()
model, optimizer, batches = accelerator.prepare(model, model.optimizer(), loader(STEPS * 2))
with llmft.Guard(accelerator, model, optimizer, [llmft.DualRecovery()]) as guard:
    for batch in batches:
        with accelerator.accumulate(model):
            guard.backward(model.loss, batch)
            optimizer.step()
            optimizer.zero_grad()
        accelerator.save_state("out/state")
open("finished", "w")
"""


@pytest.fixture(autouse=True)
def _this_checkout(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


def check(script, *arguments, launcher=(sys.executable,), options=(), code=0):
    """What it printed, as one line."""
    Path("train.py").write_text(script)
    command = [*CHECK, *options, "--", *launcher, "train.py", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == code, done.stdout + done.stderr
    return " ".join((done.stdout or done.stderr).split())


def files():
    return {str(path): path.read_bytes() for path in Path().rglob("*") if path.is_file() and path.name != "train.py"}


def old_files(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(name)
        os.utime(name, (0, 0))
    return files()


def test_a_job_with_its_own_callbacks_is_measured_and_its_outputs_are_left_alone():
    before = old_files("out/log.txt", "out/best.pt", "out/last.ckpt", "out/model.ckpt", "out/events.jsonl")
    said = check(OWN_CALLBACKS)
    assert files() == before | {"new.txt": b"new\n"}
    assert not list(Path("out").glob("[0-9]*")) and "Removed While it trained" in said
    assert "17 gradients" in said
    assert "which no check runs twice: bernoulli (2)" in said
    assert "With activation checkpointing, most of the forward pass is covered" in said
    assert "This job has 100 steps" in said and SAME_BITS in said
    assert "would have changed" in said and "out/best.pt" in said and f"has made {Path('new.txt').resolve()}" in said


@pytest.mark.slow
@pytest.mark.parametrize("package", ["transformers", "pytorch_lightning"])
def test_an_unedited_job_in_a_shell_script_goes_no_further(package):
    before = old_files("out/checkpoint-5/config.json", "out/llmft-strikes.jsonl")
    Path("job.sh").write_text(f'{sys.executable} "$@"; touch uploaded')
    said = check(LONG, package, launcher=["sh", "job.sh"])
    assert SAME_BITS in said and "This job has 1,000 steps" in said
    assert files().keys() - before.keys() == {"job.sh"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("package", "setting", "launcher"),
    [
        (
            "transformers",
            "",
            ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"],
        ),
        ("lightning", 'devices=2, strategy="ddp", ', []),
        ("lightning", 'devices=2, strategy="ddp_fork", ', []),
    ],
)
def test_several_ranks(package, setting, launcher):
    said = check(
        LONG.replace('accelerator="cpu", ', f'accelerator="cpu", {setting}'),
        package,
        launcher=[sys.executable, *launcher],
    )
    assert "on 2 ranks" in said and "between the state of 2 ranks" in said and SAME_BITS in said
    assert not files()


@pytest.mark.slow
def test_a_guarded_loop():
    assert SAME_BITS in check(GUARDED.replace("STEPS", "40"))
    assert not files()


@pytest.mark.slow
@pytest.mark.parametrize("script", [GUARDED.replace("STEPS", "5"), LONG.replace("max_steps=1000", "max_steps=5")])
def test_a_job_that_is_too_short_saves_nothing(script):
    assert "the job has only 5 steps, and the check needs 14" in check(script, "lightning", code=2)
    assert not files()


@pytest.mark.slow
def test_without_recovery_or_a_seed_or_a_budget_it_claims_less():
    said = check(LONG, "lightning", options=["--no-recovery", "--budget", "0"])
    assert "There is none for small faults" in said and "No, since recovery is off" in said
    said = check(LONG.replace("torch.manual_seed(0)", ""), "lightning")
    assert "so they were not compared" in said and SAME_BITS not in said


@pytest.mark.slow
def test_a_job_that_cannot_be_protected_fails_with_the_cause():
    script = LONG.replace("return self(batch)", 'return self(batch + int.from_bytes(os.urandom(2), "big"))')
    said = check(f"import os\n{script}", "lightning", code=1)
    assert "the job trains without protection, but not with it" in said and "self-test" in said


@pytest.mark.slow
def test_a_repair_that_is_not_exact_fails():
    """A list that only a global holds is not rewound. This one matters only after the drill has made it run ahead."""
    counting = "CALLS.append(0); return self(batch * (1 + (self.global_step == 11 and len(CALLS) > 15)))"
    said = check(f"CALLS = []\n{LONG}".replace("return self(batch)", counting), "lightning", code=1)
    assert "did NOT end with the bare run's bits" in said and "Protection works" not in said


@pytest.mark.slow
def test_a_loop_without_a_guard_is_stopped():
    loop = "import torch\nsgd = torch.optim.SGD([torch.ones(1)])\nfor _ in range(9): sgd.step()\nopen('end', 'w')"
    assert "needs lightning_llmft.Guard" in check(loop, code=2)
    assert not files()


def test_commands_that_do_not_train(capsys):
    assert main(["check", "--", sys.executable, "-c", "raise SystemExit(3)"]) == 2
    assert "ended with 3 before it trained" in capsys.readouterr().err
    assert main(["check", "--", "train.py"]) == 2
    assert "Did you mean `python train.py`?" in capsys.readouterr().err
    assert main(["check", "--steps", "3", "--", "true"]) == 2
    assert not any(Path().iterdir())


def test_the_commands_own_code_cannot_change_what_was_there():
    before = old_files("out/a", "out/b", "out/deep/c", "out/d", "out/e", "out/f")
    script = """
import os, pathlib, shutil
pathlib.Path("out/a").write_text("changed"); print("more", file=open("out/b", "a")); open("out/d", "r+").write("x")
os.remove("out/e"); pathlib.Path("out/e").unlink(); shutil.rmtree("out/deep"); os.makedirs("out/deep")
os.rename("out/f", "moved")
pathlib.Path("draft").write_text("new"); os.replace("draft", "out/a"); shutil.copy("out/a", "out/b")
os.symlink("out/a", "link"); open("link", "w").write("x"); os.remove("link")
os.mkdir("own"); open("own/file", "w"); shutil.rmtree("own")
raise SystemExit(7)
"""
    assert "ended with 7" in check(script, code=2)
    assert files() == before | {"moved": b"out/f"}


def test_nor_by_less_usual_ways_and_it_reads_back_what_it_wrote():
    pytest.importorskip("tokenizers")
    before = old_files("touched", "future", "opened", "cut", "dvc.lock", "tokenizer.json", "settings", "out/a")
    os.utime("future", (time.time() + 9999,) * 2)
    script = """
import os, pathlib, shutil, tempfile, tokenizers
pathlib.Path("touched").touch(); open("touched", "w"); open("future", "w"); open("dvc.lock", "w")
os.write(os.open("opened", os.O_WRONLY), b"x"); os.truncate("cut", 0)
tokenizers.Tokenizer(tokenizers.models.BPE()).save("tokenizer.json")
with tempfile.NamedTemporaryFile("w", dir=".", delete=False) as draft:
    draft.write("new")
os.replace(draft.name, "settings"); print(end="er", file=open("settings", "a"), flush=True)
os.rename("out", "out.old"); os.makedirs("out")
shutil.copy2("cut", "copy"); os.remove("copy")
raise SystemExit(7 if open("settings").read() == "newer" else 8)
"""
    assert "ended with 7" in check(script, code=2)
    assert files() == before


@pytest.mark.parametrize("line", ["rm -rf out", "true; /bin/mv out old", "true 2>out/a", "true | tee out/a \\"])
def test_a_shell_script_that_changes_files_is_not_run(line, capsys):
    Path("job").write_text(f"# rm\necho 'a > b' >/dev/null 2>&1\n{line}")
    before = old_files("out/a")
    assert main(["check", "--", "bash", "-e", "job"]) == 2
    assert "line 3 of job changes files" in capsys.readouterr().err
    assert main(["check", "--", "env", "sh", "-ec", line]) == 2
    assert files() == before


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_ends_the_job_too(number):
    job = "import os, time; print(os.getpid(), file=open('pid', 'w'), flush=True); time.sleep(500)"
    command = [*CHECK, "--", sys.executable, "-c", job]
    process = subprocess.Popen(command, preexec_fn=lambda: signal.signal(number, signal.SIG_DFL))
    while not (Path("pid").exists() and Path("pid").read_text()):
        time.sleep(0.05)
    process.send_signal(number)
    assert process.wait() == 128 + number
    assert not psutil.pid_exists(int(Path("pid").read_text())) and list(Path().iterdir()) == [Path("pid")]
