"""Saving checkpoints and the last and best weights, and scoring the test split with the best."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from torch import Tensor, nn

from runner.common.files.atomic import sync, writing
from runner.common.status import Status
from runner.common.tensors.torch_compat import versioned
from runner.common.types import StateDict
from runner.data.array_data import ArrayData
from runner.data.mapped import MappedFile, files_held_by
from runner.distributed.ranks import Ranks
from runner.engine import state
from runner.engine.attributes import packed
from runner.engine.held import refuse_unsaved
from runner.engine.hook import Hook, Schedule, Stage
from runner.engine.trainer import Trainer
from runner.errors import NonFiniteError, StoreError
from runner.loading import Loader
from runner.store import checkpoints
from runner.store.background import BackgroundWriter
from runner.store.records import KeptWeights, Result
from runner.store.run_folder import RunFolder, remove
from runner.store.snapshot import (
    HostState,
    SharedCopies,
    Snapshot,
    SpillFile,
    is_large,
    is_shard,
    loaded,
    odd_entries,
    spill,
)
from runner.store.weights import OF_TASK, Ranking, is_finite, pruned_like, write_weights
from runner.tasks.inspection import validation_model


class Checkpoint(Hook):
    """Copies the state in the loop, and checks and writes it in the background.

    Whatever the schedule, the final weights are saved, and a signal causes a checkpoint.
    A large model has one copy in memory at a time, and its best weights wait on disk.

    Args:
        folder: Gets `checkpoints/` and `weights/`.
        schedule: When to save. The default is after every epoch.
        keep: How many checkpoints to keep, or None for all.
        extra: Values to store beside the trainer's state.
        after_saving: Called at each checkpoint. What it returns is called once that is on disk.
        best: Above 1, this many of the best weights are kept, as `weights/best-<step>`.
    """

    schedule = Schedule(1, "epoch")
    stage = Stage.CHECKPOINT
    due_at_end = True

    def __init__(
        self,
        folder: str | Path,
        schedule: Schedule | None = None,
        keep: int | None = 2,
        extra: Mapping[str, object] | None = None,
        after_saving: Callable[[Trainer], Callable[[], None]] | None = None,
        best: int = 1,
    ) -> None:
        super().__init__(schedule)
        self.folder, self.keep = RunFolder(folder), keep
        self.extra, self.after_saving = dict(extra or {}), after_saving
        self.best: HostState | None = None
        """The weights of the best evaluation so far."""
        self._best_changes: StateDict = {}
        self._ranking = Ranking(self.folder.weights("best").parent, best)
        self._best_is_current: Callable[[], bool] = lambda: False
        self._writer = BackgroundWriter()
        self._saved_at: int | None = None
        self._ranks, self._is_main = Ranks(), True
        self._is_large = False
        self._copy = SharedCopies()
        self._copied_at: int | None = None
        self._non_finite_buffers: set[str] = set()
        self._mapped: list[MappedFile] = []

    def add_to_result(self, result: Result) -> None:
        kept: list[KeptWeights] = [
            {"step": step, "value": value, "file": f"weights/best-{step:08d}.safetensors"}
            for value, step in self._ranking.entries
        ]
        if kept:
            result.setdefault("best_weights", kept)

    def latest(self, ranks: Ranks | None = None) -> state.TrainerState | None:
        """The newest whole checkpoint, for `Trainer.fit(resume=...)`."""
        return latest_checkpoint(self.folder, ranks or Ranks())

    def on_train_start(self, trainer: Trainer) -> None:
        self._writer, self._saved_at = BackgroundWriter(), None
        self._first_step = trainer.counter.next_step
        self._ranks, self._is_main = trainer.ranks, trainer.ranks.is_main
        self._mapped = _mapped_files(trainer)
        self._best_is_current = lambda: (
            trainer.monitor.best_step == trainer.counter.step and not _weights_to_keep(trainer)
        )
        # A mask of -inf, or an observer that has seen nothing yet, is no sign of divergence.
        buffers = dict(trainer.model.named_buffers())
        self._non_finite_buffers = {name for name, value in buffers.items() if not is_finite(value)}
        if not trainer.ranks.sharded:  # What can't be stored should fail now, not after an epoch.
            Snapshot.of({"model": odd_entries(trainer.model.state_dict())})
        self.folder.path.mkdir(parents=True, exist_ok=True)
        self._is_large, self._copied_at = is_large(trainer.model.state_dict()), None
        if trainer.monitor.best_step is None:
            self.best, self._ranking.entries = None, []
        elif self.best is None:
            self.best = self.copy_weights(trainer)
        # Rewrite the best weights: the file may be from a step after the resumed checkpoint.
        if self.best is not None:
            self._keep_best(trainer, HostState(loaded(self.best)), trainer.monitor.best_step or 0)
        elif self._is_main:
            remove(self.folder.weights("best"))
        self._ranking.checkpointed()
        self._remove_unranked()

    def on_evaluation_end(self, trainer: Trainer, metrics: dict[str, float]) -> None:
        if trainer.monitor.step == trainer.counter.step:
            self.after_recorded_monitor(trainer)

    def after_recorded_monitor(self, trainer: Trainer) -> None:
        monitor, step = trainer.monitor, trainer.counter.step
        is_ranked = self._ranking.add(monitor.value, step, monitor.direction)
        if not (monitor.improved or is_ranked):
            return
        self._wait_for_copies("best", step)
        weights = self.copy_weights(trainer)
        if is_ranked:
            self._write_weights(trainer, f"best-{step:08d}", weights, step)
            self._remove_unranked()
        if monitor.improved:
            self._best_changes = trainer.held.attributes.changed()
            self._keep_best(trainer, weights, step)

    def _keep_best(self, trainer: Trainer, weights: HostState, step: int) -> None:
        self.best = weights
        self._write_weights(trainer, "best", weights, step)
        if self._is_main and self._is_large:
            self._writer.submit("best", partial(spill, weights, self.folder.path))

    def _wait_for_copies(self, kind: str, step: int) -> None:
        """Wait for earlier writes, to bound memory. Copies made at one step share their memory."""
        self._writer.wait(None if self._is_large and self._copied_at != step else kind)
        self._copied_at = step

    def _remove_unranked(self) -> None:
        if self._is_main:
            needed = self._ranking.needed()
            self._writer.submit("best", partial(self._ranking.remove_others, needed))

    def on_step_end(self, trainer: Trainer) -> None:
        self._writer.check()
        self._check_data()
        if trainer.counter.step == self._first_step and self.is_scheduled:  # Stop now, if at all.
            trainer.held.check()

    @property
    def is_scheduled(self) -> bool:
        return self.schedule is not None and self.schedule.unit != "never"

    def _check_data(self) -> None:
        """Fail before saving weights that were trained on a file which has changed."""
        for file in self._mapped:
            file.check()

    def on_due(self, trainer: Trainer) -> None:
        self._check_data()
        step = self._saved_at = trainer.counter.step
        self._wait_for_copies("checkpoint", step)
        captured: StateDict = {**state.capture(trainer), **self.extra}
        ranks = trainer.ranks
        # A last checkpoint is worth writing anyway, for its weights. A resume from it is refused.
        if not (trainer.ending or trainer.status is not Status.RUNNING):
            refuse_unsaved(captured["processes"])
        if not (self._is_main or ranks.sharded):
            return
        snapshot = Snapshot.of(captured, self._copy)
        has_modes = any(each.has_modes for each in trainer.step.optimizers.values())
        differs = trainer.task.val_model is not None or ranks.sharded or has_modes
        differs = differs or bool(_weights_to_keep(trainer))
        differs = differs or bool(odd_entries(captured["model"]) or _task_parameters(trainer))
        of_model = _tensors_under(snapshot, "model/")
        last = self._unsharded(self.copy_weights(trainer)) if differs else of_model
        optimizers = [f"step/optimizers/{name}/optimizer/" for name in trainer.step.optimizers]
        conventions = {**trainer.task.conventions, **packed(trainer.held.attributes.changed())}
        afterwards = self.after_saving(trainer) if self.after_saving else None

        def write() -> None:
            self._require_finite(of_model, step)
            for prefix in optimizers:
                self._require_finite(_tensors_under(snapshot, prefix), step)
            folder, gather = self.folder.checkpoints, ranks.gather_in_background
            if ranks.sharded:
                checkpoints.write_shards(folder, step, snapshot, ranks.rank, gather)
            if not self._is_main:
                return
            if self.folder.metrics.exists():
                sync(self.folder.metrics)  # The checkpoint records this file's length.
            checkpoints.write(folder, step, snapshot, self.keep)
            path = self.folder.weights("last")
            self._rewrite("last", partial(write_weights, path, last, step, False, conventions))
            if afterwards is not None:
                self._rewrite("progress", afterwards)

        self._writer.submit("checkpoint", write)
        self._ranking.checkpointed()
        self._remove_unranked()

    def snapshot(self, trainer: Trainer) -> Snapshot | None:
        """The state, for the main process. All processes call this."""
        self._check_data()
        self.wait()
        captured = {**state.capture(trainer), **self.extra}
        return Snapshot.of(captured, self._copy) if self._is_main else None

    def wait(self) -> None:
        """Wait until the checkpoints so far are written."""
        self._writer.wait()

    def before_pause(self, trainer: Trainer) -> None:
        """Save before any `on_train_end`, as a resume must not restore what that tears down."""
        if self._saved_at != trainer.counter.step:
            self.on_due(trainer)

    def on_train_end(self, trainer: Trainer) -> None:
        step = trainer.counter.step
        try:
            # After an exception the state may be from the middle of a step.
            if trainer.between_steps:
                if self._saved_at != step or _weights_to_keep(trainer):
                    self._wait_for_copies("last", step)
                    self._write_weights(trainer, "last", self.copy_weights(trainer), step)
                if trainer.status.is_done:
                    self._ranking.checkpointed()
                    self._remove_unranked()
                self._writer.submit("sync", self._sync_weights)
                self._writer.wait()
        finally:
            self._writer.close()
        if trainer.status is Status.FAILED:
            self._writer.check()  # A failed write came first, whichever thread noticed sooner.

    def copy_weights(self, trainer: Trainer) -> HostState:
        """A copy of the weights that are evaluated. Under FSDP, it is of this process's shards."""
        model = validation_model(trainer.task, trainer.model)
        with trainer.step.evaluation_weights():
            weights = (_weights_to_keep(trainer) or model.state_dict)()
            return HostState.of({**weights, **_task_parameters(trainer)}, self._copy)

    @contextmanager
    def best_in_place(self, trainer: Trainer) -> Iterator[nn.Module]:
        """The evaluated model with the best weights in it, or with the last if there are none."""
        model = validation_model(trainer.task, trainer.model)
        with trainer.step.evaluation_weights():
            if self.best is None or self._best_is_current():
                yield model
                return
            if self._is_large:
                self._writer.wait()
            last = self.copy_weights(trainer)
            if self._is_main and self._is_large:
                spill(last, self.folder.path)
            try:
                _load_weights(model, self.best, trainer)
                with trainer.held.attributes.as_they_were(self._best_changes):
                    yield model
            finally:
                _load_weights(model, last, trainer)

    def _write_weights(self, trainer: Trainer, which: str, weights: StateDict, step: int) -> None:
        self._check_data()
        changed = self._best_changes if which == "best" else trainer.held.attributes.changed()
        conventions = {**trainer.task.conventions, **packed(changed)}
        weights = self._unsharded(weights)
        durable = which not in ("best", "last")  # A checkpoint can restore those two.

        def write() -> None:
            self._require_finite(weights, step)
            write_weights(self.folder.weights(which), weights, step, durable, conventions)

        if self._is_main:
            job = write if durable else partial(self._rewrite, which, write)
            self._writer.submit(which.partition("-")[0], job)

    def _rewrite(self, file: str, write: Callable[[], None]) -> None:
        if self._is_large or self._ranks.sharded:  # A write that waits would hold another copy.
            write()
        else:
            self._writer.rewrite(file, write)

    def _unsharded(self, weights: StateDict) -> StateDict:
        """Whole weights for the first process. Shards are joined one by one, and wait on disk."""
        if not self._ranks.sharded:
            return weights
        whole, file = dict(weights), SpillFile(self.folder.path)
        for name in (name for name, value in weights.items() if is_shard(value)):
            tensor = self._ranks.full_tensor(weights[name])
            if self._is_main:  # A non-finite tensor stays in memory, for the writer to refuse.
                whole[name] = file.add(tensor) if is_finite(tensor) else tensor.cpu()
        return whole

    def _sync_weights(self) -> None:
        self._writer.catch_up()
        for path in self.folder.weights("last").parent.glob("[!.]*") if self._is_main else ():
            with writing(path):
                sync(path)

    def _require_finite(self, tensors: StateDict, step: int) -> None:
        for name, tensor in tensors.items():
            if name not in self._non_finite_buffers and not is_finite(tensor):
                raise NonFiniteError(
                    f"By step {step}, '{name}' holds NaN or infinity, so it was not saved.\n"
                    "Try a lower optimizer.lr or trainer.clip_norm=1."
                )

    def state_dict(self) -> StateDict:
        # Best weights from this very step are in the checkpoint already.
        best = None if self._best_is_current() else self.best
        return {
            "best": best,
            "ranking": [*self._ranking.entries],
            "settings": self._best_changes,
        }

    def load_state_dict(self, state: StateDict) -> None:
        self.best = None if state["best"] is None else HostState(state["best"])
        self._best_changes = state.get("settings", {})
        self._ranking.load(state.get("ranking", []))


class FinalTest(Hook):
    """Scores the test split when training is done, with the best weights, or else the last."""

    stage = Stage.EVALUATE

    def __init__(
        self,
        loaders: Callable[[], Mapping[str, Loader]],
        saver: Checkpoint,
        batches: int | None = None,
    ) -> None:
        self.loaders, self.saver, self.batches = loaders, saver, batches

    def on_train_end(self, trainer: Trainer) -> None:
        if not (trainer.status.is_done and (loaders := self.loaders())):
            return
        with ExitStack() as stack, self.saver.best_in_place(trainer):
            for loader in loaders.values():
                stack.callback(loader.close)
            found = trainer.score(loaders, self.batches)
        trainer.record(found.metrics)
        for name, artefact in found.artefacts.items():
            trainer.publish(name, artefact)
        trainer.flush()


def latest_checkpoint(folder: RunFolder, ranks: Ranks) -> state.TrainerState | None:
    """The newest checkpoint that is whole. The first process chooses it for all."""
    found = None
    if ranks.is_main:
        stored = checkpoints.read_latest(folder.checkpoints, ranks.empty_shard)
        found = None if stored is None else state.upgraded(stored)
    ranks.barrier()
    step = ranks.gather(None if found is None else found["counter"]["step"])[0]
    if ranks.is_main:
        return found
    not_shared = StoreError(
        f"Process {ranks.rank} can't read {folder.path}. "
        "Put run.dir on storage that all the machines share, under the same path."
    )
    if not folder.path.is_dir():
        raise not_shared
    if step is None:
        return None
    try:
        path = checkpoints.path_for(folder.checkpoints, step)
        return state.upgraded(checkpoints.read(path, ranks.empty_shard, check_shards=False).state())
    except checkpoints.DamagedError:
        raise not_shared from None


def _mapped_files(trainer: Trainer) -> list[MappedFile]:
    """The files that the user's data sets have mapped. An `ArrayData` checks its own."""
    loaders = (trainer.train_data, trainer.val_data)
    held = [getattr(loader, name, None) for loader in loaders for name in ("dataset", "source")]
    return files_held_by(each for each in held if not isinstance(each, ArrayData))


def _task_parameters(trainer: Trainer) -> dict[str, Tensor]:
    """The task's parameters that are being trained. A held-out loss depends on them."""
    if not (own := trainer.step.of_task):
        return {}
    trained = {weight for each in trainer.step.optimizers.values() for weight in each.parameters()}
    return {OF_TASK + name: weight.detach() for name, weight in own.items() if weight in trained}


def _load_weights(model: nn.Module, weights: StateDict, trainer: Trainer) -> None:
    """Load `weights`. Extra state is copied first, since a module may keep it and change it."""
    present, weights = model.state_dict(), loaded(weights)
    for name, weight in _task_parameters(trainer).items():
        weight.copy_(weights.get(name, weight))
    weights = {name: value for name, value in weights.items() if not name.startswith(OF_TASK)}
    weights = pruned_like(weights, present)
    state = present | weights | Snapshot.of(odd_entries(weights)).state()
    model.load_state_dict(versioned(state, present))


def _weights_to_keep(trainer: Trainer) -> Callable[[], StateDict] | None:
    return getattr(trainer.task, "weights_to_keep", None)


def _tensors_under(snapshot: Snapshot, prefix: str) -> dict[str, Tensor]:
    tensors = snapshot.tensors.items()
    return {name.removeprefix(prefix): value for name, value in tensors if name.startswith(prefix)}
