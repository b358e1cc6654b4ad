"""`data=tokens`: files of token ids, in windows whose targets are the next ids."""

import glob
import hashlib
import math
import os
import re
import struct
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, chain
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from runner.common import arguments, findings
from runner.common.types import Data
from runner.common.words import natural_order, override
from runner.data.preprocessing import Description, Inputs, Preprocessing
from runner.data.splits import SplitOptions, SplitPlan, Splits
from runner.domains.language import sequences
from runner.domains.language.sequences import prompt_batches, window_batches
from runner.errors import ConfigError, DataError, warn
from runner.integrations.hf.processors import keeps_processor, token_limits

MOST_READ = 2**22
"""The most tokens of each split that `survey` reads."""
_BLOCK = 2**14
_LARGEST_VOCABULARY = 2**20
"""The default limit on ids. Two narrow ids that are misread as one wide id exceed it."""
Paths = str | Path | Sequence[str | Path]
DTYPES = ("uint8", "uint16", "uint32", "int16", "int32", "int64")
_SUFFIXES = (".bin", ".npy")
_SPLIT_WORD = re.compile(r"(?<![a-z])(train|val|test)(?:ing|id|idation)?(?![a-z])")
_TEXT_SUFFIXES = (".txt", ".md", ".csv", ".tsv", ".json", ".jsonl")
_LLM_C_DTYPES, _LLM_C_HEADER = {20240520: "<u2", 20240801: "<u4"}, 1024
"""llm.c's files start with one of these numbers, a version and the number of tokens."""
_ARCHIVES = (b"\x1f\x8b\x08", b"PK\x03\x04", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd", b"PAR1", b"ARROW1")
_KEYS = {"train": "data.path", "val": "data.val_path", "test": "data.test_path"}


@keeps_processor
def load_tokens(
    path: Paths,
    *,
    val_path: Paths | None = None,
    test_path: Paths | None = None,
    dtype: str | None = None,
    vocabulary: int | None = None,
    context: int = 256,
    stride: int | None = None,
    split: SplitOptions | None = None,
    pretrained: str | None = None,
    pretrained_config: Mapping[str, object] | None = None,
) -> Splits:
    """Open token files as splits. Time and memory don't depend on the files' size.

    A file is raw ids, .npy, or in llm.c's format. conf/data/tokens.yaml describes the options.
    """
    arguments.whole_number("data.context", context)
    stride = arguments.whole_number("data.stride", context if stride is None else stride)
    dtype = None if dtype is None else arguments.one_of("data.dtype", dtype, DTYPES)
    if vocabulary is not None:
        arguments.whole_number("data.vocabulary", vocabulary, least=2)
    if pretrained:
        vocabulary = _vocabulary_for_model(pretrained, pretrained_config or {}, vocabulary, context)
    given = zip(_KEYS, (path, val_path, test_path), strict=True)
    files = {name: open_files(_KEYS[name], each, dtype) for name, each in given if each is not None}
    if "train" not in files:
        raise ConfigError("data.path must name the token files to train on.")
    paths = {name: {file.path.resolve() for file in each} for name, each in files.items()}
    # Naming exactly the training files again is deliberate. A partial overlap is a mistake.
    same_as_train = [name for name in paths if name != "train" and paths[name] == paths["train"]]
    _refuse_shared({name: each for name, each in files.items() if name not in same_as_train})
    surveys = [survey(each, vocabulary) for each in files.values()]
    vocabulary = vocabulary or _estimated_vocabulary(surveys)
    data: dict[str, Data] = {}
    passages: dict[str, list[sequences.Passage]] = {}
    for name, parts in _segments_by_split(files, SplitPlan.of(split)).items():
        if (longest := max((end - start for _, start, end in parts), default=0)) <= context:
            lower = f", or set data.context={longest - 1}" if longest > 1 else ""
            raise DataError(
                f"The {name} split has at most {longest:,} tokens in one file, but a row needs "
                f"{context + 1:,}. Give more tokens{lower}."
            )
        if short := [f for f in files.get(name, ()) if f.length <= context]:
            warn(f"{len(short):,} {name} files are too short for a row, such as {short[0].path}.")
        step = stride if name == "train" else context
        data[name] = TokenWindows(parts, context, step, vocabulary)
        if name not in same_as_train:
            passages[name] = [(part.end - part.start, part.read) for part in parts]
    fix = "Remove the repeated documents, or hold out others: data.val_path."
    sequences.check_held_out(passages, fix)
    digests = [(name, each.digest) for name, each in zip(files, surveys, strict=True)]
    reader = TokenIds(vocabulary, context, dtype)
    return Splits(
        **data,
        outputs=vocabulary,
        preprocessing=reader.with_source_files(chain(*paths.values())),
        fingerprint=hashlib.sha256(repr(digests).encode()).hexdigest(),
        vouched=list(data),
    )


@dataclass(frozen=True)
class TokenFile:
    path: Path
    dtype: np.dtype[np.integer]
    offset: int
    """The bytes before the first id."""
    shape: tuple[int, ...]
    stamp: tuple[int, int]
    """The file's size and modification time."""

    @property
    def length(self) -> int:
        return math.prod(self.shape)

    def read(self, spans: Sequence[tuple[int, int]]) -> list[np.ndarray]:
        """The ids from each start to each end.

        A memory map would count as the process's memory once touched, and would kill the process
        if the file were truncated. No file stays open, so there may be any number of shards.
        """
        size = self.dtype.itemsize
        try:
            with self.path.open("rb") as file:
                parts = []
                for start, end in spans:
                    file.seek(self.offset + start * size)
                    parts.append(file.read((end - start) * size))
                is_same = _stamp(os.fstat(file.fileno())) == self.stamp
        except OSError as error:
            raise DataError(f"{self.path} can't be read: {error.strerror}.") from None
        if not is_same:
            raise DataError(
                f"{self.path} was changed while it was in use, so nothing more is read from it. "
                "Put its earlier content back and resume, or start a new run."
            )
        return [np.frombuffer(part, self.dtype) for part in parts]


class Segment(NamedTuple):
    file: TokenFile
    start: int
    end: int

    def read(self, start: int, end: int) -> np.ndarray:
        """The ids from `start` to `end`, which count from the segment's start."""
        return self.file.read([(self.start + start, self.start + end)])[0]


class Survey(NamedTuple):
    """What a bounded sample of a split's tokens shows."""

    digest: str
    """A hash of the files' lengths and the sampled ids, but not of their names or types."""
    largest: int
    is_whole: bool


class TokenWindows(Dataset[tuple[Tensor, Tensor]]):
    """Rows of `context` ids, with the next ids as targets. A row stays within its segment.

    Nothing is stored for a row, so there may be billions.
    """

    shuffles_lazily = True
    """The loader computes each position of the shuffled order, and doesn't store the order."""

    def __init__(
        self, parts: Sequence[Segment], context: int, stride: int, vocabulary: int
    ) -> None:
        self.parts, self.context, self.stride, self.vocabulary = parts, context, stride, vocabulary
        rows = (len(range(part.start, part.end - context, stride)) for part in parts)
        self._first_rows = [0, *accumulate(rows)]

    def __len__(self) -> int:
        return self._first_rows[-1]

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        return self.__getitems__([range(len(self))[index]])[0]

    def __getitems__(self, indices: list[int]) -> list[tuple[Tensor, Tensor]]:
        wanted: dict[int, dict[int, int]] = defaultdict(dict)  # By segment, each row's start.
        for row, index in enumerate(indices):
            number = bisect_right(self._first_rows, index) - 1
            within = (index - self._first_rows[number]) * self.stride
            wanted[number][row] = self.parts[number].start + within
        ids = np.empty((len(indices), self.context + 1), np.int64)
        for number, starts in wanted.items():
            file = self.parts[number].file
            spans = [(start, start + self.context + 1) for start in starts.values()]
            for (row, start), read in zip(starts.items(), file.read(spans), strict=True):
                check_ids(file, start, read, self.vocabulary)
                ids[row] = read
        rows = torch.from_numpy(ids)
        return list(zip(rows[:, :-1], rows[:, 1:], strict=True))


def segments(files: Sequence[TokenFile], spans: Sequence[tuple[int, int]]) -> list[Segment]:
    """Where these spans of the files, taken end to end, lie in each."""
    offsets = [0, *accumulate(file.length for file in files)]
    every = (
        Segment(file, max(0, start - offset), min(file.length, end - offset))
        for start, end in spans
        for file, offset in zip(files, offsets, strict=False)
    )
    return [each for each in every if each.start < each.end]


def survey(files: Sequence[TokenFile], vocabulary: int | None) -> Survey:
    """Check all of a small split, or evenly spaced blocks that include each file's two ends."""
    total, digest, largest = sum(file.length for file in files), hashlib.sha256(), 0
    size = max(256, min(_BLOCK, MOST_READ // (2 * len(files))))
    for file in files:
        digest.update(f"{file.length} ".encode())
        blocks = max(2, MOST_READ * file.length // max(1, total * size))
        spans = [(0, file.length)]
        if total > MOST_READ and blocks * size < file.length:
            starts = (n * (file.length - size) // (blocks - 1) for n in range(blocks))
            spans = [(start, start + size) for start in starts]
        for (start, _), ids in zip(spans, file.read(spans), strict=True):
            check_ids(file, start, ids, vocabulary)
            digest.update(ids.astype("<u4").data)
            largest = max(largest, int(ids.max(initial=0)))
    return Survey(digest.hexdigest(), largest, total <= MOST_READ)


def check_ids(file: TokenFile, start: int, ids: np.ndarray, vocabulary: int | None) -> None:
    """Refuse an id out of range, which on a GPU would end the process without naming it."""
    limit = vocabulary or _LARGEST_VOCABULARY
    if not len(ids) or 0 <= int(ids.min()) <= int(ids.max()) < limit:
        return
    place, value = next((n, each) for n, each in enumerate(ids.tolist()) if not 0 <= each < limit)
    found = f"Token {start + place:,} of {file.path} is {value:,}"
    if not 0 <= value < _LARGEST_VOCABULARY:
        raise DataError(
            f"{found}, which is no likely id. Check that the file holds {file.dtype.name} "
            "(data.dtype), and set data.vocabulary."
        )
    raise DataError(
        f"{found}, but the vocabulary has only {limit:,} ids. Check that the model's tokenizer "
        "made all the files, and train with its size as data.vocabulary."
    )


def open_files(key: str, paths: Paths, dtype: str | None) -> list[TokenFile]:
    """Open the files that the setting `key` gave. A folder's or a pattern's are sorted."""
    listed = paths if isinstance(paths, Sequence) and not isinstance(paths, str) else [paths]
    if not listed:
        raise ConfigError(f"{key} is an empty list. Name a file.")
    return [open_file(path, dtype) for each in listed for path in _find_files(key, str(each))]


def open_file(path: Path, dtype: str | None) -> TokenFile:
    """Open a token file. `dtype` is for a raw file; a header's own takes precedence."""
    if not path.is_file():
        raise DataError(f"{path} {'is no plain file' if path.exists() else 'does not exist'}.")
    try:
        with path.open("rb") as file:
            head, about = file.read(4096), os.fstat(file.fileno())
    except OSError as error:
        raise DataError(f"{path} can't be read: {error.strerror}.") from None
    if not head:
        raise DataError(f"{path} is empty.")
    magic, _, stated = struct.unpack("<3I", head[:12].ljust(12, b"\0"))
    if head.startswith(b"\x93NUMPY"):
        kind, offset, shape = _npy_layout(path)
    elif magic in _LLM_C_DTYPES:
        kind, offset, shape = np.dtype(_LLM_C_DTYPES[magic]), _LLM_C_HEADER, (stated,)
    else:
        kind, offset = _raw_dtype(path, head, dtype), 0
        shape = (about.st_size // kind.itemsize,)
        if about.st_size % kind.itemsize:
            raise DataError(
                f"{path} has {about.st_size:,} bytes, which is no whole number of {dtype} ids. "
                "Check data.dtype, and that the file is complete."
            )
    if offset + (length := math.prod(shape)) * kind.itemsize > about.st_size:
        raise DataError(f"{path} is cut short: its header counts {length:,} tokens. Copy it again.")
    return TokenFile(path.absolute(), kind, offset, shape, _stamp(about))


def _stamp(about: os.stat_result) -> tuple[int, int]:
    return about.st_size, about.st_mtime_ns


def _find_files(key: str, name: str) -> list[Path]:
    path = Path(name).expanduser()
    if path.is_dir():
        found = [each for each in path.glob("[!.]*") if each.suffix.lower() in _SUFFIXES]
        problem = f"is a folder without {' or '.join(_SUFFIXES)} files"
    elif path.exists():
        return [path]
    else:
        found = [Path(each) for each in glob.glob(str(path), recursive=True)]  # noqa: PTH207
        problem = "matches no file" if glob.has_magic(name) else "does not exist"
    found = sorted(filter(Path.is_file, found), key=lambda file: natural_order(str(file)))
    if not found:
        raise DataError(f"{key} is {name}, which {problem}.")
    kinds = {kind for each in found for kind in _SPLIT_WORD.findall(each.stem.lower())[-1:]}
    if len(kinds) > 1:
        example = path / "*train*" if path.is_dir() else path.with_name("*train*")
        raise DataError(
            f"{key} is {name}, which has {' and '.join(sorted(kinds))} files. Give each split its "
            f"own, as in {override('data.path', f'{example}{found[0].suffix}')}, or list the files."
        )
    return found


def _npy_layout(path: Path) -> tuple[np.dtype[np.integer], int, tuple[int, ...]]:
    try:
        array = np.lib.format.open_memmap(path, "r")
    except Exception as error:  # A damaged header can fail in any way.
        raise DataError(f"{path} is not a whole .npy file of numbers: {error}") from None
    if array.dtype.kind not in "iu" or not array.flags.c_contiguous or not array.ndim:
        order = " by columns" if np.isfortran(array) else ""
        found = f"{array.dtype} of shape {array.shape}{order}"
        raise DataError(f"{path} holds {found}. Save the ids as one row of integers.")
    return array.dtype, array.offset, array.shape


def _raw_dtype(path: Path, head: bytes, dtype: str | None) -> np.dtype[np.integer]:
    if head.startswith(_ARCHIVES):
        raise DataError(
            f"{path} is an archive or a table. Save its ids with numpy's save or tofile."
        )
    # Wide ids are full of control characters. Short or UTF-16 text shows only in the suffix.
    is_printable = len(head) >= 64 and not re.search(rb"[\x00-\x08\x0e-\x1f]", head)
    if dtype != "uint8" and (is_printable or path.suffix.lower() in _TEXT_SUFFIXES):
        raise DataError(
            f"{path} is text, not token ids. Tokenise it first, or train on its characters with "
            "data=text, or on its bytes with data.dtype=uint8."
        )
    if dtype is None:
        raise ConfigError(
            f"{path} doesn't say what type its ids have. Name it: data.dtype=uint16 for nanoGPT's "
            "files, or uint32 if the vocabulary is above 65,536."
        )
    kind = np.dtype(dtype).newbyteorder("<")
    ids = np.frombuffer(head, kind, len(head) // kind.itemsize)
    # If wide ids are read as two narrow ones, every second value is an upper half, below 4.
    if len(ids) >= 64 and ids[1::2].max() < 4 and ids[::2].max() >= 16:
        raise DataError(
            f"Read as {dtype}, every second id of {path} is about 0, so its ids must be wider. "
            f"Try data.dtype={ {1: 'uint16', 2: 'uint32'}.get(kind.itemsize, 'int64') }."
        )
    return kind


@dataclass
class TokenIds(Preprocessing):
    """Reads other token files, for eval and predict."""

    kind = "token_ids"
    variable_length = True

    vocabulary: int
    context: int
    dtype: str | None = None

    def describe(self) -> Description:
        return super().describe() | {
            "steps": [
                "encode the text with the tokenizer that made the training files",
                "cut into rows of at most `context` ids, as int64 of shape (batch, length)",
            ],
        }

    def with_options(self, **options: object) -> Self:
        dtype = options.pop("dtype", self.dtype)
        super().with_options(**options)
        checked = None if dtype is None else arguments.one_of("data.dtype", dtype, DTYPES)
        return replace(self, dtype=checked)

    def inputs(self, path: Path, batch_size: int) -> Iterator[Inputs]:
        file = open_file(path, self.dtype)
        passage = file.length, partial(self._ids, file)
        for rows, offsets in window_batches(passage, self.context, batch_size):
            yield Inputs(rows, {"offset": offsets})

    def prompts(self, path: Path, batch_size: int) -> Iterator[Inputs]:
        """The file is one prompt, or each row is one if it is a .npy file with rows."""
        file = open_file(path, self.dtype)
        width = file.shape[-1]
        starts = range(0, file.length, max(1, width))
        ids = (self._ids(file, start, start + width) for start in starts)
        return prompt_batches(((each, each.tolist()) for each in ids), self.context, batch_size)

    def labelled(self, path: Path) -> TokenWindows:
        files = open_files("data.path", path, self.dtype)
        survey(files, self.vocabulary)
        if (context := min(self.context, max(file.length for file in files) - 1)) < 1:
            raise DataError(f"{path} has no token after its first, so there is none to predict.")
        parts = [Segment(file, 0, file.length) for file in files]
        return TokenWindows(parts, context, context, self.vocabulary)

    def _ids(self, file: TokenFile, start: int, end: int) -> np.ndarray:
        (ids,) = file.read([(start, end)])
        check_ids(file, start, ids, self.vocabulary)
        return ids.astype(np.int64)


def _vocabulary_for_model(
    model: str, changes: Mapping[str, object], vocabulary: int | None, context: int
) -> int | None:
    """The vocabulary, which is the model's unless a smaller one is given."""
    ids, positions = token_limits(model, changes)
    if positions and context > positions:
        raise ConfigError(
            f"data.context is {context:,}, but {model} has only {positions:,} positions. "
            f"Set data.context={positions}."
        )
    if ids and vocabulary and vocabulary > ids:
        raise ConfigError(
            f"data.vocabulary is {vocabulary:,}, but {model} has only {ids:,} ids. Use its "
            "tokenizer, or start from random weights: model.pretrained=false "
            f"model.config.vocab_size={vocabulary}."
        )
    return vocabulary or ids


def _refuse_shared(files: Mapping[str, list[TokenFile]]) -> None:
    owners: dict[object, str] = {}
    for name, file in ((name, file) for name, each in files.items() for file in each):
        if (owner := owners.setdefault(file.path.resolve(), name)) != name:
            raise DataError(
                f"Both {_KEYS[owner]} and {_KEYS[name]} include {file.path}, so the {name} split "
                "would not be held out. Narrow one of them."
            )


def _estimated_vocabulary(surveys: list[Survey]) -> int:
    largest = max(1, *(each.largest for each in surveys))
    if all(each.is_whole for each in surveys):
        return largest + 1
    rounded = 1 << largest.bit_length()  # Room for the rare ids that the sample has missed.
    findings.decide(
        f"The largest id in a sample of the tokens is {largest:,}, so the vocabulary is taken to "
        f"be {rounded:,} (data.vocabulary)."
    )
    return rounded


def _segments_by_split(
    files: Mapping[str, list[TokenFile]], plan: SplitPlan
) -> dict[str, list[Segment]]:
    if "val" in files and plan.folds > 1:
        raise DataError("With data.val_path there are no folds. Use sweep.seeds to repeat a run.")
    plan = replace(
        plan, val=0 if "val" in files else plan.val, test=0 if "test" in files else plan.test
    )
    spans = sequences.split_spans(sum(file.length for file in files["train"]), plan)
    whole = {name: [Segment(f, 0, f.length) for f in each] for name, each in files.items()}
    return whole | {name: segments(files["train"], each) for name, each in spans.items()}
