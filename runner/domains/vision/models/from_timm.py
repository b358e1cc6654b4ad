"""`model=timm`: a model of the timm library, and how it wants its images."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import cast

from torch import Tensor, nn

from runner.common.trees import Tree
from runner.data.preprocessing import Arguments, KeptFiles
from runner.errors import ConfigError, did_you_mean, import_extra
from runner.integrations.hf.processors import ImageSettings

_PREFIX, _CONFIG = "timm:", "config.json"
_RESIZES = {"center": "crop", "squash": "stretch", "border": "pad"}


def is_source(source: str) -> bool:
    """Whether `data.pretrained` is `timm:NAME`, or a folder with a config of timm's."""
    if (file := Path(source, _CONFIG)).is_file():
        return b'"pretrained_cfg"' in file.read_bytes()
    return source.startswith(_PREFIX)


def save_image_settings(source: str, folder: Path) -> None:
    """Make `folder` a source of the same architecture and image settings."""
    (folder / _CONFIG).write_text(json.dumps(_config(source), indent=2), encoding="utf-8")


@KeptFiles(
    lambda folder, _: {"name": str(folder), "pretrained": False},
    lambda folder, _, given, *__: save_image_settings(str(given["name"]), folder),
)
def load_timm(
    name: str,
    outputs: int,
    input_shape: list[int],
    pretrained: bool = True,
    hf_processor: str | None = None,
    options: Arguments | None = None,
) -> nn.Module:
    """The model with a new head. conf/model/timm.yaml describes the options."""
    if len(input_shape) != 3:
        raise ConfigError(f"model=timm takes (channels, height, width), not {input_shape}.")
    settings = {"num_classes": outputs, "in_chans": input_shape[0]}
    if cast(Tree, _config(name)["pretrained_cfg"]).get("fixed_input_size"):
        settings["img_size"] = tuple(input_shape[1:])  # type: ignore[assignment]
    with _loading(name) as timm:
        model = timm.create_model(_full_name(name), pretrained, **{**settings, **(options or {})})
    if hasattr(model, "group_matcher"):
        model.layer_ids = timm.models.group_parameters(model, model.group_matcher(), reverse=True)
    if pretrained:
        place = str(Path(name).absolute()) if Path(name).is_dir() else name
        model.weights_source = {"reader": "timm", "name": place, "kind": ""}
    return model


def read_weights(name: str, kind: str) -> dict[str, Tensor]:
    return import_extra("timm", "timm").create_model(_full_name(name), True).state_dict()


def image_settings(name: str) -> ImageSettings:
    config = json.loads(json.dumps(_config(name)["pretrained_cfg"]))
    (channels, *size), resize = config["input_size"], _RESIZES[config.get("crop_mode", "center")]
    settings = ImageSettings(size=size, channels=channels, mean=config["mean"], std=config["std"])
    kept, resample = min(1.0, size[0] / int(size[0] / config["crop_pct"])), config["interpolation"]
    return settings | ImageSettings(resize=resize, crop_fraction=kept, resample=resample)


def _full_name(name: str) -> str:
    """The name as timm takes it, where a folder and a repository on the hub need a prefix."""
    if Path(name := name.removeprefix(_PREFIX), _CONFIG).expanduser().is_file():
        return f"local-dir:{Path(name).expanduser()}"
    return f"hf-hub:{name}" if "/" in name and ":" not in name else name


def _config(name: str) -> Tree:
    source, _, rest = (name := _full_name(name)).partition(":")
    with _loading(name) as timm:
        if source == "local-dir":
            return json.loads(Path(rest, _CONFIG).read_bytes())
        if rest:
            config, architecture, own = timm.models.load_model_config_from_hf(rest)
            return {"architecture": architecture, "model_args": own, "pretrained_cfg": config}
        if not timm.is_model(name):
            raise ConfigError(f"timm has no '{name}'. {did_you_mean(name, timm.list_models())}")
        config = timm.models.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
        return {"architecture": name.partition(".")[0], "pretrained_cfg": config.to_dict()}


@contextmanager
def _loading(name: str) -> Iterator[ModuleType]:
    try:
        yield import_extra("timm", "timm")
    except (OSError, RuntimeError, TypeError, ValueError) as error:
        raise ConfigError(f"timm can't load '{name}': {error}") from error
