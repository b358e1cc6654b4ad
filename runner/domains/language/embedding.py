"""`task=embedding`: a vector for each text, trained to bring a query near its own document."""

from __future__ import annotations

import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, nn

from runner.common import findings
from runner.common.arguments import one_of
from runner.common.types import Batch, Json, ModelOutput
from runner.domains.language.retrieval import NO_TEXT, SIMILARITIES, Collected, Corpus
from runner.errors import ConfigError, DataError
from runner.integrations.hf.pooling import EMBEDDING, Normalize, Pooling
from runner.integrations.hf.targets import TextTargets
from runner.tasks.base import BatchResult, NamedTensors, SplitEvents, Task, ValidationModel
from runner.tasks.batches import call, main_output
from runner.tasks.decoders import Columns, Decoder, Names
from runner.tasks.losses import Loss

if TYPE_CHECKING:
    from runner.inference.load import Trained
    from runner.integrations.hf.export_checks import Opening

_SCALE = 20.0
_KEYS = ("input_ids", "attention_mask", "target", "labels")


class Embedding(Task, SplitEvents):
    """Each query picks its document from those of the step's batch, or of the held-out split.

    A batch has the queries' `input_ids` and `attention_mask`, shaped (N, T). `target` (N, D, T) has
    the ids of each row's document and negatives, with padding as `~id`. `labels` (N, 1 + D) has a
    number for each of these texts: the same for the same text, and 0 for a missing negative.

    Args:
        similarity: cosine, dot, euclidean or manhattan. By default, the model's own.
        scale: Multiplies similarities into logits. By default 20 for unit vectors, and otherwise 1.
    """

    targets = TextTargets.EMBEDDING
    counts_outputs = False
    predicts_without_state = True
    similarity: str | None = None
    scale: float | None = None
    _held_out: Collected | None = None
    _has_had_negatives = False

    def __init__(
        self,
        loss: Loss | None = None,
        val_loss: Loss | None = None,
        evaluate_training: bool = False,
        ema: float | None = None,
        val_model: ValidationModel | None = None,
        similarity: str | None = None,
        scale: float | None = None,
    ) -> None:
        super().__init__(loss, val_loss, evaluate_training, ema, val_model)
        if scale is not None and not scale > 0:
            raise ConfigError(f"task.scale must be above 0, but is {scale}.")
        self.similarity, self.scale = similarity, scale

    def prepare(self, model: nn.Module, device: torch.device) -> None:
        super().prepare(model, device)
        pooling = Pooling.of(model)
        own = self.similarity or (pooling.similarity if pooling else "cosine")
        self.similarity = one_of("task.similarity", own, SIMILARITIES)
        is_normalised = pooling and len(pooling.steps) and isinstance(pooling.steps[-1], Normalize)
        if self.scale is None:
            self.scale = _SCALE if own == "cosine" or is_normalised else 1.0

    def process(self, model: nn.Module, batch: Batch, loss: Loss) -> BatchResult:
        if not (isinstance(batch, Mapping) and batch.keys() >= set(_KEYS)):
            raise DataError(
                "task=embedding needs data=table with data.query and data.document, or batches "
                f"that are dicts of {', '.join(_KEYS)}, as runner.tasks.Embedding describes."
            )
        labels, own = batch["labels"], self._embed_batch(model, batch)
        if self._held_out is None:
            corpus = Corpus(self.whole_batch(own))
            self._has_had_negatives |= len(corpus.documents) > 1
        else:  # Only the loss of the whole split is reported, by `finish_evaluation`.
            corpus = Corpus(own)
            if self.held_out_rows:
                self._held_out.add(**own)
        places = torch.searchsorted(own["known"], labels).clamp(max=len(own["known"]) - 1)
        vectors, extras = own["vectors"][places], {"similarity": self.similarity}
        mean = self._mean_loss(corpus, loss, corpus.copies)
        mean = mean if self._held_out is None else mean * 0  # It would depend on the passes.
        return BatchResult(mean, output=vectors, target=labels, extras=extras)

    def similarities(self, queries: Tensor, documents: Tensor) -> Tensor:
        """The logits (Q, D) that `compare` gets, with the index of each query's document."""
        similarity = SIMILARITIES[self.similarity or "cosine"]
        return similarity(queries, documents) * (self.scale or _SCALE)

    def after_step(self, model: nn.Module) -> None:
        super().after_step(model)
        if self._has_had_negatives or (counter := self.counter) is None:
            return
        if counter.step + 1 in (counter.steps_per_epoch, counter.total_steps):
            findings.fail(
                "no_negatives",
                "Each step has had only one document, so it has no negatives, and nothing "
                "is learnt. Raise loader.batch_size or trainer.accumulate, or set data.negative.",
            )

    def start_evaluation(self, name: str) -> None:
        self._held_out = Collected()

    def finish_evaluation(self) -> dict[str, float]:
        """A loss over the whole split, which the batch size and the rows' order can't change."""
        held_out, self._held_out = self._held_out, None
        if held_out is None:
            return {}
        corpus = Corpus(self.whole_batch(held_out.rows()))
        once = torch.ones_like(corpus.copies)
        return {"loss": self._mean_loss(corpus, self.val_loss or self.loss, once).item()}

    def predict(self, output: ModelOutput) -> Tensor:
        is_named = isinstance(output, Mapping) and EMBEDDING in output
        vectors = output[EMBEDDING] if is_named else output
        is_states = isinstance(vectors, Mapping) and "last_hidden_state" in vectors
        if is_states or (vectors := main_output(vectors)).dim() != 2:
            raise DataError(
                "task=embedding needs one vector for each text, shaped (rows, size). Pool the "
                "tokens' states in the model's forward, or use model=hf."
            )
        return vectors.float()

    def make_decoder(self, classes: Names = None, target_names: Names = None) -> Decoder:
        return EmbeddingDecoder(self)

    def _embed_batch(self, model: nn.Module, batch: Mapping[str, Tensor]) -> NamedTensors:
        """The batch as `Corpus` takes it, from one call of the model on its distinct texts."""
        tokens = torch.cat([_marked(batch)[:, None], batch["target"]], dim=1).flatten(0, 1)
        place_of = dict(zip(batch["labels"].flatten().tolist(), range(len(tokens)), strict=True))
        known = sorted(place_of.keys() - {NO_TEXT})
        earlier = self._held_out.vectors if self._held_out else {}
        # Under FSDP, every process must call the model for every batch.
        new = [label for label in known if label not in earlier] or known[:1]
        vectors = self.predict(_run(model, tokens[[place_of[label] for label in new]]))
        if len(new) < len(known):
            fresh = dict(zip(new, vectors, strict=True))
            vectors = torch.stack([fresh[n] if n in fresh else earlier[n] for n in known])
        labels = batch["labels"]
        return {"labels": labels, "known": labels.new_tensor(known), "vectors": vectors}

    def _mean_loss(self, corpus: Corpus, loss: Loss, copies: Tensor) -> Tensor:
        """The loss with that many `copies` of each document, which one column stands for.

        In training they count, so that a frequent document isn't favoured just for being so.
        """
        sums, rows, shifts = [], 0, copies.log()
        with torch.autocast(corpus.queries.device.type, enabled=False):  # Scaled logits need fp32.
            for queries, target, relevant in corpus.by_row():
                logits = self.similarities(queries, corpus.documents) + shifts
                # A query's other documents are neither its target nor negatives.
                logits = logits.masked_fill(relevant.scatter(1, target[:, None], False), -torch.inf)
                mean = self.compare(logits, target, None, loss).loss
                sums.append(mean * len(target) + shifts[target].sum())  # One copy is the target.
                rows += len(target)
        return torch.stack(sums).sum() / rows


class EmbeddingDecoder(Decoder):
    main_column = "embedding"
    output_is = prediction_is = "a vector for each text"
    gives_sequences = True
    task: Embedding

    def run_model(self, model: nn.Module, inputs: Batch) -> ModelOutput:
        distinct, places = _marked(inputs).unique(dim=0, return_inverse=True)
        return self.task.predict(_run(model, distinct))[places]

    def values(self, output: ModelOutput) -> np.ndarray:
        return output.cpu().numpy()

    def columns(self, values: np.ndarray, output: ModelOutput) -> Columns:
        return {self.main_column: values.tolist()}

    def exported(self, output: ModelOutput, predictions: bool) -> dict[str, Tensor]:
        return {EMBEDDING: self.task.predict(output)}

    def constants(self, predictions: bool) -> dict[str, Json]:
        return {"similarity": self.task.similarity}

    def complete_export(self, trained: Trained, folder: Path) -> Opening:
        """Make a folder of `--format hf` one that sentence-transformers opens."""
        from runner.integrations.hf.export_checks import TEXTS, Opening

        reader, pooling = trained.preprocessing, Pooling.of(trained.model)
        if not (pooling and reader and reader.kind == "pairs"):
            raise ConfigError(
                "--format hf needs model=hf and data=table, which tell how a text is tokenised and "
                "pooled. Use --format pt2 or onnx."
            )
        pooling.similarity = self.task.similarity or pooling.similarity
        pooling.save(folder, with_weights=True)
        # The exporter has made the tokenizer cut on the right, but the run cut as the model's does.
        kept = trained.run.folder.pretrained / "tokenizer_config.json"
        if json.loads(kept.read_bytes()).get("truncation_side") == "left":
            shutil.copy(kept, folder)
        roles, wanted = ("query", "document"), []
        for role in roles:
            for batch in reader.with_options(embed=role).inputs_from_rows(TEXTS, len(TEXTS)):
                with torch.no_grad():
                    wanted.append(self.run_model(trained.model, batch.values))

        def outputs(opened: Batch) -> Tensor:
            found = [opened.encode(TEXTS, prompt_name=role) for role in roles]
            return torch.from_numpy(np.concatenate(found))

        module = "sentence_transformers"
        code = f"{module}.SentenceTransformer({{!r}})".format
        return Opening(module, code, torch.cat(wanted), outputs)


def _marked(inputs: Mapping[str, Tensor]) -> Tensor:
    """The ids, with padding as `~id`, which is negative."""
    return torch.where(inputs["attention_mask"] != 0, inputs["input_ids"], ~inputs["input_ids"])


def _run(model: nn.Module, marked: Tensor) -> ModelOutput:
    real = marked >= 0
    ids = torch.where(real, marked, ~marked)
    return call(model, {"input_ids": ids, "attention_mask": real.long()})
