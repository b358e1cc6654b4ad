"""Finding mistakes before any trial starts.

Only a UserError stops the sweep. Any other exception is left for its trial to meet, and fail with.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from runner.common.failures import without_secrets
from runner.config import Config
from runner.config.instantiate import Builder, make_importable
from runner.config.schema import COLLECTIONS
from runner.errors import ConfigError, UserError
from runner.sweep.plan import blamed
from runner.sweep.space import Point

Example = tuple[Point, Config]
_SECTIONS = ("model", "data", "task", "optimizer", "scheduler")


@contextmanager
def only_mistakes(point: Point, config: Config) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise ConfigError(without_secrets(str(blamed(error, point)), config.environment)) from None
    except (Exception, SystemExit):
        return


def check_configs(examples: Sequence[Example]) -> tuple[str, str]:
    """Check classes, arguments and the monitored metric. Returns that metric and its mode."""
    from runner.experiment.build.training import check_arguments

    make_importable()
    seen: set[str] = set()
    monitors: dict[tuple[str, str], None] = {}

    def once(check: Callable[[], Any], *values: Any) -> None:
        if repr(values) not in seen:
            seen.add(repr(values))
            check()

    def check(config: Config) -> None:
        for name in (*_SECTIONS, *COLLECTIONS):
            once(lambda: check_arguments(config, (name,)), name, config[name])  # noqa: B023
        for name in _SECTIONS:
            once(lambda: _check_types(config, name), "types", name, config[name])  # noqa: B023
        scoring = (config["monitor"], config["evaluators"])
        once(lambda: monitors.setdefault(_monitor(config)), *scoring)

    for point, config in examples:
        with only_mistakes(point, config):
            check(config)
    if len(monitors) > 1:
        said = " and ".join(f"{metric} ({mode})" for metric, mode in monitors)
        raise ConfigError(
            f"The trials monitor {said}, so they can't be ranked. Set monitor.metric."
        )
    monitor = examples[0][1]["monitor"]
    return next(iter(monitors), (monitor["metric"], "max" if monitor["mode"] == "max" else "min"))


def _check_types(config: Config, section: str) -> None:
    if node := config[section]:
        waiting = {path[1] for path in config.waiting if path[0] == section}
        plain = {k: v for k, v in node.items() if k not in waiting and "_target_" not in repr(v)}
        builder = Builder(config)
        builder.keywords(section, plain, builder.target(section, node))


def _monitor(config: Config) -> tuple[str, str]:
    from runner.engine.monitor import Monitor
    from runner.engine.scores import Scores
    from runner.experiment.build.training import build_evaluators

    monitor = Monitor(**config["monitor"])
    waits = any(path[0] == "evaluators" for path in config.waiting)
    if waits and (monitor.mode != "auto" or monitor.metric.endswith("/loss")):
        return monitor.metric, "min" if monitor.mode == "auto" else monitor.mode
    if waits:  # A metric's direction doesn't depend on the number of classes.
        config = config.with_facts(outputs=1000, features=1, input_shape=[1], total_steps=1)
    monitor.resolve_mode(Scores(build_evaluators(config)).val_directions | {"train/loss": "min"})
    return monitor.metric, monitor.mode


def build(point: Point, config: Config) -> None:
    """Build all that a trial would, and train nothing."""
    from runner.experiment.build.training import build_training

    with only_mistakes(point, config):
        build_training(config, built_data=config.prepared, with_hooks=False).trainer({})
