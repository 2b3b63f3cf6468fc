"""A LightningDataModule for text, chats, and prompts with responses."""

from pathlib import Path
from typing import Any

import torch
import xxhash
from lightning.pytorch import LightningDataModule
from lightning.pytorch.utilities import rank_zero_info
from torch.utils.data import DataLoader, DistributedSampler

from lightning_llmft.arguments import Problems
from lightning_llmft.errors import ConfigurationError
from lightning_llmft.finetune.batches import ResumableLoader, Sample, Samples, collate, outlast_sigterm
from lightning_llmft.finetune.examples import read_examples
from lightning_llmft.finetune.pretrained import DEFAULT_MODEL, load_tokenizer
from lightning_llmft.finetune.sources import DEFAULT_SOURCE, read_rows
from lightning_llmft.finetune.tokenizing import tokenize


class TextData(LightningDataModule):
    """Reads and tokenizes the training data, and holds some of it out.

    Batches hold ``input_ids``, ``attention_mask`` and ``labels``. After ``setup``, ``summary`` says what
    was read, truncated and left out; it is logged too.

    Args:
        source: A text, JSON Lines, CSV or Parquet file, or the name or folder of a Hugging Face data set.
            The default is the language reference that ships with Python.
        tokenizer: The name or folder of the model whose tokenizer to use.
        fields: The fields to read, where the usual names do not apply. One name is a text or a chat.
            Of several, the last is the response and the others are joined into the prompt.
        batch_size: Sequences in a micro-batch, on each device.
        max_length: Tokens in a sequence. Text is cut into blocks of this length; dialogue is truncated.
        held_out: The share of sequences kept for validation. 0 turns validation off.
        max_held_out: The most sequences to keep for validation.
        seed: Seeds the order of the training sequences.
        num_workers: Processes that assemble batches. 0 uses the training process.
        encoding: The encoding of a file that is neither UTF-8 nor UTF-16, such as cp1252.
        subset: The configuration of a Hugging Face data set that has several.
        split: The part of a Hugging Face data set to read, such as "train[:10000]".
    """

    def __init__(
        self,
        source: str | Path = DEFAULT_SOURCE,
        *,
        tokenizer: str = DEFAULT_MODEL,
        fields: list[str] | None = None,
        batch_size: int = 4,
        max_length: int = 128,
        held_out: float = 0.05,
        max_held_out: int = 32,
        seed: int = 0,
        num_workers: int = 0,
        encoding: str | None = None,
        subset: str | None = None,
        split: str = "train",
    ) -> None:
        super().__init__()
        with Problems("TextData") as problems:
            problems.integer("batch_size", batch_size, 1)
            problems.integer("max_length", max_length, 2)
            problems.require(
                isinstance(held_out, int | float) and 0 <= held_out < 1,
                f"`held_out` must be a share of at least 0 and below 1, got {held_out!r}",
            )
            problems.integer("max_held_out", max_held_out, 1)
            problems.integer("seed", seed, 0)
            problems.integer("num_workers", num_workers, 0)
            problems.require(
                fields is None or _are_names(fields),
                f"`fields` must be a list of different names, such as [query, reply], got {fields!r}",
            )
            problems.require(
                encoding is None or _is_encoding(encoding),
                f"`encoding` must name a text encoding, such as 'cp1252', got {encoding!r}",
            )
        self.source = str(source)
        self.tokenizer = load_tokenizer(str(tokenizer))
        self.fields = fields
        self.batch_size = batch_size
        self.max_length = max_length
        self.held_out = held_out
        self.max_held_out = max_held_out
        self.seed = seed
        self.num_workers = num_workers
        self.encoding = encoding
        self.subset = subset
        self.split = split
        self.summary = ""
        self._training = Samples()
        self._validation = Samples()

    def setup(self, stage: str = "fit") -> None:
        if self._training:
            return
        notes: list[str] = []
        rows = read_rows(self.source, self.fields, self.encoding, self.subset, self.split, notes)
        samples = tokenize(read_examples(rows, self.fields, notes), self.tokenizer, self.max_length, notes)
        if not samples:
            raise ConfigurationError(" ".join([f"{self.source}: there is nothing to train on.", *notes]))

        wanted = max(1, round(self.held_out * len(samples))) if self.held_out else 0
        count = min(wanted, self.max_held_out, len(samples) - 1)
        # The split ignores `seed`, so that runs with different seeds are scored on the same text.
        order = torch.randperm(len(samples), generator=torch.Generator().manual_seed(0)).tolist()
        self._validation = Samples(samples[index] for index in sorted(order[:count]))
        self._training = Samples(samples[index] for index in sorted(order[count:]))
        sizes = f"{self.source}: {len(self._training):,} sequences to train on, {count:,} held out."
        self.summary = "\n  ".join([sizes, *notes])
        rank_zero_info(self.summary)

    def train_dataloader(self) -> DataLoader[Sample]:
        self.setup()
        # This sampler's order depends on the seed and the epoch alone, so it serves one device as well.
        sampler: DistributedSampler[int] = DistributedSampler(
            self._training,
            num_replicas=self.trainer.world_size if self.trainer else 1,
            rank=self.trainer.global_rank if self.trainer else 0,
            seed=self.seed,
        )
        loader = ResumableLoader(self._training, sampler=sampler, **self._loader_options())
        loader.trainer = self.trainer
        return loader

    def val_dataloader(self) -> DataLoader[Sample]:
        self.setup()
        return DataLoader(self._validation, **self._loader_options())

    def _digest(self) -> str:
        digest = xxhash.xxh3_128()
        for sample in (*self._training, *self._validation):
            digest.update(sample.tokens.numpy().tobytes() + sample.labels.numpy().tobytes())
        return digest.hexdigest()

    def _loader_options(self) -> dict[str, Any]:
        return {
            "batch_size": self.batch_size,
            "num_workers": self.num_workers,
            "collate_fn": collate,
            "worker_init_fn": outlast_sigterm,
            # Without a generator of its own, each pass draws from the global RNG and so shifts dropout.
            "generator": torch.Generator().manual_seed(self.seed),
        }


def _are_names(fields: object) -> bool:
    if not isinstance(fields, list | tuple) or not all(isinstance(name, str) for name in fields):
        return False
    return 0 < len(fields) == len(set(fields))


def _is_encoding(name: str) -> bool:
    try:
        "a".encode(name)
    except (LookupError, UnicodeError):
        return False
    return True
