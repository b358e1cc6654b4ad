"""runner summary"""

from collections.abc import Callable
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import typer

from runner.cli.arguments import ConfigDir, ConfigName, Debug, Imports, Json, take_run, with_imports
from runner.cli.reporter import reporting

if TYPE_CHECKING:
    from runner.common.graph_record import Graph


class Format(StrEnum):
    table = "table"
    mermaid = "mermaid"


def summary(
    words: Annotated[list[str] | None, typer.Argument(metavar="[RUN] [OVERRIDES]...")] = None,
    depth: Annotated[int | None, typer.Option(min=0, help="How deep the layer tree goes.")] = None,
    form: Annotated[Format, typer.Option("--format")] = Format.table,
    config_dir: ConfigDir = None,
    config_name: ConfigName = None,
    as_json: Json = False,
    debug: Debug = False,
    imports: Imports = None,
) -> None:
    """Count a model's operators, layers, parameters and cost."""
    with reporting(as_json, debug) as report:
        from runner.display.graph import render_graph, to_mermaid

        # A diagram is piped into a file, which a note must stay out of.
        note = report.output.warn if form is Format.mermaid else report.output.note
        graph, usual_depth = _graph(with_imports(words, imports), config_dir, config_name, note)
        depth = usual_depth if depth is None else depth
        if as_json:
            report.document(graph)
        elif form is Format.mermaid:
            report.stdout.write(to_mermaid(graph, depth).rstrip("\n") + "\n")
        else:
            report.output.show(render_graph(graph, depth))


def _graph(
    words: list[str],
    config_dir: list[str] | None,
    config_name: str | None,
    note: Callable[[str], None],
) -> tuple["Graph", int]:
    from runner.config import Composer
    from runner.errors import warn
    from runner.experiment import damage, versions
    from runner.experiment.saved import SavedRun
    from runner.results.find import find_run

    name, overrides = take_run(words)
    if name:
        run = SavedRun.open(find_run(name, note))
        if run.folder.graph.exists() and not overrides:
            return damage.read_graph(run.folder), _depth_in(run.config.tree)
        if change := versions.describe_change(run, versions.behind(run)):
            warn(f"{change} The changed code is summarised.")
        config = run.reachable(Composer(config_dir).revise(run.config, overrides))
    else:
        config = Composer(config_dir, config_name).compose(overrides)
    from runner.experiment.previews import summarise_model

    with config.in_scratch_folder() as placed:
        return summarise_model(placed), _depth_in(config.values)


def _depth_in(config: object) -> int:
    from runner.common.trees import lookup

    return depth if isinstance(depth := lookup(config, "hooks.summary.depth"), int) else 3
