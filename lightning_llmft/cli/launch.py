"""What `llmft fit` learns from torchrun, `fabric run`, `accelerate launch` or srun, and tells the job script."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch.distributed as dist

from lightning_llmft.errors import ConfigurationError
from lightning_llmft.text import printable

ERROR_FILE_VARIABLE = "LLMFT_ERROR_FILE"


def launched_as() -> dict[str, int]:
    """The Trainer's sizes, if a launcher has started several processes. On its own it would ignore that."""
    environment = os.environ
    if "LOCAL_WORLD_SIZE" in environment:
        ranks, devices = int(environment.get("WORLD_SIZE", 1)), int(environment["LOCAL_WORLD_SIZE"])
    elif "SLURM_STEP_NUM_TASKS" in environment and "LOCAL_RANK" not in environment:
        ranks = int(environment["SLURM_STEP_NUM_TASKS"])
        devices = -(-ranks // int(environment.get("SLURM_STEP_NUM_NODES", 1)))
    else:
        return {}
    if ranks % devices:
        raise ConfigurationError(f"The launcher has started {ranks} processes, which are not equally many a node.")
    return {"devices": devices, "num_nodes": ranks // devices} if ranks > 1 else {}


def fit_to_launcher(trainer: Any) -> None:
    """Sets the sizes in the `trainer` section of a config."""
    for key, size in launched_as().items():
        given = getattr(trainer, key)
        if (len(given) if isinstance(given, list) else given) not in (size, str(size)):
            if given not in (1, -1, "1", "-1", "auto"):
                raise ConfigurationError(f"`trainer.{key}` is {given}, but the launcher has {size}. Leave it out.")
            setattr(trainer, key, size)
    # The launcher's flags reach a script as variables, which only Fabric reads.
    for key, default in {"accelerator": "auto", "precision": None, "strategy": "auto"}.items():
        if getattr(trainer, key) == default:
            setattr(trainer, key, os.environ.get(f"LT_{key.upper()}", default))
    if getattr(trainer.strategy, "class_path", "").endswith("ModelParallelStrategy"):
        # Lightning's default is tensor parallelism within each node, which CausalLM has no plan for.
        sizes = trainer.strategy.init_args
        if (sizes.data_parallel_size, sizes.tensor_parallel_size) == ("auto", "auto"):
            if not str(trainer.devices).isdecimal():
                raise ConfigurationError(
                    "With ModelParallelStrategy, use a launcher, or give `trainer.devices` a number."
                )
            sizes.data_parallel_size, sizes.tensor_parallel_size = int(trainer.devices) * trainer.num_nodes, 1


def is_child_of_lightning() -> bool:
    """Lightning kills rank 0 when one of the ranks that it has started fails, and the exit code with it."""
    return not launched_as() and os.environ.get("LOCAL_RANK", "0") != "0"


@contextmanager
def noting_own_errors() -> Iterator[None]:
    """Tells the job script of an error that a restart would only meet again."""
    try:
        yield
    except Exception as error:
        is_curable = getattr(error, "exit_code", None) == os.EX_TEMPFAIL or _is_about_a_lost_peer(error)
        if (name := os.environ.get(ERROR_FILE_VARIABLE)) and not is_curable:
            with suppress(OSError):
                (path := Path(name)).parent.mkdir(parents=True, exist_ok=True)
                with path.open("a", encoding="utf-8", errors="replace") as file:
                    file.write(printable(f"{type(error).__name__}: {error}") + "\n")
        raise


def _is_about_a_lost_peer(error: Exception) -> bool:
    return isinstance(error, RuntimeError) and (isinstance(error, dist.DistError) or "gloo" in str(error).lower())
