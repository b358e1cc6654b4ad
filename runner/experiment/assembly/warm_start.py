"""`init_from`: loading saved weights into a model.

The weights of a run come with an encoding of the inputs, an order of the labels, and the rows that
they were trained on. `WarmStart` makes the new run's data agree with those.
"""

import copy
import re
from collections.abc import Callable, Collection, Sized
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self, cast

import numpy as np
import torch
from torch import Tensor, nn

from runner.common import findings, plugins
from runner.common.files.addresses import is_address
from runner.common.files.json_files import write_json
from runner.common.tensors.deferred import value_of
from runner.common.tensors.torch_compat import versioned
from runner.common.trees import Tree, differences, is_within, lookup
from runner.common.types import StateDict
from runner.common.words import counted, first_few
from runner.config import Config
from runner.data import inherited
from runner.data.preprocessing import Preprocessing
from runner.data.splits import Splits
from runner.data.trained_rows import TrainedRows, is_known_by_content
from runner.errors import ConfigError, UserError, did_you_mean
from runner.experiment import damage
from runner.experiment.assembly.frozen_base import completed
from runner.experiment.assembly.transforms import ModelTransform
from runner.experiment.provenance.fingerprint import fingerprint
from runner.results.find import find_run
from runner.store.bucket import fetch_input, fetch_runs
from runner.store.migrations import old_defaults, predates_checks, with_targets
from runner.store.run_folder import RunFolder
from runner.store.weights import pruned_like, read_weights

_WEIGHTS_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt")


@dataclass
class WarmStart:
    """The run that `init_from` names. Its code is never imported, nor its config built."""

    folder: RunFolder
    """The old run's folder, or the new run's copy of the files that matter."""

    @classmethod
    def of(cls, config: Config) -> Self | None:
        """The run that `config` starts from, or None if `init_from` names no run's weights."""
        if config.settings.init_from is None or predates_checks(config.edition):
            return None
        if config.folder and RunFolder(config.folder).preprocessing.exists():
            kept = RunFolder(RunFolder(config.folder).init_from)
            return cls(kept) if kept.preprocessing.is_file() else None
        old = RunFolder(_weights_file(config.settings.init_from).absolute().parent.parent)
        return cls(old) if old.is_run and old.preprocessing.is_file() else None

    @cached_property
    def encoding(self) -> inherited.Encoding:
        inputs = damage.read_inputs(self.folder)
        return inherited.Encoding(inputs, inputs["classes"])

    @cached_property
    def rows(self) -> TrainedRows | None:
        try:
            return TrainedRows.read(path := self.folder.trained_rows)
        except ValueError:
            raise damage.damaged(path, "it is not the archive that runner wrote") from None

    def fact(self, name: str) -> object:
        return lookup(self.config, f"facts.{name}", None)

    def copy_into(self, run: RunFolder) -> None:
        """Keep what a resume or eval needs to read the data, in case the old run is deleted."""
        kept = RunFolder(run.init_from)
        kept.path.mkdir(exist_ok=True)
        write_json(kept.preprocessing, self.encoding.stored)
        if self.rows is not None:
            self.rows.write(kept.trained_rows)

    def check_reader(self, built: object) -> None:
        """Stop if the user's reader has fitted another encoding than the weights expect."""
        own = built.preprocessing if isinstance(built, Splits) else None
        # A preprocessing with its own `kind` is responsible for following the old encoding.
        if own is None or own.kind != Preprocessing.kind or self.encoding.was_asked_for:
            return
        old = self.encoding.as_instance_of(type(own))
        if old and (changed := differences(old.describe(), own.describe())):
            findings.fail(
                "other_encoding",
                f"The data is encoded otherwise than for init_from, in {first_few(changed)}. Have "
                "your reader start from what runner.data.inherited.preprocessing gives.",
            )

    def adapt(self, splits: Splits, config: Config, is_new: bool) -> Splits:
        """The splits, with no row held out that the old run trained on."""
        splits = copy.copy(splits)  # A sweep's trials may share them.
        were_compared = self.rows is not None and self.rows.leave_out_of(splits)
        if is_new:
            self._check_labels(splits)
            self._check_split(splits, config, were_compared)
        return splits

    def _check_labels(self, splits: Splits) -> None:
        old, new = self.encoding.classes or [], splits.classes or []
        if len(old) <= len(new) and inherited.are_related(old, new) and new[: len(old)] != old:
            findings.fail(
                "label_order",
                f"The labels of init_from are {first_few(map(repr, old))}, but here they are "
                f"{first_few(map(repr, new))}, so its outputs would stand for other labels. Keep "
                "its order, and put new labels last.",
            )

    def _check_split(self, splits: Splits, config: Config, were_compared: bool) -> None:
        """Where rows can't be compared, stop unless the data is split as in the old run."""
        recorded = self.folder.read_record().get("data") if self.folder.is_run else None
        if recorded is None or len(splits) == 1:
            return
        is_unchanged = recorded["fingerprint"] == fingerprint(splits)
        if were_compared and (is_unchanged or is_known_by_content(splits.train)):
            return
        changed = differences(self.config, config.shown)
        changed = {key: changed[key] for key in changed.keys() - old_defaults(config.tree, 1)}
        moved = [f"{key}={old}" for key, (old, _) in changed.items() if is_within(key, "split")]
        names_other_data = any(is_within(k, "data") and "split" not in k for k in changed)
        own = splits.preprocessing
        if is_unchanged or not names_other_data:
            rows = len(splits.train) if isinstance(splits.train, Sized) else None
            if not moved and (is_unchanged or rows == recorded["rows"]["train"]):
                return
        elif not (own and self._old_preprocessing(splits) and own.target_names):
            return  # Nothing suggests that the old run saw this data.
        fix = "If they are new to it, go on anyway"
        if moved:
            fix = f"Split as it did, with {' '.join(sorted(moved))}"
        findings.fail(
            "trained_on_held_out",
            "The run of init_from may have trained on the rows that are held out here, and they "
            f"can't be compared. {fix}, or train without validation: split.val=0.",
        )

    def target_scale(self, splits: Splits) -> dict[str, object]:
        """The old run's `target_mean` and `target_std`, for unnamed targets of similar scale."""
        mean, std = self.fact("target_mean"), self.fact("target_std")
        if not (splits.target_mean and splits.target_std and isinstance(mean, list)):
            return {}
        if len(mean) != len(splits.target_mean) or self._old_preprocessing(splits) is None:
            return {}
        spread = np.array(splits.target_std) / std
        offset = np.abs(np.array(splits.target_mean) - mean) / std
        is_alike = bool(np.all((offset < 5) & (spread < 5) & (spread > 0.2)))
        is_named = splits.preprocessing and splits.preprocessing.target_names
        return {"target_mean": mean, "target_std": std} if is_alike and not is_named else {}

    def grown(self, weights: StateDict, model: nn.Module, splits: Splits) -> StateDict:
        """The weights, with room for new features and labels. Old rows get the same outputs."""
        wanted, before, earlier = model.state_dict(), weights, self._old_preprocessing(splits)
        old, new = _feature_names(earlier), _feature_names(splits.preprocessing)
        if 0 < len(old) < len(new):
            place_of = {name: place for place, name in enumerate(new)}
            places = torch.tensor([place_of[name] for name in old])
            weights = _with_more_features(weights, model, places, len(new))
            if all(weights[key] is before[key] for key in before):
                raise ConfigError(
                    f"The data has categories or columns that init_from lacked, so a row has "
                    f"{len(new):,} features and not {len(old):,}. Give the model that size "
                    "as ${facts.features}."
                )
            added = counted(len(new) - len(old), "new feature")
            findings.decide(f"The weights of init_from have room for {added}.")
        old, new = self.encoding.classes or [], splits.classes or []
        if 0 < len(old) < len(new) and new[: len(old)] == old:
            weights = _grown(weights, wanted, torch.arange(len(old)), len(new), is_input=False)
        return weights

    def _old_preprocessing(self, splits: Splits) -> Preprocessing | None:
        """The old preprocessing, if it is of the same class and has all its features here."""
        own = splits.preprocessing
        old = self.encoding.as_instance_of(type(own)) if own and own.flat_rows else None
        return old if set(_feature_names(old)) <= set(_feature_names(own)) else None

    @cached_property
    def config(self) -> Tree:
        if not self.folder.is_run:
            return {}
        return with_targets(damage.read_config(self.folder, damage.read_record(self.folder)))


def load_initial_weights(
    model: nn.Module, source: str, config: Config, splits: Splits, lazily: bool
) -> Path:
    """Load `init_from`, and return its file. `lazily` is for a model whose weights are deferred."""
    file, run = _weights_file(source, findings.decide), WarmStart.of(config)
    strict, prefix = config.settings.init_strict, config.settings.init_prefix

    def adapt(weights: StateDict) -> StateDict:
        if not prefix:
            for kind in plugins.active("model_transforms"):
                transform = cast("type[ModelTransform[object]]", kind)()
                weights = transform.translate(weights, file, model, config)
        return run.grown(weights, model, splits) if run else weights

    other = "another init_prefix" if prefix else "a part of the weights with init_prefix=NAME"
    advice = f"Choose the same model or {other}, or take what fits with init_strict=false."
    if misfits := load_weights(model, file, strict, advice, lazily, adapt, prefix):
        left_out = counted(len(misfits), "tensor")
        findings.decide(f"init_from left out {left_out}: {first_few(misfits, 4, '; ')}.")
    return file


def load_weights(
    model: nn.Module,
    path: Path,
    strict: bool = True,
    advice: str = "",
    lazily: bool = False,
    adapt: Callable[[StateDict], StateDict] | None = None,
    prefix: str | None = None,
) -> list[str]:
    """Load a weights file, and return what didn't fit. With `strict`, any of that is an error.

    With `prefix`, only that submodule's weights are taken, and the rest of the model stays.
    """
    weights = stored = completed(read_weights(path, lazily), model)
    wanted, untouched = completed(model.state_dict(), model), StateDict()
    if prefix:
        weights, untouched = _part_of(weights, prefix.rstrip(".*"), wanted, path)
    elif wanted.keys().isdisjoint(weights):
        weights = _inner_weights(weights, wanted)
    versions = (stored, wanted) if weights is stored else (wanted,)
    weights = pruned_like((adapt(weights) if adapt else weights) | untouched, wanted)
    try:  # Try before comparing: while a model loads, it may rename, resize or add tensors.
        model.load_state_dict(versioned(weights, *versions))
        return []
    except (RuntimeError, KeyError):
        wanted = completed(model.state_dict(), model)
        if not (misfits := _misfits(weights, wanted)):
            raise
    fitting = {key: value for key, value in weights.items() if key not in misfits}
    problems = [f"{key} {problem}" for key, problem in misfits.items()]
    # A file of tensors only can't hold a module's extra state, so that may be missing.
    lost = [key for key in misfits if key not in weights and not isinstance(wanted[key], Tensor)]
    if (strict and len(lost) < len(problems)) or fitting.keys() <= untouched.keys():
        raise ConfigError(
            f"The weights in {path} don't fit the model: {first_few(problems, 3, '; ')}.\n{advice}"
        )
    model.load_state_dict(versioned(wanted | fitting, *versions))
    if strict:
        findings.decide(f"{path} has no {lost[0]}, so that stays as the model was built.")
    return [] if strict else problems


def _feature_names(preprocessing: Preprocessing | None) -> list[str]:
    return (preprocessing.feature_names if preprocessing else None) or []


def _weights_file(source: str, note: Callable[[str], None] = lambda _: None) -> Path:
    """A weights file, or a run's best weights, or else its last."""
    if is_address(source) and Path(source).suffix in _WEIGHTS_SUFFIXES:
        run_address, _, name = source.rpartition("/weights/")
        [folder] = fetch_runs([run_address or "."], "files")
        is_of_run = run_address and (folder / "weights" / name).is_file()
        return folder / "weights" / name if is_of_run else fetch_input(source)
    if Path(source).expanduser().is_file():
        return Path(source).expanduser()
    try:
        run = RunFolder(find_run(source, note))
    except UserError as error:
        raise ConfigError(f"init_from must be a run or a weights file. {error}") from None
    for which in ("best", "last"):
        if run.weights(which).is_file():
            return run.weights(which)
    raise ConfigError(f"init_from is the run {source}, which has saved no weights.")


def _with_more_features(
    weights: StateDict, model: nn.Module, places: Tensor, features: int
) -> StateDict:
    """The weights for inputs of `features` values, of which the old ones are at `places`.

    A module that has the method `with_more_features(weights, places, features)` grows its own.
    """
    grown: StateDict = {}
    left = dict(weights)
    for name, module in model.named_modules():
        if callable(grow := getattr(module, "with_more_features", None)):
            prefix = f"{name}." if name else ""
            keys = [key for key in left if key.startswith(prefix)]
            if own := {key.removeprefix(prefix): left.pop(key) for key in keys}:
                grown |= {prefix + key: value for key, value in grow(own, places, features).items()}
    return grown | _grown(left, model.state_dict(), places, features, is_input=True)


def _grown(
    weights: StateDict, wanted: StateDict, places: Tensor, size: int, is_input: bool
) -> StateDict:
    """Widen tensors to `size`. New inputs start at zero, and new outputs as initialised."""
    grown = dict(weights)
    for key in weights.keys() & wanted.keys():
        old, new = weights[key], wanted[key]
        if not (isinstance(old, Tensor) and _has_shape(new)):
            continue
        sizes = zip(old.shape, new.shape, strict=False)
        if axes := [axis for axis, pair in enumerate(sizes) if pair == (len(places), size)]:
            axis, old = axes[-1 if is_input else 0], value_of(old)
            start = old.new_zeros(*old.shape[:axis], size, *old.shape[axis + 1 :])
            if start.shape == new.shape and (old.dim() == 1 or not is_input):
                start.copy_(value_of(new))
            grown[key] = start.index_copy(axis, places, old)
    return grown


def _misfits(weights: StateDict, wanted: StateDict) -> dict[str, str]:
    misfits = {key: "is not in the file" for key in wanted if key not in weights}
    for key, value in weights.items():
        if key not in wanted:
            misfits[key] = "is not in the model"
        elif key.endswith("_extra_state"):
            continue
        elif all(map(_has_shape, (value, wanted[key]))) and value.shape != wanted[key].shape:
            misfits[key] = f"is {tuple(value.shape)} there and {tuple(wanted[key].shape)} here"
    return misfits


def _has_shape(value: object) -> bool:
    return isinstance(value, Tensor) and not nn.parameter.is_lazy(value)


def _part_of(
    weights: StateDict, prefix: str, wanted: StateDict, path: Path
) -> tuple[StateDict, StateDict]:
    """A submodule's weights under their names in the model, and the model's own outside it."""
    if not (part := _under(weights, f"{prefix}.")):
        names = [name[:-1] for name in _modules_in(weights)[1:]]
        inner = next((name for name in names if name.endswith(f".{prefix}")), None)
        advice = f"Did you mean '{inner}'?" if inner else did_you_mean(prefix, names)
        raise ConfigError(f"init_prefix is '{prefix}', but {path} has no such part. {advice}")
    place = _place_for(part, f"{prefix}.", wanted)
    untouched = {key: value for key, value in wanted.items() if not key.startswith(place)}
    taken = f"init_from gives only its '{prefix}', to {repr(place[:-1]) if place else 'the model'}."
    new = first_few(dict.fromkeys(key.rpartition(".")[0] or key for key in untouched), 4)
    findings.decide(f"{taken} These start afresh: {new}." if new else taken)
    return {place + key: value for key, value in part.items()}, untouched


def _place_for(part: StateDict, prefix: str, wanted: StateDict) -> str:
    """The model's submodule for these weights, as `encoder.`, or "" for the model itself."""
    places = [name for name in _modules_in(wanted) if all(name + key in wanted for key in part)]
    if prefix in places:
        return prefix
    if not places:  # The misfits are then reported, or left out.
        return max(prefix, "", key=lambda name: sum(name + key in wanted for key in part))
    places = [name for name in places if not _misfits(part, _under(wanted, name))] or places
    places = [name for name in places if name.split(".")[-2:] == prefix.split(".")[-2:]] or places
    if len(places) > 1:
        raise ConfigError(
            f"The weights of '{prefix[:-1]}' fit several parts of the model: "
            f"{first_few(repr(name[:-1]) for name in places)}. Give the right one that name."
        )
    return places[0]


def _under(weights: StateDict, prefix: str) -> StateDict:
    return {k.removeprefix(prefix): v for k, v in weights.items() if str(k).startswith(prefix)}


def _modules_in(weights: StateDict) -> list[str]:
    """How the keys can start, outer modules first: "", `net.`, `net.0.`."""
    starts = (str(key)[: dot.end()] for key in weights for dot in re.finditer(r"\.", str(key)))
    return sorted(dict.fromkeys(["", *starts]), key=lambda name: name.count("."))


def _inner_weights(weights: StateDict, wanted: Collection[str]) -> StateDict:
    """The weights of the file's one submodule that fits the model, such as a wrapper's `net`."""
    first = next(iter(wanted), "")
    prefixes = [key.removesuffix(first) for key in weights if str(key).endswith(f".{first}")]
    fitting = [prefix for prefix in prefixes if all(prefix + key in weights for key in wanted)]
    if len(fitting) != 1:
        return weights
    findings.decide(f"The weights are those of a larger model's '{fitting[0][:-1]}'.")
    return _under(weights, fitting[0])
