"""MLflow, through its client: the global active run stays the user's."""

import base64
import json
import logging
import os
import re
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from runner.common.files import strict
from runner.common.trees import flatten
from runner.errors import import_extra
from runner.hooks.loggers.base import Artefact, Row, Tracker, as_table, values_in

_STATUSES = {"failed": "FAILED", "interrupted": "KILLED", None: "FAILED"}
_SQLITE = "sqlite:///"
_LONGEST_VALUE = 6000


class MLflow(Tracker):
    """`tracking_uri` defaults to MLFLOW_TRACKING_URI, and then to ./mlflow.db."""

    title = "MLflow"

    def __init__(
        self,
        tracking_uri: str | None = None,
        experiment: str | None = None,
        tags: dict[str, Any] | None = None,
    ) -> None:
        super().__init__()
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        # Its own seven retries take four minutes to find that a server is down.
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "4")
        import_extra("mlflow", "mlflow")
        self.uri = tracking_uri or os.environ.get("MLFLOW_TRACKING_URI") or f"{_SQLITE}mlflow.db"
        if self.uri.startswith(_SQLITE):
            import_extra("sqlalchemy", "mlflow")
            import_extra("alembic", "mlflow")
            self.uri = _SQLITE + str(Path(self.uri.removeprefix(_SQLITE)).expanduser().absolute())
        self.experiment = experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME") or "runner"
        self.tags = {key: str(value) for key, value in (tags or {}).items()}
        self._id = ""

    def open(self) -> int:
        from mlflow import MlflowClient

        with _quiet(), self._alone():
            self._client = MlflowClient(self.uri)
            found = self._find_or_create(self._experiment_id())
        self._id = found.info.run_id
        self._client.update_run(self._id, status="RUNNING", name=self.run.title)
        self._send_settings(found.data.params)
        # MLflow can't take a value back, but one that it has need not be sent again.
        self._held = {
            (key, metric.step): metric.value
            for key in found.data.metrics
            for metric in sorted(
                self._client.get_metric_history(self._id, key), key=lambda each: each.timestamp
            )
        }
        return 0

    def _alone(self) -> Any:
        """Trials that start together would each try to create the database's tables."""
        from filelock import FileLock

        if not self.uri.startswith(_SQLITE):
            return nullcontext()
        return FileLock(self.uri.removeprefix(_SQLITE).partition("?")[0] + ".lock")

    def _experiment_id(self) -> str:
        from mlflow.exceptions import MlflowException

        if found := self._client.get_experiment_by_name(self.experiment):
            return str(found.experiment_id)
        try:
            return str(self._client.create_experiment(self.experiment))
        except MlflowException:  # Another trial may have been quicker.
            if found := self._client.get_experiment_by_name(self.experiment):
                return str(found.experiment_id)
            raise

    def _find_or_create(self, experiment: str) -> Any:
        """By a tag, so that it needs nothing that a killed run may have failed to store."""
        run = self.run
        if found := self._client.search_runs([experiment], f"tags.`runner.id` = '{run.id}'"):
            return found[0]
        tags = self.tags | {"runner.id": run.id, "runner.dir": str(run.folder)}
        if sweep := run.sweep:
            tags["runner.sweep"] = f"{sweep.get('name')}-{sweep.get('id')}"
        return self._client.create_run(experiment, tags=tags, run_name=run.title)

    def _send_settings(self, held: dict[str, str]) -> None:
        """A parameter can't change, so what a resume changed becomes the tag resumed.<key>."""
        from mlflow.entities import Param, RunTag

        texts = {
            _key(key): (value if isinstance(value, str) else json.dumps(value))[:_LONGEST_VALUE]
            for key, value in flatten(self.run.config, keep_empty=False).items()
        }
        params = [Param(key, text) for key, text in texts.items() if key not in held]
        tags = [RunTag(_key(f"resumed.{k}"), v) for k, v in texts.items() if held.get(k, v) != v]
        self._client.log_batch(self._id, params=params, tags=tags, synchronous=True)

    def send_rows(self, rows: list[Row]) -> None:
        from mlflow.entities import Metric

        now, metrics = int(time.time() * 1000), {}
        for row in rows:
            for name, value in values_in(row).items():
                place = (_key(name), row["step"])
                if self._held.get(place) != value:
                    metrics[place] = Metric(place[0], value, now, row["step"])
        # The test split's row has the step and epoch of the row before it.
        self._held.update({p: m.value for p, m in metrics.items() if p[1] == rows[-1]["step"]})
        if metrics:
            self._client.log_batch(self._id, metrics=list(metrics.values()), synchronous=True)

    def send_artefact(self, name: str, artefact: Artefact, step: int) -> None:
        content = artefact["graph"] if artefact.get("kind") == "graph" else artefact
        if artefact.get("kind") != "graph" and (table := as_table(artefact)):
            content = {"columns": table[0], "data": table[1]}  # As MLflow keeps its tables.
        path = "/".join(re.sub(r"[^\w-]+", "_", part) or "_" for part in name.split("/"))
        self._client.log_dict(self._id, strict(content), f"{path}.json")
        if images := artefact.get("images"):
            with tempfile.TemporaryDirectory() as folder:
                for place, image in enumerate(images, 1):
                    if image:
                        Path(folder, f"{place:02}.png").write_bytes(base64.b64decode(image))
                self._client.log_artifacts(self._id, folder, path)

    def close(self, status: str | None) -> None:
        if not self._id:
            return
        if status is not None:
            self._client.log_dict(self._id, self.run.config, "config.yaml")
            self._client.set_tag(self._id, "runner.status", status)
        self._client.set_terminated(self._id, _STATUSES.get(status, "FINISHED"))


def _key(name: str) -> str:
    """Within the characters and the length that MLflow takes."""
    parts = (re.sub(r"[^\w.\- ]|^\.+", "_", part) or "_" for part in name.split("/"))
    return "/".join(parts)[:250]


@contextmanager
def _quiet() -> Iterator[None]:
    """Creating a database logs a line for each migration."""
    loggers = [logging.getLogger(name) for name in ("mlflow", "alembic")]
    levels = [logger.level for logger in loggers]
    for logger in loggers:
        logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)
