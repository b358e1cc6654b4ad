"""Writes the file, once it is known to give what `runner predict` does."""

from collections.abc import Sequence
from pathlib import Path

from runner.common import findings
from runner.common.files.atomic import read_json, to_json
from runner.common.tensors import rng
from runner.common.words import counted
from runner.data.frames.names import show_all
from runner.display.board import settings_table
from runner.display.output import Output
from runner.domains.tables.raw_export import check
from runner.domains.tables.raw_export.assemble import input_ports, whole_model
from runner.domains.tables.raw_export.member import Member
from runner.domains.tables.raw_export.samples import made_up_rows, training_rows
from runner.domains.tables.reader.preprocessing import TablePreprocessing
from runner.errors import RunnerError
from runner.inference import export_formats as formats
from runner.inference.export import CHECKED_BATCHES, describe, listed, staging
from runner.inference.reopen import Reopened
from runner.inference.thresholds import set_threshold, unused_threshold_note

_INPUT_IS = {
    "numeric": "a number, or NaN for none",
    "categorical": "the cell's text, or '' for none",
    "date": "the date as text, or '' for none",
}


def write_raw(
    runs: Sequence[Reopened],
    output: Output,
    path: Path,
    weights: str | None,
    threshold: float | None,
) -> dict[str, object]:
    """The file averages `runs`."""
    members = [Member(each, weights) for each in runs]
    trained, table, decoder = members[0].trained, members[0].table, members[0].decoder
    if not decoder.can_average and len(members) > 1:
        findings.decide(f"This task's folds can't be averaged. Using {trained.run.folder.shown}.")
        del members[1:]
    set_threshold(decoder, trained.config, threshold)
    own_rows = training_rows(table, trained.config.settings.data)
    samples = [made_up_rows(table), *filter(None, [own_rows])]
    for member in members:
        check.check_encoders(member, samples)
    with rng.fork_rng(0), staging(path, runs[0].run) as made:
        example = decoder.values(result := members[0].output(samples[0]))
        decoder.columns(example, result)  # It refuses a threshold for more than two classes.
        networks = [(member.table, member.network(samples[0])) for member in members]
        model, outputs = whole_model(networks, decoder, example)
        signature: formats.Signature = {"inputs": input_ports(table), "outputs": outputs}
        description = describe(trained, "onnx", signature, decoder, predictions=True)
        description |= {"raw": True, "input_is": _input_is(table), "threshold": threshold}
        description["averaged"] = [m.trained.run.record["id"] for m in members if len(members) > 1]
        model.metadata_props.add(key=formats.DESCRIPTION, value=to_json(description))
        if _has_description(path):  # An earlier export's would now be wrong.
            Path(f"{made}.json").write_text(to_json(description) + "\n", encoding="utf-8")
        made.write_bytes(model.SerializeToString())
        difference = check.largest_difference(str(made), members, samples)
    counts = [len(next(iter(rows.values()))) for rows in samples]
    description["checked"] = {
        "batch_sizes": [*CHECKED_BATCHES, *counts],
        "training_rows": sum(counts[1:]),
        "largest_difference": difference,
    }
    for note in trained.notes:
        output.note(note)
    if threshold is None and (advice := unused_threshold_note(trained.config)):
        output.note(advice)
    if percents := [e.name for e in table.encoders if table.units.get(e.name) == "%"]:
        output.note(f"Give {show_all(percents)} as a share: 0.15 for 15%.")
    if own_rows is None:
        output.note("The training file can't be read, so its own spellings weren't checked.")
    checked = counted(counts[0], "made-up row") + "".join(f" and {n:,} real" for n in counts[1:])
    summary = {
        "weights": f"{trained.weights}; the mean of {len(members)} folds"
        if members[1:]
        else trained.title,
        "takes": listed(signature["inputs"][:30]) + "\n..." * (len(table.encoders) > 30),
        "gives": listed(outputs) + ("" if threshold is None else f"\nthreshold: {threshold:g}"),
        "checked": f"{checked}: within {difference:.1e} of runner predict",
        "file": f"{path} ({path.stat().st_size / 1e6:,.2f} MB)",
    }
    output.show(settings_table("Export", summary))
    return description | {"dir": str(trained.run.folder.path), "output": str(path.absolute())}


def _has_description(path: Path) -> bool:
    try:
        return "model_format" in read_json(f"{path}.json")
    except RunnerError:
        return False


def _input_is(table: TablePreprocessing) -> dict[str, str]:
    units = {
        name: "as a share" if unit == "%" else f"in {unit}" for name, unit in table.units.items()
    }
    return {
        encoder.name: "; ".join(filter(None, [_INPUT_IS[encoder.type], units.get(encoder.name)]))
        for encoder in table.encoders
    }
