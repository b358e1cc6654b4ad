"""The table of a run's main settings that is printed before it trains."""

from runner.display.artefacts import render_artefact
from runner.display.output import Output
from runner.display.tables import settings_table
from runner.display.text import counted
from runner.experiment.build.training import Training


def show_header(output: Output, training: Training, title: str, with_data: bool = True) -> None:
    config, trainer = training.config, training.config.shown["trainer"]
    data, runtime = training.data, training.components.runtime
    rows = [f"{loader.rows:,} {name}" for name, loader in data.loaders.items() if loader.rows]
    budget = [counted(config["trainer.epochs"], "epoch")] if config["trainer.epochs"] else []
    budget += [counted(config["facts.total_steps"], "step")] if config["facts.total_steps"] else []
    batch = f"batches of {config['loader.batch_size']}"
    batch += f" x {trainer['accumulate']}" if trainer["accumulate"] != 1 else ""
    threads = counted(runtime["threads"], "thread")
    many = f"{runtime['processes']} processes ({trainer['strategy']})"
    extras = {many: runtime["processes"] > 1, "compiled": config["trainer.compile"]}
    device = [runtime["device"], threads, trainer["precision"], *filter(extras.get, extras)]
    parameters = sum(weight.numel() for weight in training.components.model.parameters())
    lines = {
        "model": [config.label("model"), f"{parameters:,} parameters"],
        "data": [config.label("data"), *rows],
        "task": [config.label("task"), *(n for n, node in config["evaluators"].items() if node)],
        "optimizer": [config.label("optimizer"), f"lr {config.shown['optimizer'].get('lr')}"],
        "scheduler": [config.label("scheduler")] if config["scheduler"] else [],
        "budget": [*budget, batch, f"seed {config.shown['seed']}"],
        "device": device,
    }
    output.show(settings_table(title, {key: ", ".join(v) for key, v in lines.items() if v}))
    for name, table in data.splits.tables.items() if with_data else ():
        output.show(render_artefact(name, table))
