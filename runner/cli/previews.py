"""runner config, summary and preview: what a run would be made of, without training it."""

import atexit
import gc
from collections.abc import Callable
from contextlib import ExitStack
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from runner.cli import command
from runner.common.trees import assign, lookup
from runner.errors import ConfigError

if TYPE_CHECKING:
    from runner.common.artefacts import Graph
    from runner.config import Composer


class Format(StrEnum):
    table = "table"
    mermaid = "mermaid"


def config(
    overrides: command.Overrides = None,
    options: Annotated[bool, Option("--options", help="List every group and its options.")] = False,
    resolve: Annotated[
        bool, Option("--resolve", help="Fill in ${...}, but for facts and the environment.")
    ] = False,
    cfg: Annotated[str, Option("--cfg", hidden=True)] = "job",
    config_dir: command.ConfigDir = None,
    config_name: command.ConfigName = None,
    as_json: command.Json = False,
    debug: command.Debug = False,
    imports: command.Imports = None,
) -> None:
    atexit.register(gc.freeze)  # Collecting garbage at exit would take a tenth of the time.
    with command.reporting(as_json, debug) as report:
        from runner.common.files.yaml_files import to_yaml
        from runner.config import Composer
        from runner.config.overrides import parse_overrides

        if cfg not in ("job", "all"):
            raise ConfigError(f"There is no config '{cfg}' to print. Use --cfg job.")
        composer = Composer(config_dir, config_name)
        words = command.with_imports(overrides, imports)
        if options:
            composer.prepare(parse_overrides(words))
            _list_options(composer, report)
            return
        composed = composer.compose(words)
        shown = composed.shown
        if not resolve:
            for path, expression in composed.expressions.items():
                assign(shown, path, expression)
        report.document(shown)
        if not as_json:
            report.stdout.write(to_yaml(shown))


def summary(
    words: Annotated[list[str] | None, Argument(metavar="[RUN] [OVERRIDES]...")] = None,
    depth: Annotated[int | None, Option(min=0, help="How deep the layer tree goes.")] = None,
    form: Annotated[Format, Option("--format")] = Format.table,
    config_dir: command.ConfigDir = None,
    config_name: command.ConfigName = None,
    as_json: command.Json = False,
    debug: command.Debug = False,
    imports: command.Imports = None,
    new_code: command.NewCode = False,
    trust: command.Trust = False,
) -> None:
    with command.reporting(as_json, debug) as report, command.trusting(trust):
        from runner.display.graph import render_graph, to_mermaid

        # A diagram is piped into a file, so notes must go to stderr.
        note = report.output.warn if form is Format.mermaid else report.output.note
        words = command.with_imports(words, imports)
        graph, usual_depth = _graph(words, config_dir, config_name, note, new_code)
        depth = usual_depth if depth is None else depth
        if as_json:
            report.document(graph)
        elif form is Format.mermaid:
            report.stdout.write(to_mermaid(graph, depth).rstrip("\n") + "\n")
        else:
            report.output.show(render_graph(graph, depth))


def preview(
    overrides: command.Overrides = None,
    rows: Annotated[int, Option(min=1, metavar="N", help="How many rows to show.")] = 5,
    file: Annotated[
        str, Option("--output", "-o", metavar="FILE", help="Where a sheet of images goes.")
    ] = "preview.png",
    config_dir: command.ConfigDir = None,
    config_name: command.ConfigName = None,
    as_json: command.Json = False,
    debug: command.Debug = False,
    imports: command.Imports = None,
) -> None:
    with command.reporting(as_json, debug) as report:
        from runner.config import Composer

        words = command.with_imports(overrides, imports)
        composed = Composer(config_dir, config_name).compose(words)
        report.output.hide_environment(composed.environment)
        from runner.experiment import preview

        with composed.in_scratch_folder() as placed:
            report.document(preview.preview(placed, rows, file, report.output))


def _list_options(composer: "Composer", report: command.Reporter) -> None:
    from rich.text import Text

    from runner.config.sources import describe
    from runner.display.text import printable

    sources = composer.sources
    listed = {
        group: {name: describe(path) for name, path in sources.options(group).items()}
        for group in sources.groups()
    }
    if report.as_json:
        report.document(listed)
        return
    lines = {f"{g}={name}": about for g, names in listed.items() for name, about in names.items()}
    width = max(map(len, lines))
    for choice, about in lines.items():
        label = (printable(choice).ljust(width + 2), "cyan")
        report.output.line(Text.assemble(label, printable(about)))


def _graph(
    words: list[str],
    config_dir: list[str] | None,
    config_name: str | None,
    note: Callable[[str], None],
    new_code: bool,
) -> tuple["Graph", int]:
    """A run's stored graph or a new trace, and the depth that the config asks for."""
    from runner.config import Composer
    from runner.experiment import damage
    from runner.experiment.provenance import versions
    from runner.experiment.saved import SavedRun
    from runner.results.find import find_run

    name, overrides = command.take_run(words)
    with ExitStack() as held:
        if name:
            run = SavedRun.read(find_run(name, note))
            if run.folder.graph.exists() and not (overrides or new_code):
                return damage.read_graph(run.folder), _depth_in(run.config.tree)
            run.require_trust()
            held.enter_context(versions.code_context(run, versions.at_step(run), new_code, note)())
            config = run.reachable(Composer(config_dir).revise(run.config, overrides))
        else:
            config = Composer(config_dir, config_name).compose(overrides)
        from runner.experiment.assembly.training import summarise_model

        placed = held.enter_context(config.in_scratch_folder())
        return summarise_model(placed), _depth_in(config.values)


def _depth_in(config: object) -> int:
    return depth if isinstance(depth := lookup(config, "hooks.summary.depth"), int) else 3
