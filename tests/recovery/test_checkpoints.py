import json
import os
import random
import zipfile
from pathlib import Path

import pytest
import torch

from lightning_llmft import ConfigurationError, DamagedCheckpoint, FaultDetector, LLMFTWarning, latest_checkpoint
from lightning_llmft.pytorch.collectives import Collectives
from lightning_llmft.recovery.checkpoints import MANIFEST_NAME, seal_checkpoint, verify_checkpoint
from tests.support import bits, fit

ALONE = Collectives(torch.device("cpu"))


def save(name, step, **more):
    path = Path("run", name)
    path.parent.mkdir(parents=True, exist_ok=True)
    state = {"global_step": step, "pytorch-lightning_version": "2.6", "weights": torch.arange(500.0)}
    torch.save(state | more if more else state | {"optimizer_states": []}, path)
    return path


def save_folder(step):
    save(f"checkpoint-{step}/inner/part.pt", step)
    seal_checkpoint(folder := Path(f"run/checkpoint-{step}"), step, ALONE)
    return folder


def test_the_highest_step_wins_whatever_its_name_or_age():
    best = save("b/last.ckpt", 70_000)
    os.utime(best, (0, 0))
    save("a/step=9.ckpt", 9), save_folder(300), save("weights.ckpt", 80_000, only="weights")
    torch.save({"unrelated": 1}, "run/tokens.pt")
    assert latest_checkpoint("run") == best
    best.unlink()
    assert latest_checkpoint("run") == latest_checkpoint("run/checkpoint-300") == Path("run/checkpoint-300")


def test_no_checkpoint_yet():
    assert latest_checkpoint("missing") is None and latest_checkpoint(".") is None


def test_no_flipped_bit_changes_what_a_verified_file_holds():
    path, draw = save("one.ckpt", 3), random.Random(0)
    whole, expected, refused = path.read_bytes(), bits(torch.load(path)), 0
    for position in draw.sample(range(len(whole)), 400):
        data = bytearray(whole)
        data[position] ^= 1 << draw.randrange(8)
        path.write_bytes(data)
        try:
            verify_checkpoint(path, ALONE)
            loaded = torch.load(path)
        except (DamagedCheckpoint, RuntimeError):  # PyTorch refuses some damage to the archive's headers itself
            refused += 1
        else:
            assert bits(loaded) == expected
    assert refused > 200


@pytest.mark.parametrize("damage", ["cut", "empty", "flip", "text", "part missing", "part flipped", "no manifest"])
def test_a_bad_one_is_passed_over_with_a_warning(damage):
    good = save("old.ckpt", 1)
    bad = save_folder(2) if " " in damage else save("new.ckpt", 2)
    file = bad / "inner/part.pt" if bad.is_dir() else bad
    data = file.read_bytes()
    flipped = data.replace(torch.tensor(250.0).numpy().tobytes(), b"\0\0\0\0")
    if "missing" in damage or "manifest" in damage:
        (file if "part" in damage else bad / MANIFEST_NAME).unlink()
    else:
        file.write_bytes({"cut": data[:-50], "empty": b"", "text": b"hello"}.get(damage, flipped))
    with pytest.warns(LLMFTWarning, match=f"{bad}.*passed over"):
        assert latest_checkpoint("run") == good


@pytest.mark.parametrize("text", ["", "[]", '{"version": 1, "step": 1, "files": {"../x": "0"}}', "[" * 100_000])
def test_a_wrong_manifest(text):
    (save_folder(1) / MANIFEST_NAME).write_text(text)
    with pytest.raises(DamagedCheckpoint, match=MANIFEST_NAME):
        verify_checkpoint(Path("run/checkpoint-1"), ALONE)


def test_a_manifest_from_a_later_release_is_not_taken_for_damage():
    (save_folder(1) / MANIFEST_NAME).write_text(json.dumps({"version": 2, "step": 1}))
    with pytest.raises(ConfigurationError, match="Upgrade"):
        latest_checkpoint("run")


def test_nothing_is_unpickled():
    class Trap:
        def __reduce__(self):
            return Path.touch, (Path("sprung").resolve(),)

    path = save("trap.ckpt", 1, optimizer_states=[Trap()])
    assert latest_checkpoint("run") == path and not Path("sprung").exists()


def test_a_fit_refuses_a_damaged_checkpoint_that_pytorch_would_load():
    run = fit(steps=2)
    run.trainer.save_checkpoint("bare.ckpt")
    with zipfile.ZipFile("bare.ckpt") as archive:
        tensor = archive.read(next(name for name in archive.namelist() if name.endswith("/data/0")))
    Path("bare.ckpt").write_bytes(Path("bare.ckpt").read_bytes().replace(tensor, b"\1" + tensor[1:]))
    assert fit(steps=3, ckpt_path="bare.ckpt").trainer.global_step == 3
    with pytest.raises(DamagedCheckpoint, match="data/0"):
        fit([FaultDetector()], steps=3, ckpt_path="bare.ckpt")
