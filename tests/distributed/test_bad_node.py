"""From a bad device among three ranks to what its provider gets."""

import io
import json
import math
import re
from contextlib import nullcontext, redirect_stdout
from pathlib import Path

import torch.distributed as dist

from lightning_llmft import DualRecovery, FaultDetector
from lightning_llmft.cli.main import main
from lightning_llmft.faults.erring import erring
from tests.distributed.strategies import under
from tests.ranks import on_ranks, rank
from tests.support import assert_same, fit, from_all_ranks, same_weights

BAD_RANK = 1


def hardware():
    """No injector, so nothing tells the product that this is a drill."""
    return erring(0.03, family="product") if rank() == BAD_RANK else nullcontext()


@on_ranks(3)
def test_the_run_is_repaired_the_report_names_the_device_and_the_evidence_convicts_it_alone():
    options = under("ddp", steps=6, default_root_dir="run", logger=False)
    clean = fit(**options)
    with hardware():
        unprotected = fit(**options)
        run = fit([FaultDetector(budget=math.inf), DualRecovery()], **options)
    assert not same_weights(unprotected, clean)
    assert_same(run, clean, logs=False)
    dist.barrier()

    if rank() == 0:
        with redirect_stdout(io.StringIO()) as said:
            assert main(["report", "run"]) == 0
        [answer] = [line for line in said.getvalue().splitlines() if line.startswith("Which device should go?")]
        assert set(re.findall(r"cpu:\d", answer)) == {f"cpu:{BAD_RANK}"}
        assert "drill" not in said.getvalue().lower()
    dist.barrier()

    evidence = sorted(Path("run/_llmft-evidence").glob("*.json"))
    assert len(evidence) >= 3
    assert {json.loads(path.read_text())["device"] for path in evidence} == {f"cpu:{BAD_RANK}"}
    assert evidence[0].name in Path("run/llmft-report.html").read_text()
    with hardware():
        code = main(["replay", str(evidence[0]), "--seconds", "20" if rank() == BAD_RANK else "0.5"])
    assert from_all_ranks(code) == [0, 1, 0]
