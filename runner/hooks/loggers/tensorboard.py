"""TensorBoard's event files."""

import base64
import json
import re
import struct
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from runner.common.files import read_json, write_json
from runner.common.trees import flatten
from runner.errors import StoreError, import_extra
from runner.hooks.loggers.base import Artefact, Row, Tracker, as_table, values_in

_MOST_IMAGES = 16


class TensorBoard(Tracker):
    """Writes to tensorboard/ in the run's folder, or to a folder of the run's own under `dir`."""

    title = "TensorBoard"

    def __init__(self, dir: str | None = None) -> None:
        super().__init__()
        import_extra("tensorboard", "tensorboard")
        self.dir = dir
        self._writer: Any = None

    def open(self) -> int:
        from tensorboard.compat.proto.event_pb2 import SessionLog
        from tensorboard.plugins.hparams.summary_v2 import hparams_pb
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        run, folder = self.run, self.run.folder / "tensorboard"
        if self.dir is not None:
            slug = re.sub(r"[^\w.]+", "-", run.title).strip("-.")[:80]
            folder = Path(self.dir).expanduser() / f"{slug}-{run.id}"
        _wait_for_a_later_name(folder)
        self._writer = EventFileWriter(str(folder), max_queue_size=1000)
        self._bookmark = _Bookmark(folder)
        first = min(self._bookmark.step, run.step + 1)
        self._bookmark.move(first)
        self._last = first - 1
        # This tells readers to drop what they have from `first` on: those steps come again.
        self._add(first, session_log=SessionLog(status=SessionLog.START))
        settings = {
            key: value if isinstance(value, bool | int | float | str) else json.dumps(value)
            for key, value in flatten(run.config, keep_empty=False).items()
        }
        self._add(first, summary=hparams_pb(settings, trial_id=run.id))
        self._add_table("config", ["key", "value"], list(map(list, settings.items())), first)
        self._writer.flush()
        return first

    def send_rows(self, rows: list[Row]) -> None:
        from tensorboard.compat.proto.summary_pb2 import Summary

        for row in rows:
            values = [Summary.Value(tag=k, simple_value=v) for k, v in values_in(row).items()]
            self._add(row["step"], summary=Summary(value=values))
        self._writer.flush()
        self._last = rows[-1]["step"]
        self._bookmark.move(self._last)

    def send_artefact(self, name: str, artefact: Artefact, step: int) -> None:
        from tensorboard.compat.proto.summary_pb2 import Summary

        if table := as_table(artefact):
            self._add_table(name, *table, step)
        for place, image in enumerate((artefact.get("images") or [])[:_MOST_IMAGES], 1):
            if image:
                png = base64.b64decode(image)
                width, height = struct.unpack(">II", png[16:24])
                picture = Summary.Image(width=width, height=height, encoded_image_string=png)
                value = Summary.Value(tag=f"{name}/{place:02}", image=picture)
                self._add(step, summary=Summary(value=[value]))
        self._writer.flush()

    def close(self, status: str | None) -> None:
        self._writer.close()
        if status is not None:
            self._bookmark.move(self._last + 1)

    def _add_table(self, tag: str, columns: list[str], rows: list[list[Any]], step: int) -> None:
        from tensorboard.plugins.text.summary_v2 import text_pb

        lines = [[_plain(value) for value in row] for row in (columns, *rows)]
        lines.insert(1, ["---"] * len(columns))
        text = "\n".join(f"| {' | '.join(line)} |" for line in lines)
        self._add(step, summary=text_pb(tag, text))

    def _add(self, step: int, **content: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        self._writer.add_event(Event(wall_time=time.time(), step=step, **content))


def _plain(value: Any) -> str:
    """TensorBoard reads text as Markdown. An underscore within a word is harmless."""
    if isinstance(value, float):
        return f"{value:.6g}"
    syntax = r"[<>&|*`\[\]\\\n]|(?<![^\W_])_|_(?![^\W_])"
    return re.sub(syntax, lambda match: f"&#{ord(match[0])};", str(value))


def _wait_for_a_later_name(folder: Path) -> None:
    """Event files are read in the order of their names, which begin with the time in seconds."""
    if any(folder.glob(f"events.out.tfevents.{int(time.time()):010}.*")):
        time.sleep(1 - time.time() % 1)


class _Bookmark:
    """The first step that the event files may lack."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / "sent.json"
        self.step = 0
        with suppress(StoreError, KeyError):
            self.step = int(read_json(self.path)["step"])

    def move(self, step: int) -> None:
        self.step = step
        write_json(self.path, {"step": step}, durable=False)
