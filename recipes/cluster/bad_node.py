"""A fault that belongs to one SLURM node, for check_slurm.py."""

import os

from lightning_llmft import Fault, FaultInjector


class BadNode(FaultInjector):
    def __init__(self, node: str, step: int) -> None:
        stuck = Fault(step=step, site="weight_grad", parameter="*.ln_f.weight", bits=30, kind="permanent", rank=1)
        super().__init__([stuck] if os.environ.get("SLURMD_NODENAME") == node else [])
