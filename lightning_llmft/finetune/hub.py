"""What the loaders of models and of data sets share."""

import re
from pathlib import Path


def could_be_hub_name(name: str) -> bool:
    """False for what can only be a path, so that a mistyped path is not looked up on the network."""
    return re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name, re.ASCII) is not None and not Path(name).is_file()


def first_line(error: BaseException) -> str:
    """The cause in a library's error, without the pages of advice that follow it."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(". ") if lines else type(error).__name__
