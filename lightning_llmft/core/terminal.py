"""Lines for the user."""

import sys

from tqdm import tqdm


def say(message: str) -> None:
    """One line that does not garble a progress bar. A closed terminal is no reason to stop training."""
    try:
        tqdm.write(f"llmft: {message}", file=sys.stderr)
    except (OSError, ValueError):
        return
