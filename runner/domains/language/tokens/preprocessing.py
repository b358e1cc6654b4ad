"""Other token files, for eval and predict."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
import torch

from runner.common import arguments
from runner.data.preprocessing import Description, Inputs, Preprocessing
from runner.domains.language.sequences import prompt_batches, window_batches
from runner.domains.language.tokens.files import DTYPES, TokenFile, open_file, open_files
from runner.domains.language.tokens.survey import check_ids, survey
from runner.domains.language.tokens.windows import Stretch, TokenWindows
from runner.errors import DataError


@dataclass
class TokenIds(Preprocessing):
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
        """Consecutive windows. A shorter last one is a batch by itself."""
        file = open_file(path, self.dtype)
        for start, end in window_batches(file.length, self.context, batch_size):
            rows = self._ids(file, start, end).reshape(-1, min(self.context, end - start))
            yield Inputs(torch.from_numpy(rows), {"offset": range(start, end, self.context)})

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
        parts = [Stretch(file, 0, file.length) for file in files]
        return TokenWindows(parts, context, context, self.vocabulary)

    def _ids(self, file: TokenFile, start: int, end: int) -> np.ndarray:
        (ids,) = file.read([(start, end)])
        check_ids(file, start, ids, self.vocabulary)
        return ids.astype(np.int64)
