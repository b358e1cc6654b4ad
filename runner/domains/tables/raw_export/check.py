"""Compares an exported file with what `runner predict` does to the same rows."""

import re
from collections.abc import Sequence

import numpy as np

from runner.common.types import ModelOutput
from runner.data.frames.names import show
from runner.domains.tables.raw_export.assemble import encoders_alone
from runner.domains.tables.raw_export.member import Member
from runner.domains.tables.raw_export.samples import Rows
from runner.errors import RunnerError
from runner.inference.export import CHECKED_BATCHES, TOLERANCE, check_tolerance
from runner.inference.export_formats import ExportError, first_line, onnx_session
from runner.tasks.decoders import Decoder


def check_encoders(member: Member, samples: Sequence[Rows]) -> None:
    """Apart from the model, so that a difference can be traced to its column."""
    table = member.table
    session = onnx_session(encoders_alone(table).SerializeToString())
    advice = "Write dates as 2024-01-31 or 2024-01-31 18:30:00, or leave the column out."
    for rows in samples:
        try:
            [found] = session.run(None, rows)
        except Exception as error:
            problem = re.search(r": A (cell of .*)' Status", str(error))
            reason = f"in its training data, a {problem[1]}" if problem else first_line(error)
            raise ExportError(reason, advice if "no date" in reason else "") from error
        differs = ~np.isclose(found, member.features(rows).numpy(), TOLERANCE, TOLERANCE)
        if differs.any():
            row, feature = np.argwhere(differs)[0]
            ends = np.cumsum([encoder.width for encoder in table.encoders])
            encoder = table.encoders[np.searchsorted(ends, feature, side="right")]
            raise ExportError(
                f"ONNX would not read {show(str(rows[encoder.name][row]))} in the column "
                f"{show(encoder.name)} as runner does",
                advice if encoder.type == "date" else "",
            )


def largest_difference(file: str, members: Sequence[Member], samples: Sequence[Rows]) -> float:
    """Between the file's values and the members' mean. Above the tolerance, it is an error."""
    session, decoder, largest = onnx_session(file), members[0].decoder, 0.0
    for rows in samples:
        outputs = [member.output(rows) for member in members]
        values = np.mean([m.decoder.values(o) for m, o in zip(members, outputs, strict=True)], 0)
        if not np.isfinite(values).all():
            raise RunnerError("The model gives NaN or infinity, so no export can be checked.")
        for count in (*CHECKED_BATCHES, len(values)):
            try:
                found = session.run(None, {name: cells[:count] for name, cells in rows.items()})
                apart = abs(found[-1].reshape(values[:count].shape) - values[:count]).max()
            except Exception as error:
                reason = f"it fails on a batch of {count}: {first_line(error)}"
                raise ExportError(reason) from error
            check_tolerance(apart, abs(values).max(), count)
            largest = max(largest, float(apart))
        if not _decides_alike(found, decoder, outputs[0]):
            raise ExportError(f"{type(decoder).__name__} makes its predictions in its own way")
    return largest


def _decides_alike(found: list[np.ndarray], decoder: Decoder, output: ModelOutput) -> bool:
    """Whether `prediction` is what the decoder makes of the file's own values."""
    values = found[-1].reshape(len(found[-1]), -1) if found[-1].ndim == 1 else found[-1]
    given = found[0].tolist()
    if len(found) > 1 and found[0].dtype == bool:
        given = [decoder.labels(len(row))[row].tolist() for row in found[0]]
    return list(decoder.columns(values, output)["prediction"]) == given
