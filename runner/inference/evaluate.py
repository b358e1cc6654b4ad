"""runner eval: a run's weights, scored on one of its splits or on other data."""

import hashlib
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from torch.utils.data import Dataset

from runner.common import findings
from runner.common.artefacts import with_labels
from runner.common.files.json_files import strict
from runner.common.files.paths import matches
from runner.common.status import Direction, Status
from runner.common.types import Batch, Data, Sample
from runner.common.words import argument, first_few
from runner.config import Config
from runner.config.imports import locate
from runner.data.adapters import adapter_for, is_map_style
from runner.data.cache import digest_files
from runner.data.splits import Splits, named_sets
from runner.data.targets import Targets
from runner.data.trained_rows import TrainedRows
from runner.display.artefacts import render_artefact
from runner.display.board import settings_table
from runner.display.output import Output
from runner.display.text import number, short_path
from runner.distributed.ranks import Ranks
from runner.engine import evaluation
from runner.engine.evaluation import Scores
from runner.engine.passes import Passes
from runner.errors import ConfigError, DataError, UserError, warn
from runner.experiment.assembly.data import BuiltData, build_data, make_loaders, read_data
from runner.experiment.assembly.training import build_evaluators, check_arguments
from runner.experiment.assembly.warm_start import WarmStart
from runner.experiment.provenance import same_data
from runner.experiment.provenance.fingerprint import fingerprint, late_test_digest
from runner.inference.averaging import answering_together, load_members, refusal, weights_title
from runner.inference.load import Trained, checked_threshold, choose_weights
from runner.inference.reopen import Reopened
from runner.store.bucket import fetch_input, fetch_tensors
from runner.store.metrics import read_rows
from runner.store.records import Best, Metrics, Result
from runner.store.scores import SavedScores, check_name, save_scores, weights_id
from runner.tasks import batches
from runner.tasks.batches import TARGET_KEYS, target_of
from runner.tasks.inspection import can_evaluate, has_class_ids
from runner.tasks.losses import ignored_label

_FILE_KEYS = {"path": None, "val_path": "val", "test_path": "test"}
_RESTATED_KEYS = ("target", "weight")
"""Giving these keys their stored values again, as `data=table` requires, is no change."""
_COMPARABLE_KEYS = ("evaluators", "data", "loader.workers")
"""Overrides of these keys leave the metrics comparable with those that the run logged."""


@dataclass
class EvalData:
    split: str
    data: Data
    title: str
    is_own: bool = False
    """Whether the run was scored on these very rows."""
    digest: Callable[[], str] | None = None
    """For other data than the run's, gives a digest that is the same for any run."""


def evaluate(
    opened: Reopened,
    output: Output,
    split: str | None,
    threshold: float | None = None,
    save: str | None = None,
    brief: bool = False,
) -> Result:
    """With `save`, the metrics are stored under that name. With `brief`, no table is shown."""
    check_split(split)
    folder = opened.run.folder
    if save is not None:
        check_name(save, known.metrics if (known := opened.run.result()) else ())
        if opened.folds:
            raise refusal(opened, "--save stores values in a run. To score each trial, add --all.")
        fetch_tensors(folder.weights(choose_weights(opened.run, opened.weights)[0]))
    # Read before loading: if a live run replaces its weights meanwhile, the values go unused.
    identities = {which: weights_id(folder.path, which) for which in ("best", "last")}
    if threshold is not None:
        if not (keys := list(opened.evaluator_thresholds)):
            raise ConfigError("--threshold would have no effect: none of the evaluators takes one.")
        config = opened.config.changed(dict.fromkeys(keys, checked_threshold(threshold)))
        opened = replace(opened, config=config, overridden=[*opened.overridden, *keys])
    members = load_members(opened, scoring=True)
    trained = members[0]
    if not can_evaluate(trained.task):
        raise ConfigError(
            f"{type(trained.task).__name__} has a fit_step but no evaluate_batch, so there is "
            "nothing to score. Add that method."
        )
    config = trained.config
    check_arguments(config, ("evaluators",))
    scores = Scores(build_evaluators(config), ignored_label(trained.task), trained.classes)
    for_each = choose_for_each(members, split)
    scored = for_each[0]
    held_out = Splits(None, **{scored.split: scored.data})
    loaders = make_loaders(held_out, config, trained.device, Ranks())
    loader, precision = next(iter(loaders.values())), config.settings.trainer.precision
    try:
        with answering_together(members, [each.data for each in for_each]):
            # The other folds read whole batches, in step with this one.
            size = config.settings.trainer.micro_batch if len(members) == 1 else sys.maxsize
            how = precision, None, Passes(size, "evaluation")
            found = evaluation.evaluate(trained.model, trained.task, loaders, scores, *how)
    except RuntimeError:
        _refuse_other_shape(loader.sample()[0], trained)
        raise
    finally:
        for each in loaders.values():
            each.close()
    metrics: Metrics = strict({**found.metrics})
    logged = list(read_rows(folder.metrics))
    result = _result(members, metrics, logged)
    if save is not None:
        values = {name.partition("/")[2]: value for name, value in metrics.items()}
        saved = SavedScores(
            metrics=values,
            directions={name: _direction(name, scores, trained) for name in values},
            weights=trained.weights,
            step=trained.step,
            weights_id=identities[trained.weights],
            data=output.hide(scored.title),
            data_id=scored.digest() if scored.digest else scored.split,
        )
        save_scores(folder.path, save, saved)
        result.metrics = {f"{save}/{name}": value for name, value in values.items()}
    trained.show_notes(output)
    if brief:
        return result
    for name, artefact in found.artefacts.items():
        output.show(render_artefact(name, with_labels(artefact, trained.classes)))
    shown = short_path(folder.path.parent) if members[1:] else folder.shown
    rows = {"run": shown, "weights": weights_title(members)}
    count = sum(each.rows or 0 for each in loaders.values())
    rows["data"] = scored.title + (f", {count:,} rows" if count else "")
    rows |= trained.decision_rows(threshold)
    rows |= {name: number(value) for name, value in result.metrics.items()}
    output.show(settings_table("Evaluation", rows))
    if (
        scored.is_own
        and not members[1:]
        and (note := _against_log(trained, scored, metrics, logged))
    ):
        output.note(note)
    return result


def _against_log(
    trained: Trained, scored: EvalData, metrics: Metrics, logged: Sequence[Metrics]
) -> str | None:
    """A note on how the values of one of the run's own splits agree with those that it logged."""
    stored, overridden = trained.run.config.settings, trained.opened.overridden
    limit = stored.hooks.evaluate and stored.hooks.evaluate.batches
    is_cut = scored.split == "val" and (limit or stored.trainer.overfit_batches)
    if is_cut or getattr(stored.trainer, f"limit_{scored.split}_batches", None):
        verb = "validated" if scored.split == "val" else "was scored"
        return f"The run {verb} on only a few batches, so it logged other values."
    if not all(key.startswith(_COMPARABLE_KEYS) for key in overridden):
        return None
    loss = f"{scored.split}/loss"  # Under another evaluator, a name may mean something else.
    compared = {name: value for name, value in metrics.items() if name == loss or not overridden}
    return _compare(compared, _logged_for(trained, scored, logged), trained)


def _result(members: Sequence[Trained], metrics: Metrics, logged: Sequence[Metrics]) -> Result:
    trained = members[0]
    result = Result.empty(str(trained.run.folder.path), Status.FINISHED)
    epochs = [int(row["epoch"] or 0) for row in logged if row["step"] == trained.step]
    counter = trained.task.counter
    result.steps, result.epochs = trained.step, max(epochs, default=counter.epoch if counter else 0)
    result.metrics, result.best = metrics, _best(trained, logged)
    if members[1:]:
        result.update(best=None, averaged=[str(each.run.folder.path) for each in members])
    return result


def _direction(name: str, scores: Scores, trained: Trained) -> Direction | None:
    """`name` has no split, but may start with one of several sets, as in `noisy/loss`."""
    known = trained.run.record.get("directions", {}) | scores.val_directions
    return known.get(f"val/{name}") or known.get(f"val/{name.partition('/')[2]}")


def check_split(split: str | None) -> None:
    if split not in (None, "val", "test"):
        raise ConfigError(f"split must be val or test, not {split!r}.")


def choose_for_each(members: Sequence[Trained], split: str | None) -> list[EvalData]:
    """The data as each member reads it. For several folds, none may have trained on its rows."""
    first, scored = members[0], choose_data(members[0], split)
    if not members[1:]:
        return [scored]
    if scored.is_own and scored.split == "val":
        has_test = any(name.startswith("test") for name in first.run.record["data"]["rows"])
        if split or not has_test:
            way = "--split test" if has_test else "data.path=FILE, with rows that are new to them"
            each = " --all scores each on its own." if first.opened.command == "eval" else ""
            problem = f"Each one's val rows are the others' training rows. Give {way}.{each}"
            raise refusal(first.opened, problem)
        scored = choose_data(first, split := "test")
    for_each = [scored, *(choose_data(each, split) for each in members[1:])]
    pairs = zip(members, for_each, strict=True)
    if not scored.is_own and any(_has_trained_on(trained, each) for trained, each in pairs):
        problem = f"They have trained on rows of {scored.title}. Give rows that are new to them."
        findings.fail("trained_on_held_out", str(refusal(first.opened, problem)))
    return for_each


def _has_trained_on(trained: Trained, scored: EvalData) -> bool:
    known = WarmStart(trained.run.folder).rows
    for data in named_sets(scored.split, scored.data).values():
        rows = TrainedRows.of(Splits(data, preprocessing=trained.preprocessing), None)
        if known and rows and known.among(rows.digests).any():
            return True
    return False


def choose_data(trained: Trained, split: str | None) -> EvalData:
    """One of the run's own splits, or all of the other data that the overrides name."""
    opened = trained.opened
    data, options = trained.config.settings.data, opened.data_options
    if not (options or {"data", "data._target_"}.intersection(opened.overridden)):
        return _own_split(trained, split)
    same_reader = data["_target_"] == opened.run.config.settings.data["_target_"]
    may_be_own = same_reader and not options.keys() & {"val_path", "test_path"}
    if split and may_be_own and (moved := _moved_split(trained, split)):
        return moved
    files = [key for key in _FILE_KEYS if options.get(key)]
    if not files and not same_reader and data.get("path"):
        files = ["path"]
    has_preprocessing = same_reader and trained.inputs["kind"] is not None
    if files and (has_preprocessing if same_reader else _returns_splits(str(data["_target_"]))):
        return _other_file(trained, split, files)
    if has_preprocessing and "path" in data and options:
        raise ConfigError(
            f"data.{next(iter(options))} was fixed in training, so it would have no effect on the "
            "run's own splits. To score another file, give data.path=FILE."
        )
    return _other_data_set(trained, split)


def _built_data(trained: Trained, config: Config) -> BuiltData:
    """What the `data` section builds. Runs that would build the same share it, as in a sweep."""
    settings, old = config.settings, WarmStart.of(config)
    data = trained.run.reachable(trained.opened.config).settings.data
    inputs = [data, settings.split.seed, settings.trainer.threads, old and old.encoding.stored]
    return trained.opened.shared.once("data", inputs, partial(build_data, config))


def _returns_splits(reader: str) -> bool:
    """Whether the reader returns `Splits`, and so would fit a new encoding, not use the run's."""
    returned = getattr(locate(reader, "data._target_"), "__annotations__", {}).get("return")
    return returned in (Splits, Splits.__name__)


def _own_split(trained: Trained, split: str | None) -> EvalData:
    shown = trained.run.folder.shown
    recorded = {name.partition("/")[0] for name in trained.run.record["data"]["rows"]}
    has = [name for name in ("val", "test") if name in recorded]
    example = "data.path=FILE" if trained.inputs["kind"] else "data.KEY=VALUE"
    other = f"runner {trained.opened.command} {argument(shown)} {example}"
    if not has or split not in (None, *has):
        use = f"Use --split {has[0]}, or score" if has else "Score"
        raise ConfigError(
            f"{shown} has no {split or 'val or test'} split. {use} other data with: {other}"
        )
    split = split or has[0]
    try:
        splits = same_data.read_again(trained.run, trained.config, partial(_built_data, trained))
    except DataError as error:
        raise DataError(
            f"{error}\nThe run's {split} split is made from its data. If that has moved, say "
            f"where it is: {other} --split {split}"
        ) from None
    if "processes" in trained.run.record["data"]:
        warn("The run's data sharded itself, so one process can't check that it is unchanged.")
    elif not same_data.is_same_data(trained.run, trained.config, splits):
        raise DataError(
            f"The data has changed since {shown} was trained, so its {split} split can't be made "
            f"again. Put the data back, or score all of it as it is now, by naming it: {other}"
        )
    if split == "test" and splits.load_test and splits.with_test().test is not None:
        digest = trained.run.record["data"]["held_out"].get("test")
        if digest not in (None, late_test_digest(splits)):
            raise DataError(
                f"The test data has changed since {shown} was scored on it. Put it back, or "
                f"score it as it is now, by naming it: {other} --split test"
            )
    if split not in splits:  # With trainer.overfit_batches, a run validates on training rows.
        raise ConfigError(f"{shown} has no {split} split. Score other data with: {other}")
    return EvalData(split, splits[split], f"the {split} split", is_own=True)


def _moved_split(trained: Trained, split: str) -> EvalData | None:
    """The run's own split, if the overrides only point to its data in a new place. Else None."""
    run, config = trained.run, trained.config
    if "processes" in run.record["data"]:
        return None
    try:
        splits = same_data.read_again(run, config, partial(_built_data, trained))
    except UserError:
        return None
    is_same = same_data.is_same_data(run, config, splits)
    is_same = is_same and split in (splits.with_test() if split == "test" else splits)
    if not (is_same and _same_encoding(trained, splits)):
        return None
    return EvalData(split, splits[split], f"the {split} split", is_own=True)


def _same_encoding(trained: Trained, splits: Splits) -> bool:
    own = splits.preprocessing
    return not own or _includes(own.describe(), trained.inputs["settings"])


def _includes(described: object, stored: object) -> bool:
    """Whether the description has all that was stored. This version of runner may add keys."""
    if isinstance(described, dict) and isinstance(stored, dict):
        keys = stored.keys() - {"format", "classes"}
        return all(_includes(described.get(key), stored[key]) for key in keys)
    if isinstance(described, list) and isinstance(stored, list):
        return len(described) == len(stored) and all(map(_includes, described, stored))
    return described == stored


def _other_file(trained: Trained, split: str | None, keys: list[str]) -> EvalData:
    opened, stored = trained.opened, trained.run.config.settings.data
    named = [key for key in keys if _FILE_KEYS[key] in (split or "val", split or "test")]
    key = (named or keys)[0]
    if split and _FILE_KEYS[key] not in (None, split):
        raise ConfigError(f"data.{key} would have no effect with --split {split}.")
    # After `data=...`, data.path must be given whether it is wanted or not.
    if unused := [other for other in keys if other != key and "data" not in opened.overridden]:
        raise ConfigError(f"data.{unused[0]} would have no effect: one file is scored at a time.")
    options = {
        name: value
        for name, value in opened.data_options.items()
        if name not in _FILE_KEYS and not (name in _RESTATED_KEYS and value == stored.get(name))
    }
    path = fetch_input(str(opened.config.settings.data[key]), f"data.{key}")
    reader = trained.file_reader("Scoring a file").with_options(**options)
    encoding = [trained.inputs, trained.config.settings.facts.outputs, options]
    data = opened.shared.once("file", [path, encoding], partial(reader.labelled, path))

    def digest() -> str:
        files = (file for each in matches(path) for file in (each, *each.rglob("[!.]*")))
        of_files = partial(digest_files, sorted(filter(Path.is_file, files)))
        return _data_id(opened.shared.once("digest", path, of_files), options)

    return EvalData(split or _FILE_KEYS[key] or "val", data, f"all of {path}", digest=digest)


def _data_id(content: str, options: Mapping[str, object]) -> str:
    return hashlib.sha256(repr([content, sorted(options.items())]).encode()).hexdigest()


def _other_data_set(trained: Trained, split: str | None) -> EvalData:
    config = trained.config
    check_arguments(config, ("data",))
    splits, label = read_data(config, {}, _built_data(trained, config))[0], config.label("data")
    if split == "test" or splits.val is None:
        splits.with_test()
    has = [name for name in ("val", "test") if name in splits]
    if has and split not in (None, *has):
        raise ConfigError(f"This data has no {split} split. Use --split {has[0]}.")
    split = split or (has[0] if has else "val")
    with findings.gathering():
        data = _with_run_classes(splits[split] if has else splits.train, splits.classes, trained)
        if not _same_encoding(trained, splits):
            findings.fail(
                "other_preprocessing",
                f"{label} is scaled or encoded in its own way, not as the run's training data was. "
                "Score a file with data.path=FILE, which is read as in training.",
            )
    title = f"the {split} split of {label}" if has else f"all of {label}"
    options = trained.opened.data_options | {"": title}
    return EvalData(split, data, title, digest=lambda: _data_id(fingerprint(splits), options))


def _with_run_classes(data: Data, theirs: list[str] | None, trained: Trained) -> Data:
    """The data with its classes numbered as the run's, by name."""
    ours = trained.classes
    is_by_column = trained.inputs["task"] == Targets.LABELS
    if not (theirs and ours) or theirs == (ours if is_by_column else ours[: len(theirs)]):
        return data
    if isinstance(data, Mapping):
        return {name: _with_run_classes(each, theirs, trained) for name, each in data.items()}
    odd = [name for name in theirs if ours.count(name) != 1]
    odd += [name for name in ours if is_by_column and theirs.count(name) != 1]
    if odd:
        problem = f"can't be matched with the run's by name: {first_few(odd)}"
    elif not (is_by_column or has_class_ids(trained.task)) or not is_map_style(data):
        problem = "are in another order than the run's, and can't be renumbered here"
    else:
        findings.decide("The data numbers its classes otherwise, so they are matched by name.")
        if trained.config.settings.loader.collate is None:
            data = adapter_for(data).as_tensors(data)
        order = [theirs.index(n) for n in ours] if is_by_column else [ours.index(n) for n in theirs]
        return _Renumbered(data, torch.tensor(order), is_by_column)
    findings.fail(
        "other_classes",
        f"The data's classes {problem}. Give it the run's classes, in this order: "
        f"{first_few(ours, 20)}.",
    )
    return data


@dataclass(eq=False)
class _Renumbered(Dataset[Sample]):
    data: Data
    order: torch.Tensor
    """Maps the data's class ids to the run's. By column: the run's labels to the data's columns."""
    is_by_column: bool

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, index: int) -> Sample:
        sample = self.data[index]
        old = target_of(sample)
        target = torch.as_tensor(old)
        if self.is_by_column:
            new = target[..., self.order]
        elif target.is_floating_point() and target.shape == self.order.shape:
            raise DataError("The data's classes are in another order, and its targets are no ids.")
        else:  # An id outside the classes is an ignored label, and stays as it is.
            known = (target >= 0) & (target < len(self.order))
            new = torch.where(known, self.order[target.long() * known].to(target.dtype), target)
        # Keep the target's type, which a collate function may rely on.
        like = new.tolist() if isinstance(old, int | float | list) else new
        if isinstance(sample, Mapping):
            return {**sample, next(key for key in TARGET_KEYS if key in sample): like}
        return (sample[0], like, *sample[2:])


def _refuse_other_shape(batch: Batch, trained: Trained) -> None:
    """Blame a failure on an input shape unlike training's. Many models take several shapes."""
    first, known = batches.first_tensor(batch), trained.config.settings.facts.input_shape
    if first is not None and known is not None and list(first.shape[1:]) != known:
        raise DataError(
            f"A sample of this data has shape {tuple(first.shape[1:])}, but the model was trained "
            f"on {tuple(known)}, and fails on it."
        ) from None


def _logged_for(trained: Trained, scored: EvalData, rows: Sequence[Metrics]) -> Metrics:
    """The row logged for the loaded weights. Test values are logged last, for the best weights."""
    if scored.split == "val":
        rows = [row for row in rows if row["step"] == trained.step]
    elif trained.weights == "last" and trained.run.folder.weights("best").exists():
        return {}
    return next((row for row in reversed(rows) if f"{scored.split}/loss" in row), {})


def _compare(metrics: Metrics, logged: Metrics, trained: Trained) -> str | None:
    """A note on whether the metrics are those that the run logged."""
    shared = [name for name in metrics if name in logged]
    different = [name for name in shared if metrics[name] != logged[name]]
    what = f"{shared[0]} is" if len(shared) == 1 else "These are"
    if not different:
        return f"{what} exactly what the run logged." if shared else None
    record = trained.run.record
    if all(_nearly_equal(metrics[name], logged[name]) for name in different):
        where = "on several processes" if record.get("processes", 1) > 1 else "on another setup"
        return f"{what} what the run logged, but for rounding: it was scored {where}."
    name = different[0]
    return (
        f"The run logged {name} {number(logged[name])}. Its code, the libraries or the device "
        "may have changed since."
    )


def _nearly_equal(a: float | None, b: float | None) -> bool:
    return a is not None and b is not None and math.isclose(a, b, rel_tol=1e-5, abs_tol=1e-8)


def _best(trained: Trained, logged: Sequence[Metrics]) -> Best | None:
    """The run's own best. In a run that was killed, the weights may be newer than result.json."""
    metric, result = trained.config.settings.monitor.metric, trained.run.result()
    best = result.best if result else None
    if trained.weights != "best" or (best and best["step"] == trained.step):
        return best
    values = (row[metric] for row in logged if row["step"] == trained.step and metric in row)
    return {"step": trained.step, "metric": metric, "value": next(values, None)}
