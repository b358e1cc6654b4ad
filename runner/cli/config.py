"""runner config"""

import atexit
import gc
from typing import TYPE_CHECKING, Annotated

import typer

from runner.cli.command import (
    ConfigDir,
    ConfigName,
    Debug,
    Imports,
    Json,
    Overrides,
    Reporter,
    reporting,
    with_imports,
)

if TYPE_CHECKING:
    from runner.config import Composer


def config(
    overrides: Overrides = None,
    options: Annotated[
        bool, typer.Option("--options", help="List every group and its options.")
    ] = False,
    resolve: Annotated[
        bool, typer.Option("--resolve", help="Fill in ${...}, but for facts and the environment.")
    ] = False,
    cfg: Annotated[str, typer.Option("--cfg", hidden=True)] = "job",
    config_dir: ConfigDir = None,
    config_name: ConfigName = None,
    as_json: Json = False,
    debug: Debug = False,
    imports: Imports = None,
) -> None:
    """Print the composed config."""
    atexit.register(gc.freeze)  # Collecting garbage at exit would take a tenth of the time.
    with reporting(as_json, debug) as report:
        from runner.common.files.yaml_files import to_yaml
        from runner.common.trees import assign
        from runner.config import Composer
        from runner.config.overrides import parse_overrides
        from runner.errors import ConfigError

        if cfg not in ("job", "all"):
            raise ConfigError(f"There is no config '{cfg}' to print. Use --cfg job.")
        composer = Composer(config_dir, config_name)
        words = with_imports(overrides, imports)
        if options:
            composer.prepare(parse_overrides(words))
            _list_options(composer, report)
            return
        composed = composer.compose(words)
        shown = composed.shown
        for path, expression in {} if resolve else composed.expressions.items():
            assign(shown, path, expression)
        report.document(shown)
        if not as_json:
            report.stdout.write(to_yaml(shown))


def _list_options(composer: "Composer", report: Reporter) -> None:
    from rich.text import Text

    from runner.config.sources import describe
    from runner.display.text import printable

    sources = composer.sources
    listed = {
        group: {name: describe(path) for name, path in sources.options(group).items()}
        for group in sources.groups()
    }
    report.document(listed)
    lines = {f"{g}={name}": about for g, names in listed.items() for name, about in names.items()}
    width = max(map(len, lines))
    for choice, about in {} if report.as_json else lines.items():
        report.output.line(
            Text.assemble((printable(choice).ljust(width + 2), "cyan"), printable(about))
        )
