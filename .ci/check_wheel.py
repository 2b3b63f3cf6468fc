"""Builds the wheel, installs it outside the checkout, and runs the demo from it, with the shipped detector."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PACKAGE = "lightning_llmft"


def files_in(folder: Path) -> set[Path]:
    return {path.relative_to(folder) for path in folder.rglob("*") if path.is_file() and path.suffix != ".pyc"}


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        # From a copy, or an earlier build's leftovers could stand in for missing files.
        source, wheels, installed = (Path(scratch, name) for name in ("source", "wheels", "installed"))
        shutil.copytree(ROOT / PACKAGE, source / PACKAGE)
        for name in ("pyproject.toml", "README.md", "LICENSE"):
            shutil.copy(ROOT / name, source)
        pip = [sys.executable, "-m", "pip", "-q"]
        subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", wheels, source], check=True)
        subprocess.run([*pip, "install", "--no-deps", "--target", installed, *wheels.iterdir()], check=True)
        if missing := files_in(ROOT / PACKAGE) - files_in(installed / PACKAGE):
            sys.exit(f"The wheel lacks {', '.join(sorted(map(str, missing)))}.")
        options = {"cwd": scratch, "env": os.environ | {"PYTHONPATH": str(installed)}, "check": True}
        is_installed = f"import {PACKAGE}, sys; sys.exit(not {PACKAGE}.__file__.startswith({str(installed)!r}))"
        subprocess.run([sys.executable, "-c", is_installed], **options)
        subprocess.run([sys.executable, installed / "bin" / "llmft", "demo", "--model", "tiny"], **options)


if __name__ == "__main__":
    main()
