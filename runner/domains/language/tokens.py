"""`data=tokens`: files of token ids, in windows whose targets are the next ids."""

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Self

import numpy as np

from runner.common import arguments, findings
from runner.common.types import Data
from runner.data.preprocessing import Description, Inputs, Preprocessing
from runner.data.splits import SplitOptions, SplitPlan, Splits
from runner.domains.language import sequences
from runner.domains.language.sequences import prompt_batches, window_batches
from runner.domains.language.token_files import (
    DTYPES,
    Paths,
    Segment,
    Survey,
    TokenFile,
    TokenWindows,
    check_ids,
    open_file,
    open_files,
    segments,
    survey,
)
from runner.errors import ConfigError, DataError, warn
from runner.integrations.hf.processors import keeps_processor, token_limits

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
