"""Loading saved weights into a model."""

from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path
from typing import NamedTuple

from torch import Tensor, nn

from runner.common import findings
from runner.common.tensors.torch_compat import versioned
from runner.common.types import StateDict
from runner.common.words import counted, first_few
from runner.config import Config
from runner.data.splits import Splits
from runner.errors import ConfigError
from runner.experiment.assembly.warm_start import WarmStart, weights_file
from runner.store.weights import read_weights


class Initial(NamedTuple):
    """What `init_from` stood for."""

    file: Path
    run: WarmStart | None


def load_initial_weights(
    model: nn.Module, config: Config, splits: Splits, lazily: bool = False
) -> Initial | None:
    """`lazily` is for a model whose weights are deferred."""
    if (source := config.settings.init_from) is None:
        return None
    file, run = weights_file(source, findings.decide), WarmStart.of(config)
    grow = partial(run.grown, model=model, splits=splits) if run else None
    advice = "Choose the same model, or take what fits with init_strict=false."
    if misfits := load_weights(model, file, config.settings.init_strict, advice, lazily, grow):
        left_out = counted(len(misfits), "tensor")
        findings.decide(f"init_from left out {left_out}: {first_few(misfits, 4, '; ')}.")
    return Initial(file, run)


def load_weights(
    model: nn.Module,
    path: Path,
    strict: bool = True,
    advice: str = "",
    lazily: bool = False,
    grow: Callable[[StateDict], StateDict] | None = None,
) -> list[str]:
    """Returns what didn't fit. With `strict`, anything that doesn't is an error."""
    weights = stored = read_weights(path, lazily)
    wanted = model.state_dict()
    if wanted.keys().isdisjoint(weights):
        weights = _inner_weights(weights, wanted)
    versions = (stored, wanted) if weights is stored else (wanted,)
    weights = grow(weights) if grow else weights
    try:  # The model is the judge: while it loads, it may rename, resize or add tensors.
        model.load_state_dict(versioned(weights, *versions))
        return []
    except (RuntimeError, KeyError):
        wanted = model.state_dict()
        if not (misfits := _misfits(weights, wanted)):
            raise
    fitting = {key: value for key, value in weights.items() if key not in misfits}
    problems = [f"{key} {problem}" for key, problem in misfits.items()]
    # Format 1 left out whatever isn't a tensor.
    lost = [key for key in misfits if key not in weights and not isinstance(wanted[key], Tensor)]
    if (strict and len(lost) < len(problems)) or not fitting:
        raise ConfigError(
            f"The weights in {path} don't fit the model: {first_few(problems, 3, '; ')}.\n{advice}"
        )
    model.load_state_dict(versioned(wanted | fitting, *versions))
    if strict:
        findings.decide(f"{path} has no {lost[0]}, so that stays as the model was built.")
    return [] if strict else problems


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


def _inner_weights(weights: StateDict, wanted: Collection[str]) -> StateDict:
    """Those of the one module in the file that is like the model, such as a wrapper's `net`."""
    first = next(iter(wanted), "")
    prefixes = [key.removesuffix(first) for key in weights if str(key).endswith(f".{first}")]
    fitting = [prefix for prefix in prefixes if all(prefix + key in weights for key in wanted)]
    if len(fitting) != 1:
        return weights
    findings.decide(f"The weights are those of a larger model's '{fitting[0][:-1]}'.")
    return {k.removeprefix(fitting[0]): v for k, v in weights.items() if k.startswith(fitting[0])}
