"""TensorBoard's event files."""

import base64
import json
import re
import struct
import time
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from runner.common.artefacts import Artefact
from runner.common.files.locks import check_claims
from runner.common.status import Status
from runner.errors import import_extra
from runner.hooks.loggers import Bookmark, Row, TrackedRun, Tracker, as_table, values_in

if TYPE_CHECKING:
    from tensorboard.summary.writer.event_file_writer import EventFileWriter

_Summary = object
"""A protobuf `Summary`, or a dict of its fields, which an `Event` takes too."""
_MOST_IMAGES = 16


class TensorBoard(Tracker):
    """Writes event files to tensorboard/ in the run's folder, or to a subfolder of `dir`."""

    title = "TensorBoard"
    shares_steps = True

    def __init__(self, dir: str | None = None, rows: bool = False) -> None:
        super().__init__(rows)
        import_extra("tensorboard", "tensorboard")
        self.dir = dir
        self._writer: EventFileWriter | None = None
        self._bookmark, self._last = Bookmark(Path()), -1

    def open(self, run: TrackedRun) -> int:
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog
        from tensorboard.plugins.hparams.summary_v2 import hparams_pb
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        folder = run.folder / "tensorboard"
        if self.dir is not None:
            slug = re.sub(r"[^\w.]+", "-", run.title).strip("-.")[:80]
            folder = Path(self.dir).expanduser() / f"{slug}-{run.id}"
        _wait_for_a_later_name(folder)
        self._writer = EventFileWriter(str(folder), max_queue_size=1000)
        self._bookmark = Bookmark(folder)
        first = min(self._bookmark.read(), run.step + 1)
        self._bookmark.write(first)
        self._last = first - 1
        # This tells readers to drop what they have from `first` on: those steps come again.
        restart = SessionLog(status=SessionLog.START)
        self._writer.add_event(Event(wall_time=time.time(), step=first, session_log=restart))
        settings = {
            key: value if isinstance(value, bool | int | float | str) else json.dumps(value)
            for key, value in run.settings.items()
        }
        with self.attempt("artefacts", "the config"):
            self._write([(first, _table("config", ["key", "value"], settings.items()))])
        with self.attempt("artefacts", "the hyperparameters"):
            self._write([(first, hparams_pb(settings, trial_id=run.id))])
        return first

    def send_rows(self, rows: list[Row]) -> None:
        self._write((step, _scalars(values_in(row))) for step, row in rows)
        self._last = rows[-1][0]
        self._bookmark.write(self._last)

    def send_artefact(self, name: str, artefact: Artefact, step: int) -> None:
        images = enumerate((artefact.get("images") or [])[:_MOST_IMAGES], 1)
        summaries = [_table(name, *table)] if (table := as_table(artefact)) else []
        summaries += [_image(f"{name}/{n:02}", base64.b64decode(png)) for n, png in images if png]
        self._write((step, summary) for summary in summaries)

    def send_media(self, name: str, artefact: Artefact, step: int) -> None:
        is_text = artefact["kind"] == "text"
        summaries = [_text(name, artefact["text"]) if is_text else _image(name, artefact["png"])]
        if caption := artefact["caption"]:
            summaries.append(_text(f"{name}/caption", caption))
        self._write((step, summary) for summary in summaries)

    def close(self, status: Status) -> None:
        if self._writer:
            self._writer.close()
            self._bookmark.write(self._last + 1)

    def _write(self, summaries: Iterable[tuple[int, _Summary]]) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        assert self._writer
        check_claims(self._bookmark.folder)  # The writer opens its file by name for each flush.
        for step, summary in summaries:
            self._writer.add_event(Event(wall_time=time.time(), step=step, summary=summary))
        self._writer.flush()


def _scalars(values: dict[str, float]) -> _Summary:
    return {"value": [{"tag": name, "simple_value": value} for name, value in values.items()]}


def _image(tag: str, png: bytes) -> _Summary:
    width, height = struct.unpack(">II", png[16:24])
    image = {"width": width, "height": height, "encoded_image_string": png}
    return {"value": [{"tag": tag, "image": image}]}


def _text(tag: str, text: str) -> _Summary:
    """A text summary. TensorBoard reads Markdown, so the text goes in a code fence."""
    from tensorboard.plugins.text.summary_v2 import text_pb

    fence = "`" + max(["``", *re.findall("`+", text)], key=len)
    return text_pb(tag, f"{fence}\n{text}\n{fence}")


def _table(tag: str, columns: list[str], rows: Iterable[Iterable[object]]) -> _Summary:
    from tensorboard.plugins.text.summary_v2 import text_pb

    lines = [[_escape_markdown(value) for value in row] for row in (columns, *rows)]
    lines.insert(1, ["---"] * len(columns))
    return text_pb(tag, "\n".join(f"| {' | '.join(line)} |" for line in lines))


def _escape_markdown(value: object) -> str:
    """A cell with its Markdown escaped. An underscore within a word is harmless."""
    if isinstance(value, float):
        return f"{value:.6g}"
    syntax = r"[<>&|*`\[\]\\\n]|(?<![^\W_])_|_(?![^\W_])"
    return re.sub(syntax, lambda match: f"&#{ord(match[0])};", str(value))


def _wait_for_a_later_name(folder: Path) -> None:
    """Wait until a new event file would sort last. Names begin with the time in seconds."""
    if any(folder.glob(f"events.out.tfevents.{int(time.time()):010}.*")):
        time.sleep(1 - time.time() % 1)
