"""sudo .venv/bin/python recipes/cluster/check_slurm.py [jobs] [prolog]

Starts a private SLURM on this machine, with two nodes on loopback. `jobs` runs fit.sbatch, `llmft run` and a
campaign's job array on it, in five minutes. `prolog` has screen_prolog.sh drain a bad node, in two. It needs root and
`apt install slurmctld slurmd slurm-client munge`, and touches no installed configuration.
"""

import contextlib
import json
import os
import re
import secrets
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import yaml
from trial import BIN, RECIPES, check, environment, final_weights, free_port, recipe, undisturbed_weights, wait_for

Run = Callable[..., str]


def configuration(folder: Path, prolog: Path | None) -> str:
    """With a prolog, SLURM believes each node to have two GPUs."""
    screening = [f"Prolog={prolog}", "PrologFlags=Alloc", "BatchStartTimeout=90", "GresTypes=gpu"] if prolog else []
    nodes = [
        f"NodeName=node{number} NodeHostname=localhost NodeAddr=127.0.0.1 Port={free_port()} CPUs=2 Weight={number}"
        + (" Gres=gpu:2" if prolog else "")
        for number in (1, 2)
    ]
    return "\n".join(
        [
            "ClusterName=llmft",
            f"SlurmctldHost={socket.gethostname().partition('.')[0]}(127.0.0.1)",
            f"SlurmctldPort={free_port()}",
            "CommunicationParameters=NoCtldInAddrAny,NoInAddrAny",
            "SlurmUser=root",
            # A requeued job waits until its old credentials expire.
            f"AuthInfo=socket={folder}/munge.socket,cred_expire=10",
            "ProctrackType=proctrack/linuxproc",
            "TaskPlugin=task/none",
            "MpiDefault=none",
            "SelectType=select/cons_tres",
            "SelectTypeParameters=CR_CPU",
            "SchedulerParameters=sched_interval=2,nohold_on_prolog_fail",
            "SlurmdParameters=config_overrides",
            "ReturnToService=2",
            "MailProg=/bin/true",
            f"StateSaveLocation={folder}",
            f"SlurmdSpoolDir={folder}/spool-%n",
            f"SlurmctldPidFile={folder}/slurmctld.pid",
            f"SlurmdPidFile={folder}/slurmd-%n.pid",
            *screening,
            *nodes,
            "PartitionName=all Nodes=ALL Default=YES State=UP",
            "",
        ]
    )


@contextlib.contextmanager
def private_slurm(folder: Path, prolog: Path | None = None) -> Iterator[Run]:
    """Gives the function that runs a command against it."""
    folder.mkdir()
    (folder / "slurm.conf").write_text(configuration(folder, prolog))
    if prolog:
        for number, device in enumerate(("/dev/null", "/dev/zero")):  # SLURM takes only devices
            (folder / f"gpu{number}").symlink_to(device)
        (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-1]\n")
    (key := folder / "munge.key").write_bytes(secrets.token_bytes(128))
    key.chmod(0o600)
    variables = environment() | {"SLURM_CONF": str(folder / "slurm.conf"), "MASTER_ADDR": "127.0.0.1"}

    def run(*command: object) -> str:
        done = subprocess.run(list(map(str, command)), env=variables, cwd=folder.parent, capture_output=True, text=True)
        return done.stdout + done.stderr

    def start(name: str, *command: str) -> None:
        with (folder / f"{name}.log").open("w") as log:
            daemon = subprocess.Popen(command, env=variables, cwd=folder, stdout=log, stderr=log)
        exits.callback(daemon.wait, 30)
        exits.callback(daemon.terminate)

    with contextlib.ExitStack() as exits:
        files = (f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed"))
        start("munged", "munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files)
        wait_for("munged", (folder / "munge.socket").exists, 30)
        start("slurmctld", "slurmctld", "-D", "-c")
        for node in ("node1", "node2"):
            start(node, "slurmd", "-D", "-N", node)
        wait_for("the nodes", lambda: run("sinfo", "--noheader", "--format=%D %T").strip() == "2 idle", 60)
        exits.callback(run, "scancel", "--partition=all")
        yield run


def check_recipe(folder: Path, run: Run) -> None:
    expected, out, log = undisturbed_weights(folder), folder / "job", folder / "job.log"
    options = recipe(folder, {"class_path": "bad_node.BadNode", "init_args": {"node": "node1", "step": 330}})
    sizes = ["--nodes=1", "--ntasks-per-node=2", f"--output={log}"]
    job = run("sbatch", "--parsable", *sizes, RECIPES / "cluster/fit.sbatch", out, *options).strip()
    check(f"sbatch took the recipe as job {job}", job.isdecimal())

    def field(name: str) -> str:
        found = re.search(rf"\b{name}=(\S+)", run("scontrol", "show", "job", job))
        return found[1] if found else ""

    def has_saved(version: int, step: int) -> bool:
        return any(out.glob(f"version_{version}/checkpoints/*step={step}.ckpt"))

    wait_for("step 40", lambda: has_saved(0, 40))
    run("scancel", "--signal=USR1", job)
    wait_for("step 200 of the second start", lambda: has_saved(1, 200))
    check(
        "after the requeue signal it went on from the checkpoint saved for it", "hpc_ckpt_1.ckpt. To" in log.read_text()
    )
    pids = run("pgrep", "--full", f"python.*llmft fit.*{out}").split()
    os.kill(int(pids[-1]), 9)
    wait_for("the job's end", lambda: field("JobState") in ("COMPLETED", "FAILED"), 600)
    text = log.read_text()
    check("it completed, after three restarts", (field("JobState"), field("Restarts")) == ("COMPLETED", "3"))
    check("after a rank was killed it resumed", re.search(r"unfinished run, from \S+version_1/checkpoints", text))
    check("the stuck fault was laid to node1, rank 1", "persistent: host node1, rank 1" in text)
    check("the ranks exited with 75", "Exited with exit code 75" in text)
    check("node1 was excluded, and node2 finished", (field("ExcNodeList"), field("BatchHost")) == ("node1", "node2"))
    check(f"its weights are the undisturbed job's ({expected})", final_weights(out) == expected)


def check_unedited(folder: Path, run: Run) -> None:
    sizes = ["--model.model=tiny", "--data.max_length=32", "--data.held_out=0", "--trainer.max_steps=16"]
    job = ["srun", "--nodes=2", "--ntasks-per-node=1", "llmft", "fit", *sizes, "--trainer.accelerator=cpu"]
    run(*job, "--out=bare")
    text = run("llmft", "run", "--fault=site=weight,step=12,bits=sign,rank=1", "--", *job, "--out=unedited")
    check("`llmft run -- srun` protected both nodes", "on each of 2 ranks" in text and "PROTECTED" not in text)
    is_exact = final_weights(folder / "unedited") == final_weights(folder / "bare")
    check("it repaired a flip, to the bare job's bits", "step 12" in text and "Repaired in" in text and is_exact)


def check_campaign(folder: Path, run: Run) -> None:
    plan = yaml.safe_load((RECIPES / "campaigns/smoke.yaml").read_text())
    outcomes = {}
    for name, more in (("local", {}), ("array", {"slurm": {"tasks": 2}})):
        (folder / f"{name}.yaml").write_text(yaml.safe_dump(plan | more))
        (folder / f"{name}.log").write_text(run("llmft", "campaign", "run", f"{name}.yaml", "--out", name))
        rows = map(json.loads, (folder / name / "trials.jsonl").read_text().splitlines())
        outcomes[name] = [(row["id"], row["outcome"], row.get("harm"), row.get("losses")) for row in rows]
    check("the campaign ran as a job array", "ArrayTaskId=1" in run("scontrol", "show", "jobs"))
    check(f"its {len(outcomes['array'])} trials ended as in a local run", outcomes["array"] == outcomes["local"] != [])


def check_jobs(folder: Path) -> None:
    with private_slurm(folder / "slurm") as run:
        check_recipe(folder, run)
        check_unedited(folder, run)
        check_campaign(folder, run)


def check_prolog(folder: Path) -> None:
    prolog = folder / "prolog.sh"

    def install(more: str = "") -> None:
        """The shipped prolog, with the settings that an administrator would edit."""
        lines = [
            "#!/bin/bash",
            f"export LLMFT={shlex.quote(str(BIN / 'llmft'))} PYTHONPATH={shlex.quote(str(RECIPES.parent))}",
            f"export LLMFT_SCREEN_FOLDER={shlex.quote(str(folder))}/$SLURMD_NODENAME LLMFT_SCREEN_CPU=yes",
            more,
            f"exec {shlex.quote(str(RECIPES / 'cluster/screen_prolog.sh'))}",
        ]
        prolog.write_text("\n".join(lines) + "\n")
        prolog.chmod(0o700)

    def state(node: str) -> str:
        return run("sinfo", "--noheader", f"--nodes={node}", "--format=%T %E").strip()

    def log(node: str) -> str:
        return (folder / node / "screen.log").read_text()

    def submit(*options: str) -> Path:
        """Gives the file in which the job names its node."""
        job = run("sbatch", "--parsable", "--output=ran-%j", *options, "--wrap=echo $SLURMD_NODENAME").strip()
        return folder / f"ran-{job}"

    def node_of(output: Path) -> str:
        wait_for("the job", lambda: output.exists() and output.read_text())
        return output.read_text().strip()

    install("[[ $SLURMD_NODENAME == node1 ]] && export LLMFT_DRILL=0.01")
    with private_slurm(folder / "slurm-prolog", prolog) as run:
        check("a job meant for the bad node1 ran on node2", node_of(submit()) == "node2")
        is_drained = state("node1").startswith("drained llmft screen: bad (DRILL")
        check(f"node1 is {state('node1')}", is_drained)
        check("node2 passed, and stays in service", "good: the CPU" in log("node2") and "drain" not in state("node2"))

        check("a job whose GPU is missing started all the same", node_of(submit("--gpus=1")) == "node2")
        is_logged = "unknown: 0 GPUs visible, but SLURM_JOB_GPUS implies 1" in log("node2")
        check("the log says that its one GPU, of the node's two, is unknown", is_logged)
        install("export LLMFT_DRAIN_UNKNOWN=yes")
        output = submit("--gpus=2")
        wait_for("node2 to drain", lambda: state("node2").startswith("drained"))
        check(f"if unknown is to drain, node2 is {state('node2')}", "implies 2" in state("node2"))
        check("and the job has not run", not output.exists() or not output.read_text())


PARTS = {"jobs": check_jobs, "prolog": check_prolog}

if __name__ == "__main__":
    if set(sys.argv[1:]) - set(PARTS):
        sys.exit(__doc__)
    os.environ["PATH"] += os.pathsep + "/usr/sbin"
    missing = [name for name in ("munged", "slurmctld", "slurmd", "sbatch") if not shutil.which(name)]
    if missing or os.geteuid():
        sys.exit(f"This needs {', '.join(missing) or 'root'}.\n\n{__doc__}")
    scratch = Path(tempfile.mkdtemp(prefix="llmft-slurm-"))
    print(f"The logs are in {scratch}", flush=True)
    for part in dict.fromkeys(sys.argv[1:] or PARTS):
        PARTS[part](scratch)
