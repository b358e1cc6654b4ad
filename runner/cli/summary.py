"""runner summary"""

from collections.abc import Callable
from contextlib import ExitStack
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import typer

from runner.cli.command import (
    ConfigDir,
    ConfigName,
    Debug,
    Imports,
    Json,
    NewCode,
    Trust,
    reporting,
    take_run,
    trusting,
    with_imports,
)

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
    new_code: NewCode = False,
    trust: Trust = False,
) -> None:
    """Count a model's operators, layers, parameters and cost."""
    with reporting(as_json, debug) as report, trusting(trust):
        from runner.display.graph import render_graph, to_mermaid

        # A diagram is piped into a file, which a note must stay out of.
        note = report.output.warn if form is Format.mermaid else report.output.note
        graph, usual_depth = _graph(
            with_imports(words, imports), config_dir, config_name, note, new_code
        )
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
    new_code: bool,
) -> tuple["Graph", int]:
    from runner.config import Composer
    from runner.experiment import damage
    from runner.experiment.provenance import versions
    from runner.experiment.saved import SavedRun
    from runner.results.find import find_run

    name, overrides = take_run(words)
    with ExitStack() as held:
        if name:
            run = SavedRun.read(find_run(name, note))
            if run.folder.graph.exists() and not (overrides or new_code):
                return damage.read_graph(run.folder), _depth_in(run.config.tree)
            run.require_trust()
            held.enter_context(versions.answering(run, versions.behind(run), new_code, note)())
            config = run.reachable(Composer(config_dir).revise(run.config, overrides))
        else:
            config = Composer(config_dir, config_name).compose(overrides)
        from runner.experiment.assembly.training import summarise_model

        placed = held.enter_context(config.in_scratch_folder())
        return summarise_model(placed), _depth_in(config.values)


def _depth_in(config: object) -> int:
    from runner.common.trees import lookup

    return depth if isinstance(depth := lookup(config, "hooks.summary.depth"), int) else 3
