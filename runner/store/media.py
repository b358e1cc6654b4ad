"""Each step's pictures and texts: a file for each in artefacts/, and a line in media.jsonl."""

import re
from pathlib import Path
from typing import cast

from runner.common.artefacts import MEDIA, Artefact, Frame
from runner.common.files.atomic import PARTIAL, read_bytes, replacing, writing
from runner.common.files.json_files import to_json
from runner.errors import StoreError
from runner.store.metrics import MetricsReader, copy_of, numbered_suffixes, rows_up_to

_FILE = re.compile(r"artefacts(/[\w-]+)+\.(png|txt)")
_LONGEST_PART = 60  # Characters of up to four bytes, in a file name of up to 255.


def safe_path(name: str) -> str:
    """An artefact's name as a relative path that leads nowhere outside."""
    return "/".join(re.sub(r"[^\w-]+", "_", part) or "_" for part in name.split("/"))


class MediaFiles:
    """A run's pictures and texts. Checkpoints keep the index's `size`, for a resume to cut back."""

    def __init__(self, run: Path) -> None:
        self.run, self.index = run, run / "artefacts" / "media.jsonl"
        self.size = 0
        self.notes: list[str] = []
        self._latest: list[Frame] = []  # The frames of the last step that has any.

    def folder_of(self, name: str) -> Path:
        parts = (part[:_LONGEST_PART] for part in safe_path(name).split("/"))
        return self.index.parent.joinpath(*parts)

    def frames(self, history: bytes | None = None) -> list[Frame]:
        """The frames in the order of publishing, from the index or from `history`, a part of it."""
        reader = MetricsReader(self.index)
        blocks = reader.new_blocks() if history is None else [history]
        rows = [row for block in blocks for _, row in reader.rows_in(block)]
        frames = [frame for frame in cast(list[Frame], rows) if _is_valid(frame)]
        self.notes = reader.notes
        if len(frames) < len(rows):
            self.notes.append(f"{self.index} is damaged, so part of it is left out.")
        return frames

    def read(self, frame: Frame) -> Artefact:
        path = self.run / frame["file"]
        if not path.resolve().is_relative_to(self.index.parent.resolve()):
            raise StoreError(f"{path} is a link that leads out of the run's folder.")
        content, caption = read_bytes(path), frame["caption"]
        if frame["kind"] == "text":
            return {"kind": "text", "text": content.decode(errors="replace"), "caption": caption}
        if not (content.startswith(b"\x89PNG") and content.endswith(b"IEND\xaeB`\x82")):
            raise StoreError(f"{path} is damaged: it is not the picture that runner wrote.")
        return {"kind": "image", "png": content, "caption": caption}

    def cut_back(self, size: int) -> None:
        """Remove what was added after the index had this size."""
        self.size, self._latest = 0, []
        if not (size or self.index.exists()):
            return
        with writing(self.index):
            self.index.parent.mkdir(exist_ok=True)
            history = rows_up_to(self.index, size)
        kept = self.frames(history)
        files = {frame["file"] for frame in kept}
        for frame in [frame for frame in self.frames() if frame["file"] not in files]:
            path = self.run / frame["file"]
            with writing(path):
                path.unlink(missing_ok=True)
                for partial in path.parent.glob(f".{path.name}*{PARTIAL}"):
                    partial.unlink()
        for path in (self.index, copy_of(self.index)):
            with replacing(path, durable=False) as partial:
                partial.write_bytes(history)
        self.size = len(history)
        self._latest = [frame for frame in kept if frame["step"] == kept[-1]["step"]]

    def add(self, name: str, artefact: Artefact, step: int) -> None:
        """Store a picture or text. Several of one name and step are numbered, without copies."""
        is_text, caption = artefact["kind"] == "text", artefact["caption"]
        content = artefact["text"].encode() if is_text else artefact["png"]
        self._latest = [frame for frame in self._latest if frame["step"] == step]
        alike = (f for f in self._latest if (f["name"], f["caption"]) == (name, caption))
        earlier = (self.run / frame["file"] for frame in alike)
        folder, suffix = self.folder_of(name), "txt" if is_text else "png"
        with writing(folder):
            if any(path.exists() and path.read_bytes() == content for path in earlier):
                return
            folder.mkdir(parents=True, exist_ok=True)
        paths = (folder / f"{step:08d}{number}.{suffix}" for number in numbered_suffixes())
        path = next(path for path in paths if not path.exists())
        file = path.relative_to(self.run).as_posix()
        frame = Frame(
            step=step, name=name, kind="text" if is_text else "image", file=file, caption=caption
        )
        # The line comes first, so that no kill leaves a file which a resume doesn't know of.
        line = (to_json(frame, indent=None) + "\n").encode()
        with writing(self.index):
            if self.size and not (self.index.exists() and self.index.stat().st_size == self.size):
                self.cut_back(self.size)  # The index was deleted or edited.
            for index in (self.index, copy_of(self.index)):
                with index.open("ab") as opened:
                    opened.write(line)
        self.size += len(line)
        with replacing(path, durable=False) as partial:
            partial.write_bytes(content)
        self._latest.append(frame)


def _is_valid(frame: Frame) -> bool:
    texts = (frame.get("name"), frame.get("file"), frame.get("caption", 1) or "")
    return (
        all(isinstance(text, str) for text in texts)
        and isinstance(frame["step"], int)
        and frame.get("kind") in MEDIA
        and _FILE.fullmatch(frame["file"]) is not None
    )
