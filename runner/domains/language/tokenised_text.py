"""`data=text` with a pretrained model: the file as that model's tokens, in windows."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
import torch

from runner.data.array_data import ArrayData
from runner.data.cache import Prepared
from runner.data.preprocessing import Inputs
from runner.data.splits import SplitPlan, Splits
from runner.domains.language.sequences import (
    prompt_batches,
    window_batches,
    windows,
    windows_by_split,
)
from runner.domains.language.text_files import TABLES, blocks, prepared, table_prompts
from runner.domains.language.token_rows import Tokenising
from runner.errors import DataError


@dataclass
class TokenisedText(Tokenising):
    kind = "tokenised_text"

    context: int
    encoding: str | None = None

    def with_options(self, **options: object) -> Self:
        if options.keys() != {"encoding"}:
            return super().with_options(**options)
        encoding = options["encoding"]
        return replace(self, encoding=None if encoding is None else str(encoding))

    def ids(self, path: Path) -> np.ndarray:
        def prepare(encoding: str) -> Prepared[None]:
            parts = [np.array(self.encoder.bare([b])[0], np.int32) for b in blocks(path, encoding)]
            if not any(map(len, parts)):
                raise DataError(f"{path} is empty.")
            return {"ids": np.concatenate([np.array(self.encoder.before, np.int32), *parts])}, None

        made_by: dict[str, object] = {"version": 1, "tokenizer": self.encoder.digest}
        return prepared(path, self.encoding, made_by, prepare)[0]["ids"]

    def inputs(self, path: Path, batch_size: int) -> Iterator[Inputs]:
        """Consecutive windows. A shorter last one is a batch by itself."""
        ids = self.ids(path)
        for start, end in window_batches(len(ids), self.context, batch_size):
            rows = ids[start:end].astype(np.int64).reshape(-1, min(self.context, end - start))
            yield Inputs(torch.from_numpy(rows), {"offset": range(start, end, self.context)})

    def prompts(self, path: Path, batch_size: int) -> Iterator[Inputs]:
        """The whole file is one prompt, unless its ending is a table's."""
        encoder = self.encoder
        if path.suffix.lower() not in TABLES:
            ids = self.ids(path)
            shown = encoder.text(ids[len(encoder.before) :].tolist())
            return prompt_batches([(ids, shown)], self.context, batch_size)
        texts = (text for text, _ in table_prompts(path, self.encoding))
        pairs = ((np.array(encoder.before + encoder.bare([text])[0]), text) for text in texts)
        return prompt_batches(pairs, self.context, batch_size)

    def labelled(self, path: Path) -> ArrayData:
        if len(ids := self.ids(path)) < 2:
            raise DataError(f"{path} has one token, so there is no next one to predict.")
        context = min(self.context, len(ids) - 1)
        return windows(ids, [(0, len(ids))], context, context)


def load_tokenised(
    path: Path, source: str, context: int, stride: int, encoding: str | None, plan: SplitPlan
) -> Splits:
    reader = TokenisedText(source, context, encoding)
    reader.encoder.length(context, context, "data.context")
    ids = reader.ids(path)
    data = windows_by_split(ids, plan, context, stride, f"{path} has {len(ids):,} tokens")
    return Splits(
        **data,
        outputs=len(reader.encoder.tokenizer),
        preprocessing=reader.with_source_files([path]),
        fingerprint=hashlib.sha256(ids.data).hexdigest(),
        vouched=list(data),
    )
