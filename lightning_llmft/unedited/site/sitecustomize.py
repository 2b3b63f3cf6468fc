"""Runs as each Python process under `llmft run` or `check` starts, since those put this folder first on PYTHONPATH.

It waits for a Trainer to be imported, and imports lightning_llmft only when one trains. Launchers and data workers
come by here too, and so may a Python of another environment, so it uses the standard library alone.
"""

from __future__ import annotations

import functools
import importlib.machinery
import importlib.util
import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

_NOTES = os.environ.get("LLMFT_RUN_NOTES")
_IS_CHECK = "LLMFT_CHECK" in os.environ
# An optimizer may take an idle step or two while a checkpoint is loaded.
_STEPS_BEFORE_WARNING = 3
_running_trainers: list[object] = []


def _leave_note(kind: str, text: str = "") -> None:
    with suppress(OSError):
        Path(str(_NOTES), kind).write_text(text, encoding="utf-8")


def _protect(method: str, module: ModuleType) -> None:
    original = getattr(module.Trainer, method)

    @functools.wraps(original)
    def protected(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            trainers = importlib.import_module("lightning_llmft.unedited.trainers")
        except ImportError as error:
            reason = f"{sys.executable} cannot import lightning_llmft ({error}). Install it in that environment."
            _leave_note("unprotected", reason)
            raise SystemExit(f"llmft: {reason}") from error
        _running_trainers.append(trainer)
        try:
            return getattr(trainers, method)(trainer, functools.partial(original, trainer), *args, **kwargs)
        finally:
            _running_trainers.pop()

    setattr(module.Trainer, method, protected)


def _warn_of_other_loops(module: ModuleType) -> None:
    """At once, or the user would learn it when the run is over."""
    steps = 0

    def count(optimizer: object, *_: object) -> None:
        nonlocal steps
        if steps == _STEPS_BEFORE_WARNING or sys.modules["torch"].compiler.is_compiling():
            return
        notes = sys.modules.get("lightning_llmft.run_notes")
        if _running_trainers or (notes and notes.loops):
            return
        steps += 1
        if steps == _STEPS_BEFORE_WARNING:
            reason = (
                f"{type(optimizer).__name__} steps outside the loop of a Lightning or transformers Trainer. A loop "
                "of your own needs lightning_llmft.Guard."
            )
            _leave_note("other_loop", reason)
            print(f"llmft: this training is NOT protected: {reason}", file=sys.stderr)
            if _IS_CHECK:  # or it would train to its end, and save
                _leave_note("done")
                time.sleep(60)
                os._exit(1)

    module.register_optimizer_step_pre_hook(count)


def _redirect_arguments(module: ModuleType) -> None:
    """Trainers write to their output folder, and open trackers and repositories, long before they train."""
    original = module.TrainingArguments.__post_init__

    def post_init(arguments: Any) -> None:
        arguments.output_dir = str(Path(str(_NOTES), "outputs"))
        arguments.report_to, arguments.push_to_hub = "none", False
        original(arguments)

    module.TrainingArguments.__post_init__ = post_init


def _guard_outputs() -> None:
    try:
        outputs = importlib.import_module("llmft_outputs").Outputs(Path(str(_NOTES)))
    except OSError:
        print(f"llmft: this host does not share {_NOTES}. Put `llmft check` inside the launcher.", file=sys.stderr)
        os._exit(2)
    outputs.guard()
    _AFTER_IMPORT["transformers.training_args"] = _redirect_arguments
    _AFTER_IMPORT["torch.serialization"] = lambda module: outputs.guard_saving(module, "save", "f")
    _AFTER_IMPORT["safetensors.torch"] = lambda module: outputs.guard_saving(module, "save_file", "filename")
    _AFTER_IMPORT["tokenizers"] = lambda module: outputs.guard_saving(module.Tokenizer, "save", "path")


_AFTER_IMPORT: dict[str, Callable[[ModuleType], None]] = {
    "transformers.trainer": functools.partial(_protect, "train"),
    "lightning.pytorch.trainer.trainer": functools.partial(_protect, "fit"),
    "pytorch_lightning.trainer.trainer": functools.partial(_protect, "fit"),
    "torch.optim.optimizer": _warn_of_other_loops,
}


class _AfterImport:
    """A finder that lets the others find the module, and acts once it has run."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in _AFTER_IMPORT:
            return None
        finders = (one for one in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(one, "find_spec"))
        spec: Any = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        if spec:
            execute = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name:  # a loader may serve many
                    _AFTER_IMPORT[name](module)

            spec.loader.exec_module = exec_module
        return spec


def _run_hidden_sitecustomize() -> None:
    """That of the user or the system, which this one stands in front of."""
    here = Path(__file__).parent
    sys.path[:] = [entry for entry in sys.path if Path(entry) != here]
    if (spec := importlib.machinery.PathFinder.find_spec("sitecustomize")) and spec.loader:
        sys.modules["sitecustomize"] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if _NOTES and not any(type(finder).__name__ == "_AfterImport" for finder in sys.meta_path):
    _leave_note("started")
    if _IS_CHECK:
        _guard_outputs()
    sys.meta_path.insert(0, _AfterImport())
    for _name in _AFTER_IMPORT.keys() & sys.modules.keys():  # by a .pth file
        _AFTER_IMPORT[_name](sys.modules[_name])
_run_hidden_sitecustomize()
