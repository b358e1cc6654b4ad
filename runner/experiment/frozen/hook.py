"""Keeping the frozen part's output for each row, and serving it to steps and evaluations.

A row's last bits depend on its batch. So all rows are computed before the first is needed, in
batches that depend only on the data, and a run gets the same bits whatever the cache held.
"""

import os
import sys
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import partial
from itertools import chain, islice, product
from pathlib import Path

import numpy as np
import torch
from filelock import Timeout
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset

from runner.common import findings
from runner.common.processes.signals import Interrupted
from runner.common.tensors import rng
from runner.common.tensors.devices import autocast, tensors_in
from runner.common.tensors.digests import short_digest
from runner.common.trees import lookup
from runner.common.types import Batch, ModelOutput, StateDict
from runner.data.cache import Prepared, cached, digest_files, progress_bar
from runner.distributed.ranks import Ranks
from runner.engine.evaluation import evaluating
from runner.engine.hook import Hook
from runner.engine.trainer import Trainer
from runner.engine.trial import keeping_attributes
from runner.errors import StoreError
from runner.experiment.frozen import search
from runner.experiment.frozen.calls import Call, Forward, Reached, intercepting
from runner.experiment.frozen.part import Part, Rows, UnfitError
from runner.experiment.provenance import code
from runner.graph.snapshot import Snapshot, untouched
from runner.loading import Loader
from runner.loading.choose import make_loader
from runner.loading.dataset_state import held_generators
from runner.loading.indexed import IndexedLoader
from runner.store.removal import cache_entries
from runner.tasks import as_result
from runner.tasks.inspection import has_fit_step, validation_model, watch_outputs

MOST_BYTES, MOST_ON_DISK = 4 * 2**30, 16 * 2**30
"""For one split of a run, and for all runs together."""
_KIND, _INDEX_BYTES = "features", 250
_CHANGED = "its weights, mode, hooks or settings have changed"
_BLOCKS = 64
"""The most entries of the cache that a set takes. Each holds open files."""


class Table:
    """A part's output by the digest of each row's inputs. The values are mapped from the cache."""

    def __init__(self, part: Part, model: nn.Module, run: search.Run) -> None:
        self.part, self.model, self.run, self.state = part, model, run, part.state()
        self.name = f"{part.name} {short_digest([self.state[0], part.routes])}"
        self.rows: dict[bytes, tuple[np.ndarray, int]] = {}
        self.size = 0

    def visit(self, batch: Batch, compute: bool) -> list[tuple[bytes, int, list[np.ndarray]]]:
        """Each row's key, the bytes in its output, and that output, or zeros unless `compute`."""
        part, found, left = self.part, [], self.part.calls

        def handle(forward: Forward, call: Call) -> ModelOutput:
            nonlocal left
            rows, left = part.rows_of(call), left - 1
            keys, values = part.keys(call, rows), part.kept.zeros(rows)
            if compute:
                for mine, real in zip(values, tensors_in(part.compute(forward, call)), strict=True):
                    if (mine.shape, mine.dtype) != (real.shape, real.dtype):
                        raise UnfitError("the shape of its output varies")
                    mine.copy_(real)
            for key, pieces in zip(keys, rows.pieces(values, part.kept), strict=True):
                found.append((key, sum(each.nbytes for each in pieces), pieces if compute else []))
            if not left:
                raise Reached
            return part.serve(forward, call, rows, part.kept.zeros(rows))

        with intercepting(part.owner, handle), suppress(Reached), torch.no_grad():
            self.run(batch)
        return found

    def add(self, loader: Loader, batches: int, advance: Callable[[int], None]) -> None:
        """Add the rows of the loader's first batches, computing those that no other run has."""
        step, index = max(4, -(-batches // _BLOCKS)), list[list[tuple[bytes, int]]]()
        for batch, _ in islice(loader.micro_batches(0), batches):
            index.append([(key, size) for key, size, _ in self.visit(batch, compute=False)])
            self.size += (size := sum(size + _INDEX_BYTES for _, size in index[-1]))
            if max(self.size, size * batches // 2) > MOST_BYTES:
                raise UnfitError(f"its output would take more than {MOST_BYTES / 2**30:g} GiB")

        def prepare(start: int) -> Prepared[None]:
            data = bytearray()
            read = zip(index[start : start + step], loader.micro_batches(0, start), strict=False)
            for expected, (batch, _) in read:
                found = self.visit(batch, compute=True)
                if [(key, size) for key, size, _ in found] != expected:
                    raise UnfitError("its inputs are not the same each time")
                data += b"".join(piece.tobytes() for *_, pieces in found for piece in pieces)
                advance(1)
            return {"values": np.frombuffer(data, np.uint8)}, None

        # Runs share the work: each waits for another's block only once it finds no free one.
        starts, setup, blocks = range(0, len(index), step), self._setup(), dict[int, np.ndarray]()
        for wait, start in product((False, True), starts):
            key = {"setup": setup, "rows": index[start : start + step]}
            with suppress(Timeout):
                if start not in blocks:
                    blocks[start] = cached(_KIND, key, partial(prepare, start), wait)[0]["values"]
        for start in starts:
            place = 0
            for row, size in (each for batch in index[start : start + step] for each in batch):
                self.rows.setdefault(row, (blocks[start], place))
                place += size

    def has_changed_unseen(self) -> bool:
        """Whether a word or a helper has changed, which `name` wouldn't show to a resume."""
        now = self.part.state()
        return now[1] != self.state[1] or _words(now) != _words(self.state)

    def _setup(self) -> list[object]:
        """All that the outputs depend on, besides their inputs."""
        part, users = self.part, sorted(code.imported([Path.cwd()]).values())
        modules = {sys.modules[type(each).__module__] for each in (*part.inside, *part.around)}
        files = sorted(filter(None, (getattr(each, "__file__", None) for each in modules)))
        digests = [part.probe, short_digest(self.state), digest_files(map(Path, files)), users]
        return [part.name, *digests, _words(self.state), torch.__version__, torch.get_num_threads()]

    def values(self, call: Call, rows: Rows) -> list[Tensor]:
        """The tensors at the cut, with zeros for padding."""
        keys, values = self.part.keys(call, rows), self.part.kept.zeros(rows)
        for key, pieces in zip(keys, rows.pieces(values, self.part.kept), strict=True):
            if key not in self.rows:
                raise UnfitError("its inputs are not the same each time")
            data, place = self.rows[key]
            for piece in pieces:
                piece[...] = np.ndarray(piece.shape, piece.dtype, data, place)
                place += piece.nbytes
        return values


class CacheFrozen(Hook):
    """Replaces the part's `forward` only during steps and evaluations, so no checkpoint sees it.

    It must come after the user's hooks, which may change the part as a step or evaluation starts.
    """

    def __init__(self, sample: Batch) -> None:
        self._sample = sample
        self._chosen: dict[str, str | None] = {}
        """For `training` and `validation`: the part and a digest of it, or None if none is kept."""
        self._tables: dict[str, Table | None] = {}
        self._installed = ExitStack()
        self._is_dry, self._is_due, self._is_watchful = False, False, True

    def before_dry_run(self) -> None:
        self._is_dry = True

    def on_train_start(self, trainer: Trainer) -> None:
        if trainer.counter.step and not self._chosen:  # The run began without the cache.
            self._chosen = {"training": None, "validation": None}
        optimizers = (each.optimizer for each in trainer.step.optimizers.values())
        names = [type(x).__module__ for x in (trainer.task, *trainer.hooks.values(), *optimizers)]
        names.append(str(lookup(trainer.run.config if trainer.run else {}, "model._target_", "")))
        # runner's own code changes a frozen part only between epochs.
        self._is_watchful = not all(name.startswith(("runner.", "torch.")) for name in names)

    def on_step_start(self, trainer: Trainer) -> None:
        self._install(trainer, "training", trainer.counter.is_first_step_of_epoch)

    def on_evaluation_start(self, trainer: Trainer) -> None:
        self._install(trainer, "validation", is_due=True)

    def around_first_evaluation(self, trainer: Trainer) -> ExitStack:
        self.on_evaluation_start(trainer)
        return self._installed

    def on_step_end(self, trainer: Trainer, metrics: object = None) -> None:
        self._installed.close()

    on_evaluation_end = on_train_end = on_step_end

    def state_dict(self) -> StateDict:
        tables = self._tables.items() if self._is_watchful else ()
        ended = [use for use, table in tables if table and table.has_changed_unseen()]
        return {"chosen": self._chosen | dict.fromkeys(ended)}

    def load_state_dict(self, state: StateDict) -> None:
        self._chosen = dict(state["chosen"])

    def _install(self, trainer: Trainer, use: str, is_due: bool) -> None:
        self._installed.close()
        if use not in self._tables:
            self._tables[use] = self._start(trainer, use)
        if table := self._tables[use]:
            self._is_due = is_due
            serve = partial(self._serve, trainer, use, trainer.counter.step)
            self._installed.enter_context(intercepting(table.part.owner, serve))

    def _serve(
        self, trainer: Trainer, use: str, step: int, forward: Forward, call: Call
    ) -> ModelOutput:
        table = self._tables[use]
        # After the step, it is a hook that calls.
        if table and trainer.counter.step == step and table.model.training == (use == "training"):
            part, is_due, self._is_due = table.part, self._is_due, False
            try:
                if (is_due or self._is_watchful) and part.state() != table.state:
                    raise UnfitError(_CHANGED)
                rows = part.rows_of(call)
                values = table.values(call, rows)
                # It may read what `state` doesn't show, such as a global variable.
                is_tested = is_due and self._is_watchful
                if is_tested and not search.agrees(part, forward, call, rows, values):
                    raise UnfitError("its output has changed")
                return part.serve(forward, call, rows, values)
            except UnfitError as error:
                self._tables[use] = self._chosen[use] = None
                findings.decide(f"From step {step + 1:,}, {use} runs the frozen part: {error}.")
        return forward(*call[0], **call[1])

    def _start(self, trainer: Trainer, use: str) -> Table | None:
        """Choose the part and fill its table. A resume repeats the earlier choice."""
        table = None
        try:
            with suppress(Interrupted), ExitStack() as stack:
                if self._chosen.get(use, "") is not None:
                    table = self._make_table(trainer, use, stack)
        except Exception as error:  # Whatever fails here, the run can do without the cache.
            reason = error if isinstance(error, UnfitError) else f"a test of it failed, {error!r}"
            findings.decide(f"The frozen part is not cached for {use}: {reason}.")
        if use == "training" and (signal := int(trainer.ranks.all_reduce_max(trainer.signal)[0])):
            raise Interrupted(signal)
        self._chosen[use] = table.name if table else None
        if table:
            findings.decide(f"For {use}, the frozen part is computed once: {table.part.name}.")
        return None if self._is_dry else table

    def _make_table(self, trainer: Trainer, use: str, stack: ExitStack) -> Table | None:
        is_training, model = use == "training", trainer.model
        if trainer.step.parts.compile or trainer.ranks.sharded:
            raise UnfitError("the model is compiled or sharded")
        frozen = {name for name, weight in model.named_parameters() if not weight.requires_grad}
        stack.enter_context(rng.fork_rng(0, trainer.device))
        stack.enter_context(keeping_attributes(trainer.task))
        watch_outputs(trainer.task, None)
        sets, sample = list(trainer.validation.sets.values()), self._sample
        if not is_training:
            stack.enter_context(evaluating(model := validation_model(trainer.task, model)))
            for loader in sets:
                stack.enter_context(loader.keeping_position())
            sample = sets[0].sample()[0]
        trained: set[Tensor] = {w for name, w in model.named_parameters() if name not in frozen}
        run = partial(_loss, trainer, model, is_training)
        # The tests change `trained`, which an averaged model has as frozen weights.
        restoring = partial(untouched, model, sample, large_frozen=model is not trainer.model)

        with restoring():
            if not (parts := search.candidates(model, trained, run, sample)):
                return None
            sets = [_in_fixed_order(trainer, stack)] if is_training else sets
            if trainer.ranks.size > 1 and not all(isinstance(s, IndexedLoader) for s in sets):
                raise UnfitError("the data can't be read by row")
            first = next(sets[0].micro_batches(0))[0]
            part = search.first_fit(parts, trained, run, first)
        table = Table(part, model, run)
        if self._chosen.get(use, table.name) != table.name:
            raise UnfitError(_CHANGED)
        with restoring():
            later = next(sets[0].micro_batches(1))[0] if is_training else first
            if table.visit(first, compute=False) != table.visit(later, compute=False):
                raise UnfitError("its inputs vary, as with random augmentation")
            limit = None if is_training else getattr(trainer.hooks.get("evaluate"), "batches", None)
            _fill(table, [] if self._is_dry else sets, limit)
        return table


def _words(state: tuple[list[object], list[object]]) -> list[str]:
    """The names of a part's layers, functions and modes, but no path: it may lead into a run."""
    return [each for each in chain(*state) if isinstance(each, str) and os.sep not in each]


def _loss(trainer: Trainer, model: nn.Module, is_training: bool, batch: Batch) -> Tensor:
    if is_training and trainer.signal:  # An evaluation is finished first, as always.
        raise Interrupted(trainer.signal)
    task = trainer.task
    with autocast(trainer.precision, trainer.device):
        if is_training and not (has_fit_step(task) or hasattr(task, "make_step")):
            return as_result(task.fit_batch(model, batch), 1).loss
        return as_result(task.evaluate_batch(model, batch), 1).loss


def _in_fixed_order(trainer: Trainer, stack: ExitStack) -> Loader:
    """The training rows in batches that no seed and no number of processes changes."""
    loader, counter, task = trainer.train_data, trainer.counter, trainer.task
    data, options, source = getattr(loader, "dataset", None), loader.options, loader.source
    if task.mixup or task.cutmix:
        raise UnfitError("mixup and CutMix change its inputs")
    if isinstance(source, DataLoader) and source.batch_sampler is not None:
        data, options = source.dataset, replace(options, collate=source.collate_fn)
    if data is None or isinstance(data, IterableDataset):
        raise UnfitError("the data can't be read by row")
    if not counter.step and (counter.total_steps or 0) * trainer.accumulate < (loader.batches or 0):
        raise UnfitError("the run is shorter than an epoch")
    stack.enter_context(Snapshot()).keep(*held_generators(data))
    if set_epoch := getattr(data, "set_epoch", None):
        stack.callback(set_epoch, counter.epoch)
    size = min(32, max(2, options.batch_size))
    options = replace(options, batch_size=size, shuffle=False, drop_last=False, ranks=Ranks())
    fixed = stack.enter_context(closing(make_loader(data, options, of_samples=True)))
    stack.enter_context(fixed.keeping_position())
    return fixed


def _fill(table: Table, sets: list[Loader], limit: int | None) -> None:
    for loader in sets:
        if not (batches := min(filter(None, (limit, loader.batches)), default=0)):
            raise UnfitError("the data is a stream")
        with progress_bar("Computing the frozen part", batches) as advance:
            table.add(loader, batches, advance)
    total = 0
    with suppress(OSError, StoreError):  # Another run may be removing entries too.
        entries = (each for each in cache_entries() if each.kind == _KIND)
        for entry in sorted(entries, key=lambda each: -each.path.stat().st_mtime):
            if (total := total + entry.size) > MOST_ON_DISK:
                entry.remove_unless_used()
