"""--threshold: the probability from which a class or a label is predicted."""

from numbers import Real

from runner.config import Config
from runner.errors import ConfigError
from runner.experiment.assembly.classes import positive_id
from runner.tasks.decoders import ClassDecoder, Decoder, LabelDecoder


def check_threshold(threshold: object) -> float:
    if (
        isinstance(threshold, bool)
        or not isinstance(threshold, Real)
        or not 0 <= float(threshold) <= 1
    ):
        raise ConfigError(f"--threshold is a probability, from 0 to 1, but is {threshold!r}.")
    return float(threshold)


def set_threshold(decoder: Decoder, config: Config, threshold: float | None) -> None:
    if threshold is None:
        return
    if not isinstance(decoder, ClassDecoder | LabelDecoder):
        raise ConfigError("--threshold is for two classes, or for task=multilabel.")
    decoder.threshold, decoder.positive = check_threshold(threshold), positive_id(config)


def threshold_changes(config: Config, threshold: float) -> dict[str, float]:
    """The config's keys that give it to each evaluator that takes one."""
    if not (keys := _thresholds(config)):
        raise ConfigError("--threshold would have no effect: none of the evaluators takes one.")
    return dict.fromkeys(keys, check_threshold(threshold))


def unused_threshold_note(config: Config) -> str | None:
    for key, value in _thresholds(config).items():
        if value != 0.5:
            return f"{key} doesn't apply to predictions. For that, add --threshold {value}."
    return None


def _thresholds(config: Config) -> dict[str, object]:
    nodes = config.settings.evaluators.items()
    return {
        f"evaluators.{name}.threshold": node["threshold"]
        for name, node in nodes
        if node and "threshold" in node
    }
