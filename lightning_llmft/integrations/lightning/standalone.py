"""The ``Callback`` class of the standalone ``pytorch_lightning`` package, which ``lightning`` installs too."""

import logging
import sys
from importlib import import_module
from typing import Any

import lightning.pytorch  # noqa: F401
from lightning_utilities.core import rank_zero

# Whichever package is imported last takes over the messages of both, which would undo a user's logging set-up.
_in_use = "pytorch_lightning" if "pytorch_lightning" in sys.modules else "lightning.pytorch"
StandaloneCallback: Any = import_module("pytorch_lightning").Callback
rank_zero.log = logging.getLogger(f"{_in_use}.utilities.rank_zero")
