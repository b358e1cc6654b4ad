"""The pictures and texts of a report: as many steps of each as fit into a bounded file."""

import base64
import io
from collections.abc import Iterator, Mapping

from runner.common.artefacts import Artefact, Frame
from runner.display.report.charts import Context
from runner.results.entries import RunEntry

REPORT_BYTES = 12_000_000
"""For all the runs' pictures and texts together."""
MOST_NAMES = 48
_MOST_FRAMES = 65
_FRAME_BYTES = 250_000
_MOST_CHARACTERS = 20_000
_LONGEST_SIDE = 1024


def histories(run: RunEntry, media: Mapping[str, Artefact], room: int) -> list[Context]:
    """A slider's worth for each name, in about `room` bytes."""
    shown = list(media.items())[:MOST_NAMES]
    return [_history(run, name, each["history"], room // len(shown)) for name, each in shown]


def _history(run: RunEntry, name: str, frames: list[Frame], room: int) -> Context:
    chosen: dict[int, Context] = {}
    most = min(_FRAME_BYTES, room // min(len(frames), 3))
    for place in _ever_finer(len(frames)):
        frame = frames[place]
        if (artefact := run.read_frame(frame)) is None:
            continue
        with run.noting_damage(frame["file"]):
            is_text = artefact["kind"] == "text"
            content = _cut(artefact["text"], most) if is_text else _address(artefact["png"], most)
            caption = _cut(artefact["caption"] or "", 2000)
            room -= len(content.encode()) + len(caption)
            if chosen and (room < 0 or len(chosen) == _MOST_FRAMES):
                break
            chosen[place] = {"step": frame["step"], "caption": caption, "content": content}
    in_order = [chosen[place] for place in sorted(chosen)]
    return {"title": name, "kind": frames[0]["kind"], "frames": in_order, "total": len(frames)}


def _ever_finer(count: int) -> Iterator[int]:
    """The last, the first, the middle, the quarters...: spread out, wherever one stops."""
    seen, parts = set[int](), 1
    while len(seen) < count:
        for place in (round(part * (count - 1) / parts) for part in range(parts, -1, -1)):
            if place not in seen:
                seen.add(place)
                yield place
        parts *= 2


def _cut(text: str, most: int) -> str:
    most = min(most, _MOST_CHARACTERS)
    rest = f"\n... and {len(text) - most:,} more characters in the run's folder"
    return text if len(text) <= most else text[:most] + rest


def _address(png: bytes, most: int) -> str:
    """The picture as it is stored, or as a smaller JPEG if that has over `most` bytes."""
    from PIL import Image

    content, kind, side = png, "png", _LONGEST_SIDE
    while len(content) * 4 / 3 > most and side >= 32:
        try:
            picture = Image.open(io.BytesIO(png)).convert("RGBA")
        except (OSError, SyntaxError, Image.DecompressionBombError) as error:
            raise ValueError from error
        picture.thumbnail((side, side))
        on_white, file = Image.new("RGB", picture.size, "white"), io.BytesIO()
        on_white.paste(picture, mask=picture)
        on_white.save(file, "JPEG", quality=85)
        content, kind, side = file.getvalue(), "jpeg", max(picture.size) * 2 // 3
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"
