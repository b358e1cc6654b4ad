"""What a program that follows the manual can see of runner. Only names that it shows are pinned.

To pin a release: python tests/release/surface.py > tests/release/names-VERSION.yaml
"""

import contextlib
import enum
import functools
import inspect
import json
import os
import pkgutil
import re
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import typer.main
import yaml

import runner
import runner.cli.main

PACKAGES = "evaluators graph hooks hooks.loggers sweep sweep.launchers tasks"
NAMES = """
    cli.main.main data.array_data.ArrayData hooks.worst.worst_rows display.graph.render_graph
    display.graph.to_mermaid errors.RunnerError errors.UserError errors.ConfigError errors.DataError
    errors.StoreError errors.NonFiniteError errors.RunnerWarning
"""
MEMBERS = {
    "Counter": "every_n_steps every_n_epochs start_at reset",
    "Hook": """on_due on_train_start on_train_end on_epoch_start on_epoch_end on_step_start
        on_step_end on_evaluation_start on_evaluation_end on_metrics on_artefact state_dict
        load_state_dict stage due_at_end main_process_only""",
    "Stage": "EVALUATE DECIDE REPORT CHECKPOINT",
    "Task": "fit_batch evaluate_batch predict state_dict load_state_dict",
    "Trainer": "fit evaluate record publish stop state_dict",
    "errors.RunnerError": "exit_code",
    "errors.UserError": "exit_code",
    "evaluators.Evaluator": """update compute add reset merge state_dict load_state_dict artefacts
        needs keywords sums""",
    "hooks.Checkpoint": "latest",
    "sweep.launchers.Launcher": "open start ended stop close",
}
ATTRIBUTES = {
    "": "status",
    "run.": "id name folder config",
    "ranks.": "is_main rank size",
    "monitor.": "metric mode best_step best_value",
    "task.counter.": "fraction",
    "counter.": """step epoch step_in_epoch next_step next_epoch total_steps total_epochs fraction
        is_first_step is_last_step is_first_epoch is_last_epoch is_first_step_of_epoch
        is_last_step_of_epoch epoch_ended finished""",
}
REQUIRED = {
    "data=arrays": "data.path=a",
    "data=conll": "data.path=a",
    "experiment=shakespeare": "data.path=a",
    "data=tokens": "data.path=a",
    "data=images": "data.path=a",
    "data=table": "data.path=a data.target=b",
    "data=text": "data.path=a",
    "model=hf": "model.name=a",
    "evaluators=[torchmetrics]": "evaluators.torchmetrics.metric=a",
}
SPELLINGS = {
    "trainer.precision": "32 float32 32-true 16 float16 16-mixed bfloat16 bf16-mixed BF16 fp16",
    "hooks.log.unit": "epoch epochs steps minute minutes never STEP",
    "loader.shuffle": "yes no on off 1 0 True FALSE 'true' 'No'",
    "trainer.epochs": "'3' 3.0 1e2 '1e2'",
    "trainer.clip_norm": "2 '0.5' none 'None'",
    "trainer.threads": "AUTO '2'",
    "trainer.channels_last": "Auto yes false",
    "trainer.strategy": "FSDP",
    "optimizer.lr": "'1e-3' 0",
    "monitor.mode": "min MAX",
    "sweep.sampler": "random TPE",
    "sweep.pruner": "asha Median none",
    "run.name": "7 1.5",
    "freeze": "head 0 [0,head] null",
    "hooks.summary": "null false",
}
HYDRA = {"hydra.run.dir": "run.dir", "hydra.job.name": "run.name", "hydra.sweep.dir": "sweep.dir"}
TABLE = "data=table data.path=rows.csv data.target=y trainer.epochs=1"
PROBE = "+hooks.probe._target_=probe.Probe"
COMMANDS = [  # In order: the later ones use what the earlier ones made.
    f"train {TABLE} run.dir=a {PROBE} --json",
    "resume a trainer.epochs=2 --json",
    "train trainer.steps=1 run.dir=b --json",
    "train data=arrays data.path=rows.npz trainer.steps=1 run.dir=c --json",
    "train --dry-run --json",
    "eval a --json",
    "predict a rows.csv -o out.csv --json",
    "export a -o model.pt2 --json",
    "summary a --json",
    "ls a --json",
    "show a --json",
    "compare a b --json",
    "report a -o report.html --json",
    "init new --json",
    "sweep seed=1,2 trainer.steps=1 sweep.dir=s sweep.jobs=1 --json",
    "show s --json",
    "train trainer.steps=3 optimizer=sgd optimizer.lr=1e30 run.dir=diverged --json",
    "train trainer.epochs=0",
    "train --no-such-flag",
    "show nothing",
    "--debug config",
    "config --cfg job",
    "--version",
    "-h",
]
FILES = """a/run.json a/result.json a/graph.json a/preprocessing.json b/preprocessing.json
    c/preprocessing.json b/artefacts/val/worst.json s/sweep.json model.pt2.json"""
# Keys under these depend on the machine, or are pinned in another place.
OPAQUE = {"git", "versions", "settings", "graph", "operators", "layers"}


def command(line):
    """The exit code and stdout of the real entry point. In this process, torch loads only once."""
    code, saved = 0, os.dup(1)
    with tempfile.TemporaryFile("w+", encoding="utf-8") as out:
        os.dup2(out.fileno(), 1)  # --json writes to the descriptor, and leaves it redirected.
        try:
            with mock.patch("sys.argv", ["runner", *line.split()]), contextlib.redirect_stdout(out):
                runner.cli.main.main()
        except SystemExit as leaving:
            code = leaving.code or 0
        finally:
            os.dup2(saved, 1)
            os.close(saved)
        out.seek(0)
        return code, out.read()


def flatten(tree, prefix=""):
    flat = {}
    for key, value in tree.items():
        nested = isinstance(value, dict) and value
        flat |= flatten(value, f"{prefix}{key}.") if nested else {prefix + key: value}
    return flat


def config(overrides=""):
    code, out = command(f"config {overrides} --json")
    assert code == 0, f"runner config {overrides} is refused"
    return flatten(json.loads(out))


def plain(value):
    """The value as a literal, or a name that doesn't say which module it is from."""
    if isinstance(value, enum.Enum):
        return value.value if isinstance(value, str) else f"<{value.name}>"
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, bool | int | float | str | dict | None):
        return value
    if isinstance(value, runner.Schedule):
        return f"<every {value.every} {value.unit}>"
    return f"<{getattr(value, '__name__', type(value).__name__)}>"


def signature(target):
    parameters = [
        p.replace(annotation=p.empty, default=p.empty if p.default is p.empty else plain(p.default))
        for p in inspect.signature(target).parameters.values()
    ]
    return str(inspect.Signature(parameters))


def describe(name):
    found = pkgutil.resolve_name(name)
    if inspect.isclass(found) and issubclass(found, BaseException | enum.Enum | dict):
        return "class"
    return signature(found) if callable(found) else repr(plain(found))


def commands():
    """For each command: its arguments by position and its flags, with their defaults."""
    root = typer.main.get_command(runner.cli.main.app)
    found = {}
    loaded = {name: runner.cli.main.load_command(name) for name in root.commands}
    for name, one in {"runner": root, **loaded}.items():
        found[name] = {}
        for number, p in enumerate(sorted(one.params, key=lambda p: p.param_type_name)):
            many = "..." if p.nargs == -1 or p.multiple else ""
            said = "required" if p.required else json.dumps(plain(p.default))
            if p.param_type_name == "argument":
                found[name][f"argument {number + 1}"] = said + many
            else:
                said = ("flag " if p.is_flag else "") + said + many
                found[name] |= dict.fromkeys([*p.opts, *p.secondary_opts], said)
    return found


def keys(value, prefix=""):
    if isinstance(value, list):
        return set().union(*(keys(item, prefix) for item in value))
    found = set()
    for key, item in value.items() if isinstance(value, dict) else ():
        found.add((prefix + key).replace(" ", "_"))
        if key not in OPAQUE or (key == "settings" and isinstance(item, list)):
            found |= keys(item, f"{prefix}{key}.")
    return found


def write_project():
    """Fill the working folder with what `COMMANDS` need."""
    rows = [f"{n * 7 % 11}.5,{'uvw'[n % 3]},{'ab'[n % 2]}\n" for n in range(80)]
    Path("rows.csv").write_text("x,kind,y\n" + "".join(rows))
    np.savez("rows.npz", x=np.arange(80.0).reshape(40, 2), y=np.arange(40) % 2)
    Path("probe.py").write_text(
        "import runner\n\n\nclass Probe(runner.Hook):\n"
        "    def on_train_end(self, trainer):\n"
        "        Probe.trainer = trainer\n"
    )


def outcome(line):
    code, out = command(line)
    return {"exit": code, "keys": keys(json.loads(out)) if "--json" in line and out else set()}


def file_keys(name):
    return keys(json.loads(Path(name).read_text()))


def attribute(path):
    """What the probe hook saw: the value, or its type where that varies from run to run."""
    value = functools.reduce(getattr, path.split("."), sys.modules["probe"].Probe.trainer)
    if path in ("run.id", "run.folder", "run.config", "monitor.best_value", "monitor.best_step"):
        kinds = (str, Path, dict, float, int)
        return next(f"<{kind.__name__}>" for kind in kinds if isinstance(value, kind))
    return value


@functools.cache
def manual():
    root = Path(runner.__file__).parents[1]
    pages = {root / "README.md", *root.glob("docs/*.md")} - {root / "docs/architecture.md"}
    return "\n".join(page.read_text() for page in sorted(pages))


def is_shown(name):
    """Whether the manual has the name's last part as code."""
    code = " ".join(re.findall(r"(?s)```.*?```|`[^`]+`", manual()))
    return re.search(rf"(?<!\w){re.escape(name.rpartition('.')[2])}(?!\w)", code) is not None


def is_pinnable(name):
    with contextlib.suppress(ImportError, AttributeError):
        return not inspect.ismodule(pkgutil.resolve_name(name))
    return False


def shown(names):
    return " ".join(sorted(filter(is_shown, names)))


def public_config(overrides=""):
    """Less runner's own `_target_`s, which the manual doesn't give."""
    values = config(overrides).items()
    return {k: v for k, v in values if not str(v).startswith("runner.") or v in manual()}


def pin():
    base = public_config()
    options = {}
    for group, listed in json.loads(command("config --options --json")[1]).items():
        for name in listed:
            choice = (
                f"{group}=[{name}]" if group in ("evaluators", "loggers") else f"{group}={name}"
            )
            choice = f"{choice} {REQUIRED.get(choice, '')}".strip()
            values = public_config(choice)
            options[choice] = {k: v for k, v in values.items() if k not in base or base[k] != v}
            # An evaluator goes as a whole, so it is named once.
            dropped = {re.sub(r"^(evaluators\.\w+).*", r"\1", k) for k in base if k not in values}
            if dropped:
                options[choice]["without"] = " ".join(sorted(dropped))
    spellings = {
        key: {word: config(f"{key}={word}")[key] for word in shown(words.split()).split()}
        for key, words in SPELLINGS.items()
    }

    names = {f"runner.{name}" for name in [*runner.__all__, *NAMES.split()]}
    for package in PACKAGES.split():
        listed = pkgutil.resolve_name(f"runner.{package}").__all__
        names |= {f"runner.{package}.{name}" for name in listed}
    names |= {f"runner.{owner}.{n}" for owner, listed in MEMBERS.items() for n in listed.split()}
    names |= set(re.findall(r'_target_": "(runner[\w.]+)', json.dumps([base, options])))
    names |= set(re.findall(r"(?<![\w/.-])runner(?:\.\w+)+", manual())) - {"runner.yaml"}
    names = {name for name in names if is_shown(name) and is_pinnable(name)}
    classes = {name: pkgutil.resolve_name(name) for name in sorted(names)}
    classes = {name: found for name, found in classes.items() if inspect.isclass(found)}
    parents = classes | {f"builtins.{k.__name__}": k for k in (ValueError, UserWarning, dict)}
    bases = {
        name: " ".join(n for n, parent in parents.items() if parent in found.__mro__[1:])
        for name, found in classes.items()
    }

    write_project()
    outcomes = {line: outcome(line) for line in COMMANDS}
    paths = [owner + name for owner, listed in ATTRIBUTES.items() for name in listed.split()]
    return {
        "names": {name: describe(name) for name in sorted(names)},
        "bases": {name: listed for name, listed in bases.items() if listed},
        "commands": commands(),
        "config": base,
        "options": options,
        "spellings": spellings,
        "hydra": HYDRA,
        "trainer": {path: attribute(path) for path in paths if is_shown(path)},
        "outcomes": {k: v | {"keys": shown(v["keys"])} for k, v in outcomes.items()},
        "files": {name: shown(file_keys(name)) for name in FILES.split()},
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        pinned = json.loads(json.dumps(pin()))
    print(f"# The public names of runner {runner.__version__}, from surface.py. Never edit this.")
    document = yaml.compose(yaml.safe_dump(pinned, sort_keys=False, default_flow_style=True))
    document.flow_style = False
    for _, section in document.value:  # Each entry of a section starts a line.
        section.flow_style = False
        for _, entry in section.value:
            if isinstance(entry, yaml.ScalarNode) and entry.value.startswith("("):
                entry.style = None
    print(yaml.serialize(document, width=100), end="")
