"""A task's method that was meant to override one, and would be passed over without a word."""

from runner.errors import closest, warn

_CALLED = (
    *("fit_batch", "fit_step", "evaluate_batch", "start_evaluation", "finish_evaluation"),
    *("own_optimizers", "own_hooks", "default_loss", "make_decoder"),
)


def warn_of_misspelt_methods(task: type, base: type) -> None:
    inherited = [name for name in _CALLED if getattr(task, name) is getattr(base, name)]
    for name in dir(task):
        is_new_method = not hasattr(base, name) and callable(getattr(task, name, None))
        if is_new_method and name[0] != "_" and (meant := closest(name, inherited, 0.88)):
            warn(f"runner never calls {task.__name__}.{name}. Did you mean '{meant}'?")
