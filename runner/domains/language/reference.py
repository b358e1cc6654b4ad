"""The log-probabilities that the model gave each pair of answers before it was trained.

They are computed ahead of the steps that need them, and saved in checkpoints. For rows that come
later, such as another file's, the initial weights are loaded into the model itself for a while.
"""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from itertools import chain, islice, zip_longest
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Protocol

import numpy as np
import torch
from torch import Tensor, nn

from runner.common.processes.signals import Interrupted
from runner.common.tensors import rng
from runner.common.tensors.devices import autocast
from runner.common.tensors.digests import short_digest
from runner.common.types import Batch, ModelOutput, StateDict
from runner.data.cache import Prepared, cached, progress_bar
from runner.engine.evaluation import evaluating
from runner.engine.hook import Hook, Stage
from runner.engine.hook_set import Evaluate
from runner.engine.passes import in_halves
from runner.engine.trainer import Trainer
from runner.errors import ConfigError, DataError, StoreError
from runner.experiment.assembly.warm_start import load_weights
from runner.loading import Loader
from runner.store.run_folder import RunFolder
from runner.store.snapshot import spill
from runner.store.weights import write_weights

_BLOCK = 128
"""The batches in an entry of the cache. A run that is stopped loses at most one block's work."""
Scored = tuple[np.ndarray, np.ndarray]
"""The keys of some pairs, and their log-probabilities, shaped (pairs, 2)."""


class ScoresPairs(Protocol):
    def score_answers(self, model: nn.Module, batch: Batch) -> tuple[Tensor, ModelOutput]: ...


class Reference(Hook):
    """Holds the log-probabilities by each pair's tokens, so they suit any order and any file."""

    stage = Stage.CHECKPOINT  # Last, since other hooks may change the model as training starts.

    def __init__(self, task: ScoresPairs) -> None:
        self.task = task
        self.weights: Path | None = None
        """The file of the initial weights. None until training starts."""
        self._keys, self._values = np.empty(0, np.int64), np.empty((0, 2), np.float32)
        self._budget = ""
        """The budget whose training rows are all known."""
        self._most_steps: int | None = None
        self._starting: Trainer | None = None
        """The trainer, while its `on_train_start` lasts."""

    def use_folder(self, folder: Path) -> None:
        self.weights = RunFolder(folder).weights("initial")

    def before_dry_run(self) -> None:
        self._most_steps = 2

    def of(self, batch: Batch) -> Tensor:
        """The batch's log-probabilities, shaped (pairs, 2)."""
        if (places := self._places(_keys_of(batch))) is None:
            raise DataError(
                "A batch has a pair that the data didn't give when the reference scored it. "
                "task=preference needs data that gives the same pairs each time it is read."
            )
        return torch.from_numpy(self._values[places]).to(batch["labels"].device)

    def on_train_start(self, trainer: Trainer) -> None:
        if trainer.ranks.sharded:
            raise ConfigError(
                "task=preference can't keep its reference under trainer.strategy=fsdp. Use ddp, "
                "and to save memory, model.lora or trainer.recompute."
            )
        if trainer.run is not None:
            self.use_folder(trainer.run.folder)
        elif self.weights is None:
            self._scratch = TemporaryDirectory(prefix="runner-reference-")
            self.use_folder(Path(self._scratch.name))
        assert self.weights is not None
        if not trainer.counter.step:
            self._keys, self._values, self._budget = self._keys[:0], self._values[:0], ""
            if trainer.ranks.is_main or trainer.run is None:
                _save(trainer.model, self.weights)
        budget = f"{trainer.counter.total_steps} steps, {trainer.counter.total_epochs} epochs"
        if budget != self._budget:
            self._starting = trainer
            try:
                self._score_ahead(trainer)
            finally:
                self._starting = None
            self._budget = budget

    def _score_ahead(self, trainer: Trainer) -> None:
        """Score the rows that the rest of the budget will read, in the batches that it will use.

        A pair's last bits depend on its batch, so this gives a longer budget the same ones.
        """
        counter, loader = trainer.counter, trainer.train_data
        steps = self._most_steps or counter.total_steps
        left = None if steps is None else (steps - counter.step) * trainer.accumulate
        epochs = counter.total_epochs if loader.options.drop_last else None
        for epoch in range(counter.epoch, epochs or counter.epoch + 1):
            start = counter.step_in_epoch * trainer.accumulate if epoch == counter.epoch else 0
            self.score(trainer.model, loader, trainer.precision, left, epoch, start)
            if left is not None and loader.batches is not None:
                left = max(0, left - (loader.batches - start))
        for hook in trainer.hooks.values():
            if isinstance(hook, Evaluate) and hook.schedule and hook.schedule.unit != "never":
                for each in trainer.validation.sets.values():
                    self.score(trainer.model, each, trainer.precision, hook.batches)

    def score(
        self,
        model: nn.Module,
        loader: Loader,
        precision: str,
        limit: int | None,
        epoch: int = 0,
        start: int = 0,
    ) -> None:
        """Score the unknown pairs in up to `limit` batches. Every process must call this."""
        ranks, device, trainer = loader.options.ranks, loader.options.device, self._starting
        found: list[Scored] = []
        most = trainer.step.held_out_passes.rows if trainer else None
        with ExitStack() as stack, suppress(Interrupted) if trainer else nullcontext():
            stack.enter_context(loader.keeping_position())
            stack.enter_context(rng.fork_rng(0, device))
            batches = (batch for batch, _ in islice(loader.micro_batches(epoch, start), limit))
            unknown = (each for each in batches if self._places(_keys_of(each)) is None)
            blocks = iter(lambda: list(islice(unknown, _BLOCK)), [])
            if first := next(blocks, None):
                if trainer is None or trainer.counter.step:
                    stack.enter_context(self._initial_weights_in(model))
                stack.enter_context(evaluating(model))
                total = min(filter(None, (limit, loader.batches)), default=None)
                advance = stack.enter_context(progress_bar("Scoring with the reference", total))
                setup = [short_digest(model.state_dict(), objects=True), device.type, precision]
                setup += [torch.__version__, str(torch.get_num_threads())]

                def compute(batch: Batch) -> np.ndarray:
                    if trainer and trainer.signal:
                        raise Interrupted(trainer.signal)
                    with autocast(precision, device):
                        parts = in_halves(partial(self.task.score_answers, model), batch, most)
                        values = torch.cat([each for each, _ in parts])
                    advance(1)
                    return values.float().numpy(force=True)

                for block in chain([first], blocks):
                    found += _through_cache(block, compute, setup)
        if trainer and (signal := int(ranks.all_reduce_max(trainer.signal)[0])):
            raise Interrupted(signal)
        self._add([each for step in zip_longest(*ranks.gather(found)) for each in step if each])

    def _places(self, keys: np.ndarray) -> np.ndarray | None:
        """Where these pairs are in the table, or None if any is unknown."""
        places = self._keys.searchsorted(keys)
        is_known = places.max() < len(self._keys) and np.array_equal(self._keys[places], keys)
        return places if is_known else None

    def _add(self, found: list[Scored]) -> None:
        """Add to the table. A pair that was scored twice keeps its first values."""
        if found:
            keys, values = map(np.concatenate, zip((self._keys, self._values), *found, strict=True))
            self._keys, firsts = np.unique(keys, return_index=True)
            self._values = values[firsts]

    @contextmanager
    def _initial_weights_in(self, model: nn.Module) -> Iterator[None]:
        """Give the model its initial weights. Its own wait on disk, so they take no memory."""
        if self.weights is None or not self.weights.is_file():
            raise StoreError(
                f"These pairs need the weights that training began with, but {self.weights} is "
                "gone. Put it back."
            )
        with TemporaryDirectory(prefix="runner-weights-") as scratch:
            _save(model, trained := Path(scratch, "trained.safetensors"))
            try:
                load_weights(model, self.weights, lazily=True)
                yield
            finally:
                load_weights(model, trained, lazily=True)

    def state_dict(self) -> StateDict:
        keys, values = map(torch.from_numpy, (self._keys, self._values))
        return {"keys": keys, "values": values, "budget": self._budget}

    def load_state_dict(self, state: StateDict) -> None:
        self._keys, self._values = state["keys"].numpy(), state["values"].numpy()
        self._budget = state["budget"]


def _keys_of(batch: Batch) -> np.ndarray:
    """A hash of each pair's tokens and labels, whatever its padding."""
    tokens = torch.stack([batch["input_ids"], batch["labels"]], -1).numpy(force=True)
    real = batch["attention_mask"].numpy(force=True) != 0
    digests = (
        hashlib.blake2b(pair[mask].tobytes() + mask.sum(1).tobytes(), digest_size=8).digest()
        for pair, mask in zip(tokens, real, strict=True)
    )
    return np.frombuffer(b"".join(digests), "<i8")


def _through_cache(
    block: list[Batch], compute: Callable[[Batch], np.ndarray], setup: list[str]
) -> list[Scored]:
    """Score the batches, unless another run has, such as a trial of the same sweep.

    The weights don't tell a model's code and settings. So the longest batch is always scored, and
    its values are a part of the key.
    """
    keys = list(map(_keys_of, block))
    longest = max(block, key=lambda batch: batch["labels"].shape[-1])
    probe = compute(longest)

    def prepare() -> Prepared[None]:
        values = [probe if batch is longest else compute(batch) for batch in block]
        return {"values": np.concatenate(values)}, None

    key = {"setup": setup, "pairs": short_digest(keys), "probe": short_digest(probe)}
    values = np.array(cached("reference", key, prepare)[0]["values"])
    return list(zip(keys, np.split(values, np.cumsum(list(map(len, keys)))[:-1]), strict=True))


def _save(model: nn.Module, path: Path) -> None:
    weights = dict(model.state_dict())
    path.parent.mkdir(exist_ok=True)
    spill(weights, path.parent)  # One tensor at a time leaves the device.
    write_weights(path, weights, step=0, durable=True)
