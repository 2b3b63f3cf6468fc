"""Checkpoints of transformers' Trainer, with checksums and the callbacks' state."""

import re
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from transformers.trainer_utils import rotate_checkpoints

from lightning_llmft.errors import DamagedCheckpoint
from lightning_llmft.integrations.patching import wrap
from lightning_llmft.integrations.runtimes import Keeper, load_from_folder, save_into_folder
from lightning_llmft.io.phases import phase
from lightning_llmft.pytorch.collectives import Collectives
from lightning_llmft.pytorch.registers import global_generators
from lightning_llmft.recovery.checkpoints import MANIFEST_NAME, newest_good

# More than a stop ever goes back.
_EPOCHS_KEPT = 256


def checkpoint_to_resume(trainer: Any, wanted: Any, keeper: Keeper, collectives: Collectives) -> Any:
    """Verifies it, and loads the callbacks' state. Where there is none, the Trainer's own error is left to say so."""
    if wanted is True:
        wanted = collectives.broadcast(
            collectives.together(lambda: collectives.rank == 0 and _newest(Path(trainer.args.output_dir)))
        )
    if isinstance(wanted, str | Path) and Path(wanted).is_dir():
        load_from_folder(Path(wanted), keeper, collectives)
        return str(wanted)
    return wanted


def _newest(output: Path) -> Path | bool:
    found = (re.fullmatch(r"checkpoint-(\d+)", path.name) for path in output.glob("checkpoint-*") if path.is_dir())
    folders = [output / match[0] for match in sorted(filter(None, found), key=lambda match: int(match[1]))]
    # None has checksums when the callbacks join a run that began without them.
    if not any((folder / MANIFEST_NAME).exists() for folder in folders):
        return folders[-1] if folders else True
    if (good := newest_good(folders, weights_suffice=True)) is None:
        raise DamagedCheckpoint(f"No checkpoint in {output} matches its checksums. Name one, or start afresh.")
    return good


def keep_checkpoints(trainer: Any, keeper: Keeper, collectives: Collectives, exits: ExitStack) -> Callable[[], Path]:
    """Verifies the state before each checkpoint. Returns the function that saves it as it stands."""
    original, generators = trainer._save_checkpoint, global_generators({collectives.device})
    epoch_starts: deque[tuple[int, list[Any]]] = deque(maxlen=_EPOCHS_KEPT)

    @phase("checkpoint")
    def save(model: Any, trial: Any) -> Path:
        folder = Path(trainer._get_output_dir(trial=trial), f"checkpoint-{trainer.state.global_step}")
        limit, trainer.args.save_total_limit = trainer.args.save_total_limit, None
        try:
            original(model, trial)
        finally:
            trainer.args.save_total_limit = limit
        save_into_folder(folder, keeper, collectives, weights_only=trainer.args.save_only_model)
        return folder

    def verify_and_save(_: object, model: Any, trial: Any = None) -> None:
        if not keeper.may_save(f"checkpoint-{trainer.state.global_step}"):
            return
        folder = save(model, trial)
        # Only now, or a kill could leave no checkpoint with checksums.
        if trainer.args.should_save:
            limit, best = trainer.args.save_total_limit, trainer.state.best_model_checkpoint
            rotate_checkpoints(str(folder.parent), save_total_limit=limit, best_model_checkpoint=best, use_mtime=True)

    def begin_epoch(begin: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        control = begin(*args, **kwargs)
        epoch_starts.append((trainer.state.global_step, [generator.read() for generator in generators]))
        return control

    def save_as_it_stands() -> Path:
        # At an epoch's start the Trainer restores the generators before its loader draws from them.
        for generator, state in zip(generators, dict(epoch_starts).get(trainer.state.global_step, ()), strict=False):
            generator.write(state)
        asked, trainer.args.save_only_model = trainer.args.save_only_model, False
        try:
            return save(trainer.model_wrapped, None)
        finally:
            trainer.args.save_only_model = asked

    exits.callback(wrap(trainer, "_save_checkpoint", verify_and_save))
    exits.callback(wrap(trainer.callback_handler, "on_epoch_begin", begin_epoch))
    return save_as_it_stands
