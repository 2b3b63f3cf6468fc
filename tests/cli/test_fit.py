from contextlib import nullcontext
from functools import partial
from pathlib import Path

import pytest
import torch
import yaml
from transformers import AutoModelForCausalLM, AutoTokenizer

from lightning_llmft import LLMFTWarning
from lightning_llmft.cli.main import main

pytestmark = pytest.mark.slow

RECIPES = Path(__file__).parents[2] / "recipes"


@pytest.fixture(autouse=True)
def _workspace(_own_folder):
    Path("notes.txt").write_text("".join(f"Line {n} of the notes.\n" for n in range(40)))


def fit(*options, config=None, model="tiny", steps=1):
    small = ["--data.source=notes.txt", "--data.max_length=32", "--trainer.accelerator=cpu"]
    first = [f"--config={config}"] if config else []
    return main(["fit", *first, *small, f"--model.model={model}", f"--trainer.max_steps={steps}", *options])


def weights(run):
    return AutoModelForCausalLM.from_pretrained(run / "model").state_dict()


@pytest.mark.parametrize(("recipe", "model"), [("gpt2", "tiny"), ("llama", "tiny-llama"), ("llama_lora", "tiny-llama")])
def test_a_recipe_runs_resumes_and_saves_its_model(recipe, model, capsys):
    run = partial(fit, "--trainer.val_check_interval=2", config=RECIPES / f"{recipe}.yaml", model=model)
    first, resumed, whole = (Path("runs", recipe, f"version_{n}") for n in range(3))

    assert run(steps=3) == 0
    checkpoint = capsys.readouterr().out.split("--ckpt_path ")[1].strip()
    assert checkpoint == str(first / "checkpoints" / "epoch=0-step=3.ckpt")
    assert run("--ckpt_path", checkpoint, steps=6) == 0
    assert run(steps=6) == 0

    torch.testing.assert_close(weights(resumed), weights(whole), rtol=0, atol=0)
    assert any(not torch.equal(tensor, weights(whole)[key]) for key, tensor in weights(first).items())
    assert len(AutoTokenizer.from_pretrained(whole / "model")("abc")["input_ids"]) == 3
    assert {"train_loss", "val_loss"} <= set((whole / "metrics.csv").read_text().split("\n")[0].split(","))

    assert run("--ckpt_path", checkpoint, steps=2) == 2
    assert "Raise `trainer.max_steps`" in capsys.readouterr().err


def test_the_saved_config_repeats_the_run():
    Path("mine.yaml").write_text("model:\n  learning_rate: 1e-4\ndata:\n  held_out: 0\n")
    assert fit("--config", "mine.yaml") == 0
    saved = Path("runs/fit/version_0/config.yaml")
    assert yaml.safe_load(saved.read_text())["model"]["learning_rate"] == 0.0001
    assert main(["fit", "--config", str(saved)]) == 0
    torch.testing.assert_close(weights(saved.parent), weights(Path("runs/fit/version_1")), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--config=missing.yaml", "File does not exist"),
        ("--config=misspelt.yaml", "Did you mean `model.learning_rate`?"),
        ("--config=fault.yaml", "did you mean 'activation'?"),
        ("--config=cp1252.yaml", "cp1252.yaml, line 1: byte 0xe9"),
        ("--config=twice.yaml", "line 3: `trainer` is given twice"),
        ("--config=misspelt.yaml", "misspelt.yaml, line 2, sets `model.lerning_rate`"),
        ("--config=wrong.yaml", "wrong.yaml, line 3, sets `data.batch_size`"),
        ("--config=flat.yaml", "under `init_args`"),
        ("--config=empty.yaml", "empty.yaml must hold keys"),
        ("--out=null", "`out` must name a folder"),
        ("--seed_everything=-1", "`seed_everything` must be"),
        ("--trainer.accumulate_grad_batches=0", "at least 1"),
        ("--trainer.check_val_every_n_epoch=0", "at least 1"),
        ("--trainer.val_check_interval=0", "cannot be 0"),
        ("--trainer.precision=transformer-engine", "transformer_engine"),
        ("--trainer.strategy=deepspeed", "CUDA"),
        ("--data.source=~nobody9.csv", "~nobody9.csv"),
        ("--config=tabs.yaml", "tabs.yaml, line 2"),
        ("--config=endless.yaml", "too large or too deeply nested"),
        ("--data.batchsize=2", "Did you mean `data.batch_size`?"),
        ("--model.learning_rate=-1", "`learning_rate` must be"),
        ("--model.model=./missing", "Cannot load the model './missing'"),
        ("--data.source=missing.jsonl", "no file or folder 'missing.jsonl'"),
        ("--ckpt_path=missing.ckpt", "no file missing.ckpt"),
        ("--ckpt_path=notes.txt", "not a checkpoint"),
        ("--trainer.accelerator=abacus", "abacus"),
        ("--trainer.val_check_interval=999", "`val_check_interval` (999)"),
        ("--out=notes.txt", "cannot make a folder"),
    ],
)
def test_a_mistake_gets_a_plain_message(option, message, capsys):
    Path("misspelt.yaml").write_text("model:\n  lerning_rate: 1e-4\n")
    injector = {"class_path": "lightning_llmft.FaultInjector", "init_args": {"faults": [{"site": "activations"}]}}
    Path("fault.yaml").write_text(yaml.safe_dump({"trainer": {"callbacks+": [injector]}}))
    Path("cp1252.yaml").write_text("out: é\n", encoding="cp1252")
    Path("tabs.yaml").write_text("model:\n\tlearning_rate: 1e-4\n")
    Path("endless.yaml").write_text("model: &self [*self]\n")
    Path("twice.yaml").write_text("trainer:\n  max_steps: 2\ntrainer:\n  max_epochs: 1\n")
    Path("wrong.yaml").write_text("trainer:\ndata:\n  batch_size: 0\n")
    Path("flat.yaml").write_text("trainer:\n  callbacks:\n  - {class_path: lightning_llmft.DualRecovery, max_skips: 1}")
    Path("empty.yaml").write_text("")
    assert fit(option) == 2
    assert message in capsys.readouterr().err
    assert not list(Path().glob("runs/*/*/model"))


def test_a_stopped_run_exits_with_1_and_saves_no_model(monkeypatch, capsys):
    Path("stopper.py").write_text(
        "import lightning, lightning_llmft\n"
        "class Stopper(lightning.Callback):\n"
        "    def on_train_start(self, trainer, pl_module):\n"
        "        raise lightning_llmft.UnrecoverableFault('step 0: the device is broken.')\n"
    )
    monkeypatch.syspath_prepend(Path.cwd())
    assert fit("--trainer.callbacks+=stopper.Stopper") == 1
    assert "llmft: step 0: the device is broken." in capsys.readouterr().err
    assert not list(Path().glob("runs/*/*/model"))


def test_an_unfinished_run_goes_on_by_itself(monkeypatch, capsys):
    Path("crash.py").write_text(
        "import os, lightning\n"
        "class Crash(lightning.Callback):\n"
        "    def on_train_batch_start(self, trainer, *_):\n"
        "        if str(trainer.global_step) == os.environ['CRASH_AT']:\n"
        "            raise MemoryError\n"
    )
    monkeypatch.syspath_prepend(Path.cwd())

    def run(*options, crash_at=None):
        monkeypatch.setenv("CRASH_AT", str(crash_at))
        more = ["--trainer.val_check_interval=2", "--trainer.callbacks+=crash.Crash", "--out=out"]
        with pytest.raises(MemoryError) if crash_at else nullcontext():
            assert fit(*more, *options, config=RECIPES / "gpt2.yaml", steps=11) == 0
        return capsys.readouterr().out

    run(crash_at=3)
    assert "Going on" not in run("--model.learning_rate=1e-3", crash_at=9)  # another recipe
    assert "version_0/checkpoints/epoch=0-step=2.ckpt" in run(crash_at=7)
    (newest,) = Path("out/version_2/checkpoints").iterdir()
    newest.write_bytes(newest.read_bytes()[:1000])
    with pytest.warns(LLMFTWarning, match="version_2.*passed over"):
        assert "version_0/checkpoints" in run()
    assert "Going on" not in run()  # that one finished
    torch.testing.assert_close(weights(Path("out/version_3")), weights(Path("out/version_4")), rtol=0, atol=0)
    Path("out/version_4/model").rename("mine")
    assert "Going on" not in run(crash_at=3)
    Path("notes.txt").write_text("Other text.\n" * 80)
    assert "Going on" not in run(crash_at=1)
    assert "Going on" not in run("--model.learning_rate=1e-3", "--resume=false")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
def test_a_config_as_people_save_it(encoding):
    config = Path("my configs é.yaml")
    Path("part.yaml").write_text("learning_rate: 1e-4", encoding)
    text = "\nout: my runs/é\n\nmodel: part.yaml\ndata:\ntrainer:\n  max_time: 1:00:00:00\n  gradient_clip_val: .inf\n"
    config.write_text(text, encoding, newline="\r\n")
    assert fit(config=config) == 0
    assert yaml.safe_load(Path("my runs/é/version_0/config.yaml").read_bytes())["model"]["learning_rate"] == 1e-4
