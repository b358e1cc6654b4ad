"""Weights & Biases."""

import base64
import html
import io
import os
import re
import subprocess
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Literal

from PIL import Image

from runner.common.artefacts import Artefact
from runner.common.secrets import hide_in_command
from runner.common.status import Status
from runner.errors import ArgumentError, RunnerError, import_extra
from runner.hooks.loggers import Bookmark, Row, TrackedRun, Tracker, as_table, values_in
from runner.store.media import safe_path

if TYPE_CHECKING:
    from wandb import Run

_SECONDS_UNTIL_WRITTEN = 30.0
"""Offline, W&B writes its file every 15 s, and a kill loses what it hasn't written."""


class WandB(Tracker):
    """Logs to W&B. Takes `rows`, and `wandb.init`'s arguments; None leaves W&B's setting.

    By default, a sweep's trials share a group.
    """

    title = "W&B"
    shares_steps = True

    def __init__(
        self,
        project: str | None = None,
        entity: str | None = None,
        group: str | None = None,
        tags: list[str] | None = None,
        mode: Literal["online", "offline", "disabled"] | None = None,
        rows: bool = False,
    ) -> None:
        super().__init__(rows)
        if mode not in (None, "online", "offline", "disabled"):
            raise ArgumentError(f"must be online, offline or disabled, not '{mode}'.", "mode")
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        self._wandb = import_extra("wandb", "wandb")
        self.options = {"project": project, "entity": entity, "group": group, "tags": tags}
        self.mode = mode
        self._session: Run | None = None
        self._owns_service = False
        self._first, self._last = 0, -1
        self._bookmark: Bookmark | None = None  # Only offline; the service knows what it has.
        self._media_at: list[tuple[str, int]] = []
        self._unwritten = (0.0, 0)  # A time, and the last step that was logged by then.

    def open(self, run: TrackedRun) -> int:
        wandb = self._wandb
        # A session that the user's own code began is theirs to end.
        self._owns_service = "WANDB_SERVICE" not in os.environ
        quiet = {"silent": True, "console": "off"}
        known = wandb.setup(wandb.Settings(**quiet, **{"mode": self.mode} if self.mode else {}))
        mode = self.mode or known.settings.mode
        online = mode not in ("offline", "dryrun", "disabled")
        # W&B would ask for a key at a prompt, under the progress bar.
        if online and not wandb.login(prompt=False, verify=False):
            raise RunnerError("not logged in: run `wandb login`, or add loggers.wandb.mode=offline")
        options = dict(self.options)
        if (sweep := run.sweep) and not (options["group"] or known.settings.run_group):
            options["group"] = sweep
        (folder := run.folder / "wandb").mkdir(parents=True, exist_ok=True)
        self._bookmark = None if online or mode == "disabled" else Bookmark(folder)
        self._session = wandb.init(
            id=run.id,
            name=run.title,
            dir=run.folder,
            mode=mode,
            resume="allow" if online else None,
            reinit="create_new" if wandb.run else None,
            config=run.config,
            allow_val_change=True,
            settings=wandb.Settings(**quiet, **_private_settings(known.settings.git_remote)),
            **options,
        )
        # W&B can't go back, so steps that it has are not sent again.
        self._first = self._session.step if online else Bookmark(folder).read()
        self._last, self._unwritten = self._first - 1, (time.monotonic(), self._first)
        return self._first

    def send_rows(self, rows: list[Row]) -> None:
        for step, row in rows:
            with self.attempt("metrics", f"the metrics of step {step:,}"):
                self._log(values_in(row), step)
        since, step = self._unwritten
        if self._bookmark and time.monotonic() - since > _SECONDS_UNTIL_WRITTEN:
            self._bookmark.write(step)
            self._unwritten = time.monotonic(), max(step, self._last)

    def _log(self, values: Mapping[str, object], step: int) -> None:
        assert self._session
        if step >= self._first:
            self._last = max(self._last, step)
            self._session.log(values, step=self._last)
        else:
            self._session.summary.update(values)

    def send_artefact(self, name: str, artefact: Artefact, step: int) -> None:
        if not (table := as_table(artefact)):
            return
        columns, rows = table[0], [list[object](row) for row in table[1]]
        if images := artefact.get("images"):
            columns = ["image", *columns]
            pictures = (each and self._image(base64.b64decode(each)) for each in images)
            rows = [[each, *row] for each, row in zip(pictures, rows, strict=True)]
        # W&B refuses a repeated heading, and a column of mixed kinds unless it is told.
        columns = [f"{c} ({n})" if c in columns[:n] else c for n, c in enumerate(columns)]
        data = self._wandb.Table(columns=columns, data=rows, allow_mixed_types=True)
        self._log({name: data}, step)

    def send_media(self, name: str, artefact: Artefact, step: int) -> None:
        """Send a picture or a text. W&B has no type for text, so that goes as HTML."""
        caption = artefact["caption"]
        if artefact["kind"] == "image":
            value = self._image(artefact["png"], caption)
        else:
            heading = f"<p>{html.escape(caption)}</p>" if caption else ""
            text = f'<pre style="white-space: pre-wrap">{html.escape(artefact["text"])}</pre>'
            value = self._wandb.Html(heading + text)
        # A name has one value a step, so further ones of that step get a number.
        self._media_at = [(n, s) for n, s in self._media_at if s == step] + [(name, step)]
        number = self._media_at.count((name, step))
        self._log({safe_path(name) + (f"-{number}" if number > 1 else ""): value}, step)

    def _image(self, png: bytes, caption: str | None = None) -> object:
        return self._wandb.Image(Image.open(io.BytesIO(png)), caption=caption)

    def close(self, status: Status) -> None:
        session, self._session = self._session, None
        try:
            if session is not None:
                with self.attempt("status", "the summary's status"):
                    session.summary["status"] = status.value
                session.finish(exit_code=int(status in (Status.FAILED, Status.INTERRUPTED)))
                if self._bookmark:
                    self._bookmark.write(self._last + 1)
        finally:
            if self._owns_service:
                self._wandb.teardown()  # W&B's helper process would outlive a forked trial.


def _private_settings(remote: str) -> dict[str, object]:
    """Settings that keep W&B from recording a secret in the command or the git remote's URL."""
    settings: dict[str, object] = {}
    if hide_in_command(sys.argv) != sys.argv:
        settings["x_disable_meta"] = True
    with suppress(OSError, subprocess.SubprocessError):
        command = ["git", "config", "--get", f"remote.{remote}.url"]
        url = subprocess.check_output(command, text=True, timeout=5).strip()
        if (bare := re.sub(r"(?<=://)[^/]*@|\?.*", "", url)) != url:
            settings["git_remote_url"] = bare
    return settings
