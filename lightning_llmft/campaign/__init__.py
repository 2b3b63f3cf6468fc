"""Fault-injection campaigns: find out how a training recipe fails."""

from lightning_llmft.campaign.runner import rerun, run
from lightning_llmft.campaign.summary import report

__all__ = ["report", "rerun", "run"]
