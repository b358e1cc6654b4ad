"""MLflow, through its client: the global active run stays the user's."""

import base64
import io
import json
import logging
import os
import re
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock
from PIL import Image

from runner.common.artefacts import Artefact, plain
from runner.common.files.json_files import strict
from runner.common.status import Status
from runner.common.trees import Tree
from runner.errors import import_extra
from runner.hooks.loggers import Row, TrackedRun, Tracker, as_table, values_in
from runner.store.media import safe_path

if TYPE_CHECKING:
    from mlflow.entities import Run

_STATUSES = {Status.FAILED: "FAILED", Status.INTERRUPTED: "KILLED"}
_SQLITE = "sqlite:///"
_LONGEST_VALUE = 6000


class MLflow(Tracker):
    """Sends the config, the metrics and the artefacts to MLflow.

    `tags` are set when the run is created. conf/loggers/mlflow.yaml has the others' defaults.
    """

    title = "MLflow"
    shares_steps = True

    def __init__(
        self,
        tracking_uri: str | None = None,
        experiment: str | None = None,
        tags: dict[str, object] | None = None,
        rows: bool = False,
    ) -> None:
        super().__init__(rows)
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        os.environ.setdefault("MLFLOW_ALLOW_FILE_STORE", "true")  # Only if `tracking_uri` asks.
        # MLflow's default of seven retries takes four minutes to give up on a server.
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "4")
        self._mlflow = import_extra("mlflow", "mlflow")
        self.uri = tracking_uri or os.environ.get("MLFLOW_TRACKING_URI") or f"{_SQLITE}mlflow.db"
        if self.uri.startswith(_SQLITE):
            import_extra("sqlalchemy", "mlflow")
            import_extra("alembic", "mlflow")
            self.uri = _SQLITE + str(Path(self.uri.removeprefix(_SQLITE)).expanduser().absolute())
        self.experiment = experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME") or "runner"
        self.tags = {key: str(value) for key, value in (tags or {}).items()}
        self._id = ""
        self._config: Tree = {}
        self._sent: dict[tuple[str, int], float] = {}
        self._media: Counter[tuple[str, str, int]] = Counter()
        self._listings: dict[str, list[str]] = {}

    def open(self, run: TrackedRun) -> int:
        # Trials that start together would each try to create the database's tables.
        database = self.uri.removeprefix(_SQLITE).partition("?")[0]
        lock = FileLock(f"{database}.lock") if self.uri.startswith(_SQLITE) else nullcontext()
        with _quiet(), lock:
            self._client = self._mlflow.MlflowClient(self.uri)
            found = self._find_or_create(run, self._experiment_id())
        self._id, self._config = found.info.run_id, run.config
        self._media, self._listings, self._sent = Counter(), {}, {}
        with self.attempt("status", "the run's status"):
            self._client.update_run(self._id, status="RUNNING", name=run.title)
        with self.attempt("artefacts", "the settings"):
            self._send_settings(run, found.data.params)
        # MLflow can't take a value back, but one that it has need not be sent again.
        for key in found.data.metrics:
            with self.attempt("metrics", f"a request for the earlier values of {key}"):
                history = self._client.get_metric_history(self._id, key)
                for metric in sorted(history, key=lambda each: each.timestamp):
                    self._sent[key, metric.step] = metric.value
        return 0

    def _experiment_id(self) -> str:
        if not (found := self._client.get_experiment_by_name(self.experiment)):
            try:
                return str(self._client.create_experiment(self.experiment))
            except self._mlflow.exceptions.MlflowException:  # Another trial may have been quicker.
                if not (found := self._client.get_experiment_by_name(self.experiment)):
                    raise
        return str(found.experiment_id)

    def _find_or_create(self, run: TrackedRun, experiment: str) -> "Run":
        """Find the run by its tag, as a killed run may not have stored MLflow's id, or make it."""
        if found := self._client.search_runs([experiment], f"tags.`runner.id` = '{run.id}'"):
            return found[0]
        tags = self.tags | {"runner.id": run.id, "runner.dir": str(run.folder)}
        if sweep := run.sweep:
            tags["runner.sweep"] = sweep
        return self._client.create_run(experiment, tags=tags, run_name=run.title)

    def _send_settings(self, run: TrackedRun, held: dict[str, str]) -> None:
        """Send the parameters. They can't change, so a resume's changes become resumed.* tags."""
        from mlflow.entities import Param, RunTag

        texts = {
            _key(key): (value if isinstance(value, str) else json.dumps(value))[:_LONGEST_VALUE]
            for key, value in run.settings.items()
        }
        params = [Param(key, text) for key, text in texts.items() if key not in held]
        tags = [RunTag(_key(f"resumed.{k}"), v) for k, v in texts.items() if held.get(k, v) != v]
        self._client.log_batch(self._id, params=params, tags=tags, synchronous=True)

    def send_rows(self, rows: list[Row]) -> None:
        now, metrics = int(time.time() * 1000), {}
        for step, row in rows:
            for name, value in values_in(row).items():
                place = (_key(name), step)
                if self._sent.get(place) != value:
                    metrics[place] = self._mlflow.entities.Metric(place[0], value, now, step)
        if metrics:
            self._client.log_batch(self._id, metrics=list(metrics.values()), synchronous=True)
        # The test split's row has the step and epoch of the row before it.
        self._sent.update({p: m.value for p, m in metrics.items() if p[1] == rows[-1][0]})

    def send_artefact(self, name: str, artefact: Artefact, step: int) -> None:
        content = plain(artefact)
        if artefact.get("kind") == "graph":
            content = artefact["graph"]
        elif table := as_table(artefact):
            content = {"columns": table[0], "data": table[1]}  # MLflow's format for tables.
        path = safe_path(name)
        self._client.log_dict(self._id, strict(content), f"{path}.json")
        if images := artefact.get("images"):
            with tempfile.TemporaryDirectory() as folder:
                for place, image in enumerate(images, 1):
                    if image:
                        Path(folder, f"{place:02}.png").write_bytes(base64.b64decode(image))
                self._client.log_artifacts(self._id, folder, path)

    def send_media(self, name: str, artefact: Artefact, step: int) -> None:
        """Send a picture or a text, unless MLflow has it from before a resume."""
        path, kind = safe_path(name), artefact["kind"]
        self._media[path, kind, step] += 1
        number = self._media[path, kind, step]
        stem = f"{path}/{step:08d}" + (f"-{number}" if number > 1 else "")
        texts = {f"{stem}.txt": artefact.get("text"), f"{stem}.caption.txt": artefact["caption"]}
        for file, text in texts.items():
            if text is not None and file not in self._files_at_start(path):
                self._client.log_text(self._id, text, file)
        if kind == "image":
            # MLflow takes only ASCII in a key. The separators differ between its versions.
            key = path.encode("ascii", "backslashreplace").decode().replace("\\", "_")
            start = rf"images/{key.replace('/', '[~#]')}[+%]step[+%]{step}[+%].*\.webp"
            if sum(bool(re.match(start, file)) for file in self._files_at_start("images")) < number:
                image = Image.open(io.BytesIO(artefact["png"]))
                self._client.log_image(self._id, image, key=key, step=step, synchronous=True)

    def _files_at_start(self, folder: str) -> list[str]:
        if folder not in self._listings:
            self._listings[folder] = [f.path for f in self._client.list_artifacts(self._id, folder)]
        return self._listings[folder]

    def close(self, status: Status) -> None:
        if not self._id:
            return
        with self.attempt("status", "the run's final status"):
            self._client.set_terminated(self._id, _STATUSES.get(status, "FINISHED"))
        with self.attempt("status", "the tag runner.status"):
            self._client.set_tag(self._id, "runner.status", status.value)
        with self.attempt("artefacts", "config.yaml"):
            self._client.log_dict(self._id, self._config, "config.yaml")


def _key(name: str) -> str:
    """`name`, within the characters and the length that MLflow allows in a key."""
    parts = (re.sub(r"[^\w.\- ]|^\.+", "_", part) or "_" for part in name.split("/"))
    return "/".join(parts)[:250]


@contextmanager
def _quiet() -> Iterator[None]:
    """Silence the line that a new database logs for each migration."""
    with ExitStack() as stack:
        for logger in map(logging.getLogger, ("mlflow", "alembic")):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        yield
