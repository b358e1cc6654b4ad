"""One trial, in a process of its own. It is the same under every launcher."""

import faulthandler
import os
import pickle
import signal
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from runner.common.failures import explain, summarise, without_secrets
from runner.common.files import write_json
from runner.common.processes import CORES_VARIABLE, end_with_parent
from runner.config import Config
from runner.display.output import Output
from runner.experiment import lifecycle
from runner.store.run_folder import RunFolder

_SECONDS_FOR_LAST_ATTEMPT_TO_END = 60
_THREAD_VARIABLES = ("OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "OMP_NUM_THREADS")


@dataclass
class Order:
    """All that a trial needs. It may be stored, so values from the environment aren't in it."""

    number: int
    folder: Path
    config: Config
    pruning: dict[str, Any] | None = None
    debug: bool = False
    import_paths: list[str] = field(default_factory=lambda: list(sys.path))

    @property
    def log(self) -> Path:
        """What the process prints. It lies beside the run, whose folder must start out empty."""
        return self.folder.with_suffix(".log")

    @property
    def outcome(self) -> Path:
        """Written last. Without it, the process died."""
        return self.folder.with_name(f".{self.folder.name}.json")


def limits(cores: int, devices: int) -> dict[str, str]:
    """The environment that keeps a trial to its share of the cores."""
    each = max(1, cores // devices)
    found = {CORES_VARIABLE: str(cores), "OPENBLAS_NUM_THREADS": str(each)}
    for name in _THREAD_VARIABLES:
        if (asked := os.environ.get(name, "")).isdigit():
            found[name] = str(min(int(asked), each))
    return found


def spawn(
    order: Order, environment: dict[str, str], home: Path | None = None
) -> subprocess.Popen[bytes]:
    """Start the trial in a fresh interpreter."""
    program = f"from {__name__} import main; main({os.getpid()})"
    with order.log.open("ab") as log:
        process = subprocess.Popen(
            [sys.executable, "-c", program],
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            cwd=home,
            env=os.environ | environment,
        )
    with suppress(OSError), process.stdin as pipe:  # type: ignore[union-attr]
        pipe.write(pickle.dumps(order))
    return process


def main(parent: int) -> None:
    end_with_parent(parent)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    order = pickle.load(sys.stdin.buffer)
    sys.path.extend(path for path in order.import_paths if path not in sys.path)
    carry_out(order)


class _Quiet(Output):
    """Keeps warnings, for the sweep to show once for all its trials."""

    def __init__(self) -> None:
        super().__init__(quiet=True)
        self.warnings: list[str] = []

    def warn(self, message: str) -> None:
        super().warn(message)
        self.warnings.append(self.hide(message))


def carry_out(order: Order) -> None:
    order.outcome.unlink(missing_ok=True)
    faulthandler.enable(2, all_threads=False)
    sys.argv = ["runner", "train", *order.config.overrides]
    loaded, output = set(sys.modules), _Quiet()
    output.hide = lambda text: without_secrets(text, order.config.environment)
    error: BaseException | None
    try:
        result = _train(order, output)
        status, error = result["status"], result.exception
    except BaseException as raised:
        status, error = "interrupted" if isinstance(raised, KeyboardInterrupt) else "failed", raised
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)  # Only the outcome is left to write.
    outcome: dict[str, Any] = {"status": status, "warnings": output.warnings}
    if error is not None and status == "failed":
        output.error(details := explain(error, order.debug))
        outcome |= {"error": output.hide(summarise(error)), "details": output.hide(details)}
    outcome["imported"] = [name for name in list(sys.modules) if name not in loaded]
    write_json(order.outcome, outcome, durable=False)


def _train(order: Order, output: Output) -> Any:
    import torch

    from runner.common.devices import usable_cores

    torch.set_num_threads(min(torch.get_num_threads(), usable_cores()))
    hooks = {}
    if order.pruning is not None:
        from runner.sweep.pruning import Prune

        hooks["_prune"] = Prune(**order.pruning)
    folder = RunFolder(order.folder)
    deadline = time.monotonic() + _SECONDS_FOR_LAST_ATTEMPT_TO_END
    while folder.lock.is_held() and time.monotonic() < deadline:
        time.sleep(0.1)
    if folder.is_run:
        return lifecycle.resume(order.folder, [], output, hooks=hooks)
    return lifecycle.train(order.config, output, hooks, order.config.prepared)
