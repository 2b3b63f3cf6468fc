"""``python -m lightning_llmft`` is the ``llmft`` command."""

import sys

from lightning_llmft.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
