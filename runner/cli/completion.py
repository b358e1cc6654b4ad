"""Shell completion of runs, groups, options and keys. Typer does the rest."""

import atexit
import gc
import os
import re
import shlex
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING

import typer
from typer.core import TyperArgument, TyperCommand

from runner.common.trees import flatten, lookup
from runner.errors import UserError

if TYPE_CHECKING:
    from runner.config import Composer

# Shells evaluate what they are offered, so a name that would need quoting is not offered.
# Nor is a closing bracket, with which the shell would read a list as a pattern.
_PLAIN = re.compile(r"[\w./=,+~@\[-]+")
_MOST_RUNS = 200


@dataclass
class _Item:
    """One completion, with the attributes that typer reads."""

    value: str
    help: str | None = None
    type: str = "plain"


def prepare_environment() -> None:
    """Call before typer reads the shell's request."""
    atexit.register(gc.freeze)  # Collecting garbage at exit would take a tenth of the time.
    if _in_bash():
        _rejoin_words()


def add_completers(command: TyperCommand) -> None:
    """Complete each argument by its metavar, which says whether it takes runs or overrides."""
    arguments = [each for each in command.params if isinstance(each, TyperArgument)]
    for argument in arguments:
        completer = partial(_complete, str(argument.metavar), arguments)
        argument.shell_complete = completer  # type: ignore[method-assign, assignment]


def _in_bash() -> bool:
    return os.environ["_RUNNER_COMPLETE"] == "complete_bash"


def _rejoin_words() -> None:
    """Undo bash's splitting of `model=cnn` into three words."""
    pieces = os.environ["COMP_WORDS"].split("\n")[: int(os.environ["COMP_CWORD"]) + 1]
    if len(pieces) == 1:  # Only bash's own script puts each word on a line.
        return
    words = pieces[:1]
    for before, piece in pairwise(pieces):
        if piece in ("=", ":") or (before in ("=", ":") and piece):
            words[-1] += piece
        else:
            words.append(piece)
    # A flag's value is completed as a word of its own.
    if words[-1].startswith("-") and "=" in words[-1]:
        words[-1:] = words[-1].split("=", 1)
    os.environ["COMP_WORDS"] = shlex.join(word.replace("'", "").replace('"', "") for word in words)
    os.environ["COMP_CWORD"] = str(len(words) - 1)


def _complete(
    metavar: str, arguments: list[TyperArgument], context: typer.Context, typed: str
) -> list[_Item]:
    given = [context.params.get(each.name) or () for each in arguments]
    words = [word for each in given for word in ([each] if isinstance(each, str) else each)]
    run = next((w for w in words if "=" not in w and w[:1] not in "~-"), None)
    takes_overrides, takes_runs = "OVERRIDES" in metavar, "RUN" in metavar
    has_its_run = run and takes_overrides
    offers: list[str] = []
    with suppress(Exception):  # A broken config must not spill over the command line.
        if "=" not in typed and (takes_runs or "SWEEP" in metavar) and not has_its_run:
            offers += _runs(typed, only_sweeps=not takes_runs)
        if takes_overrides:
            offers += _overrides(context, run, [w for w in words if w != run], typed)
    offers = [o for o in dict.fromkeys(offers) if o.startswith(typed) and _PLAIN.fullmatch(o)]
    start = typed.rfind("=") + 1 if _in_bash() else 0  # Bash replaces only what follows an `=`.
    return [_Item(offer[start:]) for offer in offers]


def _runs(typed: str, only_sweeps: bool) -> list[str]:
    from runner.results.entries import Entry
    from runner.store.places import folders_here, folders_under

    if "/" in typed:  # If no run is found, the shell offers folders.
        parent = typed.rpartition("/")[0]
        return [f"{parent}/{f.name}" for f in folders_under(Path(parent or "/"), depth=1)]
    entries = [Entry(folder) for folder in folders_here()]
    entries = [entry for entry in entries if entry.kind == "sweep" or not only_sweeps]
    names = [entry.name for entry in entries]
    offers = ["last"] if entries and not only_sweeps else []
    for entry in sorted(entries, key=lambda entry: entry.created, reverse=True):
        is_unique = names.count(entry.name) == 1
        if is_unique:
            offers.append(entry.name)
        if typed or not is_unique:
            offers.append(entry.id)
        if typed or entry.id not in entry.path.name:
            offers.append(str(entry.path))
    return [offer for offer in offers if offer.startswith(typed)][:_MOST_RUNS]


def _overrides(context: typer.Context, run: str | None, words: list[str], typed: str) -> list[str]:
    from runner.config import Composer

    # Pressing Tab runs none of the project's code.
    given = context.params
    composer = Composer(given.get("config_dir"), given.get("config_name"), imports=False)
    sign = typed[: len(typed) - len(typed.lstrip("+~"))]
    key, equals, value = typed.removeprefix(sign).partition("=")
    groups = {group: list(composer.sources.options(group)) for group in composer.sources.groups()}
    if equals and key in groups:
        before = re.sub(r"[^\[,]*$", "", value)
        # In a list, a second offer keeps the shell from adding a space.
        ends = ("", ",") if before.startswith("[") else ("",)
        rest = [option for option in groups[key] if option not in re.split(r"[\[,]", before)]
        return [f"{sign}{key}={before}{option}{end}" for option in rest for end in ends]
    settings = _settings(composer, run, words)
    if equals:
        return [f"{sign}{key}={each}" for each in _values(key, settings.get(key))]
    names = [name for name in (*filter(groups.get, groups), *settings) if name.startswith(key)]
    # One level at a time: `trainer.` first, and then its keys.
    levels = {name[: name.find(".", len(key)) + 1] or f"{name}=" for name in names}
    if len(levels) == 1 and len(names) > 1:
        levels = {f"{name}=" for name in names}
    if sign == "~":
        levels = {level.removesuffix("=") for level in levels}
    elif len(levels) == 1:
        # Shells put a space after a lone offer. Offer the values too, to stop at the `=`.
        [name] = names
        values = groups.get(name) or _values(name, settings[name]) or ["null"]
        levels = {f"{name}=", *(f"{name}={each}" for each in values)}
    return [sign + level for level in sorted(levels)]


def _settings(composer: "Composer", run: str | None, words: list[str]) -> dict[str, object]:
    """The run's settings, or else the unresolved config of the options typed so far."""
    from runner.results.entries import RunEntry, read_entries
    from runner.results.find import locate

    entry = read_entries([locate(run)], check_alone=False)[0] if run else None
    found = entry.settings if isinstance(entry, RunEntry) else {}
    groups = composer.sources.groups()
    choices = [word for word in words if word.lstrip("+").partition("=")[0] in groups]
    for tried in (choices, []):
        with suppress(UserError):
            found = found or flatten(composer.unchecked(tried))
    return {
        key: value
        for key, value in found.items()
        if key not in groups and not key.startswith("facts.") and not key.endswith("._target_")
    }


def _values(key: str, current: object) -> list[str]:
    """A setting's choices, or else the value that it has."""
    from runner.config.schema import TYPES
    from runner.config.value_types import choices
    from runner.display.text import setting_text

    if isinstance(current, bool):
        return ["true", "false"]
    text = "" if current is None else setting_text(current)
    return list(choices(lookup(TYPES, key))) or ([text] if _PLAIN.fullmatch(text) else [])
