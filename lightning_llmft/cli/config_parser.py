"""Reads the configs and options of ``llmft fit``, and explains their mistakes."""

import contextlib
import difflib
import re
from pathlib import Path
from typing import Any, NoReturn

import yaml
from lightning.pytorch.cli import LightningArgumentParser

from lightning_llmft.arguments import Problems, user_path
from lightning_llmft.errors import ConfigurationError
from lightning_llmft.files.yaml_files import read_yaml

_SECTIONS = ("model", "data", "trainer")


class ConfigParser(LightningArgumentParser):
    def __init__(self, *args: Any, files: list[Path] | None = None, **kwargs: Any) -> None:
        """``files`` gets the path of each config that is read."""
        super().__init__(*args, **kwargs)
        self._files = [] if files is None else files

    def parse_path(self, path: Any, *args: Any, **kwargs: Any) -> Any:
        if not (file := user_path(path)).is_file():  # a pipe can be read only once
            return super().parse_path(path, *args, **kwargs)
        config = read_yaml(file, "config")
        if not isinstance(config, dict):
            raise ConfigurationError(f"The config {file} must hold keys such as `model`, `data` and `trainer`.")
        self._files.append(file)
        for name in _SECTIONS:
            if (section := config.get(name)) is None:
                config.pop(name, None)
            elif isinstance(section, str) and (part := file.parent / user_path(section)).is_file():
                config[name] = read_yaml(part, "config") or {}
                self._files.append(part)
        with contextlib.chdir(file.parent):
            return self.parse_string(yaml.safe_dump(config, sort_keys=False), file.name, *args, **kwargs)

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        """Gives the nearest option in place of the usage text, which runs to a page."""
        hint = "See `llmft fit --help`."
        if named := re.match(r"Group '(.+?)' does not accept option '(.+?)'|.*?(?:Option '|: --)([\w.]+)", message):
            options = [action.dest for action in self._actions]
            if near := difflib.get_close_matches(".".join(filter(None, named.groups())), options, n=1):
                hint = f"Did you mean `{near[0]}`? {hint}"
        if "Option 'class_path' is not accepted" in message:
            message = "Beside `class_path`, the arguments of a class belong under `init_args`."
        raise ConfigurationError(f"{message.rstrip()}\n{hint}") from ex


def check_values(config: Any) -> None:
    """Those that Lightning would take, and fail on later."""
    trainer = config.trainer
    with Problems("llmft fit") as problems:
        problems.require(config.out, "`out` must name a folder")
        problems.require(trainer.default_root_dir is None, "set `out` in place of `trainer.default_root_dir`")
        problems.integer("trainer.accumulate_grad_batches", trainer.accumulate_grad_batches, 1)
        problems.integer("trainer.check_val_every_n_epoch", trainer.check_val_every_n_epoch, 1, optional=True)
        problems.require(
            trainer.val_check_interval != 0 or isinstance(trainer.val_check_interval, float),
            "`trainer.val_check_interval` cannot be 0; `trainer.limit_val_batches: 0` turns validation off",
        )
