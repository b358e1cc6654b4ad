"""Loading from the Hugging Face hub or a folder: names, messages, and lazy reading for FSDP."""

import importlib
import importlib.util
import json
import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cache, partial
from http import HTTPStatus
from pathlib import Path
from types import ModuleType

from safetensors import safe_open
from torch import Tensor

from runner.common.processes.imports import importing
from runner.common.tensors import deferred
from runner.common.types import Batch
from runner.errors import ConfigError, RunnerError, import_extra
from runner.experiment.assembly.transforms import ModelContext, ModelTransform

ADAPTER_FILE = "adapter_config.json"
_NO_BAR = {"disable": True}


class TransformersSupport(ModelTransform[None]):
    """What FSDP and `trainer.recompute` need for any model that is built with transformers."""

    def while_building(self) -> AbstractContextManager[None]:
        return reading_lazily()

    def set_up(self, context: ModelContext) -> None:
        if caches := sys.modules.get("transformers.cache_utils"):
            context.cache_types += (caches.Cache,)
        for module in context.model.modules():
            # On some CPUs, bitsandbytes would repack 4-bit weights at the first evaluation, for a
            # kernel that rounds to bf16 and has no gradient.
            if hasattr(module, "support_avx512bf16_for_cpu"):
                vars(module)["support_avx512bf16_for_cpu"] = False


def resolve_source(source: str) -> tuple[str, dict[str, str]]:
    """A folder or a hub name, and the keywords that pin it to a commit, as of what follows an @."""
    if (folder := Path(source).expanduser()).is_dir():
        return str(folder), {}
    if source.startswith(("/", ".", "~")) or (source.count("/") > 1 and "@" not in source):
        raise ConfigError(f"model.name is {source}, but there is no such folder.")
    name, _, revision = source.partition("@")
    with suppress(OSError, ValueError):  # Loading the model reports these.
        # With the commit, the hub needn't be asked again about a file that is in the cache.
        if config := _download(name, revision or None, "config.json")[0]:
            revision = config.parent.name
    return name, {"revision": revision} if revision else {}


def file_of(source: str, file: str, if_unknown: Callable[[], None] | None = None) -> Path | None:
    """A file of a folder or from the hub, or None if the model has no such file.

    `if_unknown` is called where that can't be told, as there is no connection.
    """
    name, options = resolve_source(source)
    if Path(name).is_dir():
        return Path(name, file) if Path(name, file).is_file() else None
    found, is_known = _download(name, options.get("revision"), file)
    if if_unknown and not is_known:
        if_unknown()
    return found


def json_of(source: str, file: str, if_unknown: Callable[[], None] | None = None) -> Batch:
    """The content of a JSON file, or {} if the model lacks it."""
    with loading_from(source, file):
        found = file_of(source, file, if_unknown)
        return json.loads(found.read_bytes()) if found else {}


@cache
def _download(name: str, revision: str | None, file: str) -> tuple[Path | None, bool]:
    """The file if there is one, and whether the hub has said so, now or earlier."""
    hub = import_extra("huggingface_hub", "hf")
    try:
        return Path(hub.hf_hub_download(name, file, revision=revision)), True
    except hub.errors.EntryNotFoundError as error:
        # A mirror's plain 404 comes as the cause of an error that says there is no connection.
        answers = [getattr(each, "response", None) for each in (error, error.__cause__)]
        codes = {answer.status_code for answer in answers if answer is not None}
        if codes - {HTTPStatus.NOT_FOUND}:
            raise
        return None, bool(codes or hub.try_to_load_from_cache(name, file, revision=revision))


def holder_of(source: str, file: str) -> str:
    """`source`, or its base if it is an adapter that lacks the file."""
    base = base_of(source)
    return base if base and not file_of(source, file) else source


def base_of(source: str) -> str | None:
    """The base model of a peft adapter, or None if `source` is no adapter."""
    folder, file = Path(resolve_source(source)[0]), None
    with suppress(OSError, ValueError):  # A gated model may be in the cache.
        file = file_of(source, ADAPTER_FILE)
    if not file:
        return None
    settings = json_of(source, ADAPTER_FILE)
    name, revision = settings.get("base_model_name_or_path") or "", settings.get("revision")
    if name and (found := next(filter(Path.is_dir, (Path(name), folder.parent / name)), None)):
        return str(found)
    if not name or name.startswith(("/", ".")) or name.count("/") > 1:
        raise ConfigError(
            f"{source} is an adapter for {name!r}, but there is no such folder. Correct "
            f"base_model_name_or_path in {file}."
        )
    return f"{name}@{revision}" if revision else name


def pinned(source: str) -> str:
    """A folder's absolute path, or `name@commit` for the commit that was downloaded."""
    name, options = resolve_source(source)
    if Path(name).is_dir():
        return str(Path(name).absolute())
    return "@".join([name, *options.values()])


def import_transformers() -> ModuleType:
    """The library, with the modules that every model needs, which it would import bit by bit."""
    with importing("transformers.modeling_utils"):
        library = import_extra("transformers", "hf")
        for name in ("modeling_utils", "modeling_layers", "models.auto.modeling_auto"):
            importlib.import_module(f"transformers.{name}")
    return library


def import_peft() -> ModuleType:
    """peft imports bitsandbytes, which would download a kernel and run it. It has no setting."""
    if "bitsandbytes" not in sys.modules and importlib.util.find_spec("bitsandbytes"):
        log = logging.getLogger("bitsandbytes.backends.cpu.ops")
        kernels = sys.modules.get("kernels")
        sys.modules["kernels"] = None  # type: ignore[assignment]  # Python's way to bar an import.
        log.disabled = True
        try:
            importlib.import_module("bitsandbytes")
        finally:
            del sys.modules["kernels"]
            sys.modules.update({"kernels": kernels} if kernels else {})
            log.disabled = False
    with importing("peft"):
        return import_extra("peft", "hf")


@contextmanager
def quietly() -> Iterator[None]:
    """Keeps transformers' reports off the terminal. The hub's own bars, for downloads, stay."""
    logs = import_extra("transformers.utils.logging", "hf")
    level = logs.get_verbosity()
    logs.set_verbosity_error()
    earlier = logs.set_tqdm_hook(lambda make, args, options: make(*args, **options | _NO_BAR))
    try:
        yield
    finally:
        logs.set_verbosity(level)
        logs.set_tqdm_hook(earlier)


@contextmanager
def loading_from(source: str, what: str) -> Iterator[None]:
    """Load `what` quietly, and turn a failure into a short message."""
    try:
        with quietly():
            yield
    except RunnerError:
        raise
    except Exception as error:
        reason = str(error).strip().partition("\n")[0][:300]
        advice = "Check model.name: a name on the hub, or a folder made by save_pretrained."
        if _is_from_hub(error):
            reason = str(error).strip()[:1500]  # Its later lines say how to get access.
            advice = "Check model.name. A gated or private model needs `hf auth login` or HF_TOKEN."
            if import_extra("huggingface_hub", "hf").is_offline_mode():
                advice = "HF_HUB_OFFLINE is set. Unset it to download, or name a folder."
        elif what != "config":
            advice += " data=table needs a text model, and data=images an image model."
        if "trust_remote_code" in str(error):
            reason = "it comes with Python code of its own."
            advice = "If you trust that code, set model.trust_remote_code=true."
        raise ConfigError(f"The {what} of {source} can't be loaded: {reason}\n{advice}") from error


def _is_from_hub(error: BaseException | None) -> bool:
    errors = import_extra("huggingface_hub.errors", "hf")
    kinds = (errors.HfHubHTTPError, errors.LocalEntryNotFoundError, errors.OfflineModeIsEnabled)
    return error is not None and (isinstance(error, kinds) or _is_from_hub(error.__cause__))


@contextmanager
def reading_lazily() -> Iterator[None]:
    """While FSDP defers tensors, have `from_pretrained` read each one only when it is used."""
    if not (deferred.is_deferring() and "transformers" in sys.modules):
        yield
        return
    with deferred.ordinary():
        names = vars(importlib.import_module("transformers.modeling_utils"))
    usual, names["safe_open"] = names.get("safe_open"), _File
    try:
        yield
    finally:
        names["safe_open"] = usual


class _File:
    """Stands in for safetensors' `safe_open`."""

    def __init__(self, path: str, *args: Batch, **options: Batch) -> None:
        self._path, self._file = path, safe_open(path, *args, **options)

    def __enter__(self) -> "_File":
        return self

    def __exit__(self, *error: Batch) -> None:
        self._file.__exit__(*error)

    def __getattr__(self, name: str) -> object:
        return getattr(self._file, name)

    def get_slice(self, name: str) -> "_Slice":
        with deferred.ordinary():
            mapped = self._file.get_tensor(name)
        tensor = deferred.from_reader(partial(_read, self._path, name), mapped)
        return _Slice(self._file.get_slice(name), tensor)


class _Slice:
    """Stands in for a slice of a safetensors file, and gives parts of a deferred tensor."""

    def __init__(self, real: object, tensor: Tensor) -> None:
        self._real, self._tensor = real, tensor

    def __getitem__(self, index: Batch) -> Tensor:
        return self._tensor[index]

    def __getattr__(self, name: str) -> object:
        return getattr(self._real, name)


def _read(path: str, name: str) -> Tensor:
    with safe_open(path, "pt", backend="pread") as file:
        return file.get_tensor(name).clone()
