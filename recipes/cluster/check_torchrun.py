"""python recipes/cluster/check_torchrun.py

Runs `llmft fit` as a job of two torchrun nodes on loopback, kills one node and starts it again. The job must end with
the weights of one that nobody disturbed. It takes two minutes.
"""

import contextlib
import subprocess
import tempfile
from pathlib import Path

import psutil
from trial import BIN, check, environment, final_weights, free_port, recipe, undisturbed_weights, wait_for


def kill(node: subprocess.Popen) -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        for process in (*psutil.Process(node.pid).children(recursive=True), node):
            process.kill()


def main(folder: Path) -> None:
    out, port, expected = folder / "job", free_port(), undisturbed_weights(folder)
    # With a shared store, the ranks of a restart would read the addresses of their dead predecessors.
    variables = environment() | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}

    def start(name: str, *, hosts_rendezvous: bool) -> subprocess.Popen:
        sizes = ["--nnodes=2", "--nproc-per-node=1", "--max-restarts=3", "--local-addr=127.0.0.1"]
        timing = f"is_host={hosts_rendezvous},keep_alive_interval=1,last_call_timeout=2"
        meeting = [
            "--rdzv-backend=c10d",
            f"--rdzv-endpoint=127.0.0.1:{port}",
            "--rdzv-id=check",
            f"--rdzv-conf={timing}",
        ]
        command = [BIN / "torchrun", *sizes, *meeting, "-m", "lightning_llmft", "fit", *recipe(folder), f"--out={out}"]
        with (folder / f"{name}.log").open("a") as log:
            node = subprocess.Popen(command, env=variables, stdout=log, stderr=log)
        exits.callback(kill, node)
        return node

    with contextlib.ExitStack() as exits:
        first, second = start("node-a", hosts_rendezvous=True), start("node-b", hosts_rendezvous=False)
        wait_for("a checkpoint", lambda: list(out.glob("version_0/checkpoints/*step=100.ckpt")))
        kill(second)
        print("Killed one node after step 100.", flush=True)
        second = start("node-b", hosts_rendezvous=False)
        wait_for("the job's end", lambda: None not in (first.poll(), second.poll()))
    logs = "".join(path.read_text() for path in folder.glob("node-*.log"))
    check("both nodes ended well", first.returncode == second.returncode == 0)
    check("it was one job of two ranks", "on each of 2 ranks" in logs)
    check("it resumed from a checkpoint", "Going on with an unfinished run" in logs)
    check(f"its weights are the undisturbed job's ({expected})", final_weights(out) == expected)


if __name__ == "__main__":
    scratch = Path(tempfile.mkdtemp(prefix="llmft-torchrun-"))
    print(f"The logs are in {scratch}", flush=True)
    main(scratch)
