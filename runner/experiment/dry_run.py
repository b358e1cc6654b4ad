"""The hooks of a dry run, which takes the real run's path for one step."""

from collections.abc import Mapping

from runner.engine.hook import Hook, Stage
from runner.engine.trainer import Trainer
from runner.hooks import Evaluate


class _StopAtOnce(Hook):
    stage = Stage.DECIDE

    def on_step_end(self, trainer: Trainer) -> None:
        trainer.stop()


def for_one_step(hooks: Mapping[str, Hook | None]) -> dict[str, Hook | None]:
    """Trackers have been built, which checks their settings, but they must not record anything."""
    kept = {name: hook for name, hook in hooks.items() if not name.startswith("loggers.")}
    for hook in kept.values():
        if isinstance(hook, Evaluate):
            hook.batches = 1
    return kept | {"_stop": _StopAtOnce()}
