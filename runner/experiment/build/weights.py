"""Loading saved weights into a model."""

import warnings
from collections.abc import Collection
from pathlib import Path

import torch
from torch import nn

from runner.config import Config
from runner.errors import ConfigError, RunnerWarning, UserError
from runner.results.find import find_folder
from runner.store.run_folder import RunFolder
from runner.store.weights import read_weights


def load_initial_weights(model: nn.Module, config: Config) -> None:
    if (source := config.settings.init_from) is None:
        return
    advice = "Choose the same model, or take what fits with init_strict=false."
    if misfits := load_weights(model, _weights_file(source), config.settings.init_strict, advice):
        message = f"init_from left out {len(misfits)} tensors: {'; '.join(misfits[:4])}."
        warnings.warn(message, RunnerWarning, stacklevel=1)


def _weights_file(source: str) -> Path:
    """A weights file, or a run's best weights, or else its last."""
    if Path(source).expanduser().is_file():
        return Path(source).expanduser()
    try:
        run = RunFolder(find_folder(source))
    except UserError as error:
        raise ConfigError(f"init_from must be a run or a weights file. {error}") from None
    for which in ("best", "last"):
        if run.weights(which).is_file():
            return run.weights(which)
    raise ConfigError(f"init_from is the run {source}, which has saved no weights.")


def load_weights(model: nn.Module, path: Path, strict: bool = True, advice: str = "") -> list[str]:
    """Returns what didn't fit. With `strict`, anything that doesn't is an error."""
    weights = read_weights(path)
    wanted = {k: v for k, v in model.state_dict().items() if isinstance(v, torch.Tensor)}
    if wanted.keys().isdisjoint(weights):
        weights = _inner_weights(weights, wanted)
    misfits = {key: "is not in the file" for key in wanted if key not in weights}
    for key, value in weights.items():
        if key not in wanted:
            misfits[key] = "is not in the model"
        elif not nn.parameter.is_lazy(wanted[key]) and value.shape != wanted[key].shape:
            misfits[key] = f"is {tuple(value.shape)} there and {tuple(wanted[key].shape)} here"
    fitting = {key: value for key, value in weights.items() if key not in misfits}
    problems = [f"{key} {problem}" for key, problem in misfits.items()]
    if (problems and strict) or not fitting:
        more = f"; and {len(problems) - 3} more" if len(problems) > 3 else ""
        raise ConfigError(
            f"The weights in {path} don't fit the model: {'; '.join(problems[:3])}{more}.\n{advice}"
        )
    model.load_state_dict(fitting, strict=False)
    return problems


def _inner_weights(
    weights: dict[str, torch.Tensor], wanted: Collection[str]
) -> dict[str, torch.Tensor]:
    """Those of the one module in the file that is like the model, such as a wrapper's `net`."""
    first = next(iter(wanted), "")
    prefixes = [key.removesuffix(first) for key in weights if str(key).endswith(f".{first}")]
    fitting = [prefix for prefix in prefixes if all(prefix + key in weights for key in wanted)]
    if len(fitting) != 1:
        return weights
    message = f"The file's weights are those of a larger model. Taking its '{fitting[0][:-1]}'."
    warnings.warn(message, RunnerWarning, stacklevel=1)
    return {k.removeprefix(fitting[0]): v for k, v in weights.items() if k.startswith(fitting[0])}
