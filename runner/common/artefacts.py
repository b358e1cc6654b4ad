"""Results that aren't single numbers: pictures, texts, tables, matrices and the graph summary."""

import base64
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields, is_dataclass
from typing import Literal, Required, TypedDict, cast

from runner.common.secrets import hide
from runner.errors import DataError, did_you_mean, warn

Shapes = list[list[int | None]]
"""The shape of each tensor of an output. None is a ragged dimension."""


class Node(TypedDict):
    id: int
    """The node's index in `nodes`, where a parent comes before its children."""
    parent: int | None
    name: str
    scope: str
    """The names from the root down to this node, joined by slashes."""
    calls: int
    output_shapes: Shapes
    not_counted: int
    """How many operator calls have an unknown cost, which `macs` leaves out."""


class OperatorNode(Node):
    type: Literal["operator"]
    macs: int | None


_Class = TypedDict("_Class", {"class": str})


class LayerNode(Node, _Class):
    type: Literal["layer"]
    macs: int
    attribute: str
    """The dotted path from the calling layer. `path` starts from the model."""
    path: str
    total_calls: int
    """The module's calls in all scopes together."""
    parameters: int
    shared_parameters: int
    """How many of the layer's parameters an earlier node has counted."""


class UnusedModule(TypedDict):
    name: str
    path: str
    parameters: int


class Graph(TypedDict):
    """The content of graph.json. docs/summary.md describes it for users."""

    format: int
    total_operators: int
    total_layers: int
    operators: dict[str, int]
    layers: dict[str, int]
    parameters: int
    trainable: int
    macs: int
    """Multiply-accumulates for one sample, as in the nodes."""
    not_counted: dict[str, int]
    samples: int
    unused: list[UnusedModule]
    nodes: list[LayerNode | OperatorNode]


Cell = str | float | None
MEDIA = ("image", "text")
"""The kinds that are stored at every step. Other kinds keep only their latest version."""
_KINDS = (*MEDIA, "table", "matrix", "graph")
_IMAGE_OPTIONS = ("range", "layout", "columns")


class Frame(TypedDict):
    """A stored picture or text. `file` is a path from the run's folder."""

    step: int
    name: str
    kind: Literal["image", "text"]
    file: str
    caption: str | None


class Artefact(TypedDict, total=False):
    """An artefact as hooks get it. `prepared` makes one from the many forms that users publish."""

    kind: Required[Literal["image", "text", "table", "matrix", "graph"]]
    png: bytes
    text: str
    caption: str | None
    rows: Sequence[Sequence[Cell]]
    columns: Sequence[str]
    """A table's headings."""
    images: Sequence[str]
    """A PNG thumbnail in base64 for each row of a table."""
    values: Sequence[Mapping[str, str]]
    """The data's own cells for each row of a table. They are not sent to trackers."""
    has_rows: bool
    """Whether a table holds rows of the data. A tracker gets it only with `rows=true`."""
    searched: int
    """How many rows a table of the worst ones was chosen from."""
    labels: Sequence[str]
    """The names of a matrix's rows, which are also those of its columns."""
    graph: Graph
    depth: int
    """How many levels of the graph's modules to show."""
    quiet: bool
    """Whether the artefact is only stored, and not printed."""
    name: str
    step: int
    """`name` and `step` are added when the artefact is stored."""
    file: str
    history: list[Frame]
    """For a picture or text that is read back: `file` is the latest, `history` has every step."""


def prepared(name: str, given: object, classes: Sequence[str] | None = None) -> Artefact:
    """A published artefact in the form that hooks get. An unknown kind is left unchanged."""
    try:
        if not isinstance(given, Mapping):
            raise DataError(
                'give a dict, such as {"kind": "image", "image": ...} or '
                f'{{"kind": "text", "text": ...}}, not a {type(given).__name__}.'
            )
        kind = given.get("kind")
        if kind in MEDIA:
            return _image(name, given) if kind == "image" else _text(name, given)
        if kind in ("table", "matrix"):
            return with_labels(_table(given), classes)
    except DataError as error:
        raise DataError(f"The artefact '{name}' can't be published: {error}") from None
    if kind not in _KINDS:
        problem = f"has the kind {kind!r}, which is stored as JSON but not shown"
        warn(f"The artefact '{name}' {problem}. {did_you_mean(str(kind), _KINDS[:-1])}")
    return cast(Artefact, given)


def with_labels(artefact: Artefact, classes: Sequence[str] | None) -> Artefact:
    """A matrix with a row for each class gets the classes' names, unless it has its own."""
    if classes and artefact.get("kind") == "matrix" and len(classes) == len(artefact["rows"]):
        return {"labels": classes, **artefact}
    return artefact


def plain(value: object) -> object:
    """The value with its tensors and arrays as numbers and lists, for JSON."""
    if is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in fields(value)}
    if isinstance(value, Mapping):
        return {plain(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return list(map(plain, value))
    dense = value.to_dense() if hasattr(value, "to_dense") else value
    return dense.tolist() if hasattr(dense, "tolist") else value


def _image(name: str, given: Mapping[str, object]) -> Artefact:
    from runner.common.pictures import is_picture, to_png

    wanted = "picture: a tensor or array of 2 to 4 axes, a PIL image, a figure or a file"
    value, artefact = _content(name, given, is_picture, wanted, _IMAGE_OPTIONS)
    return artefact | {"png": to_png(value, *map(given.get, _IMAGE_OPTIONS))}


def _text(name: str, given: Mapping[str, object]) -> Artefact:
    def is_text(value: object) -> bool:
        parts = value if isinstance(value, list | tuple) else [value]
        return all(isinstance(part, str) for part in parts)

    value, artefact = _content(name, given, is_text, "text: a string, or a list of strings")
    text = "\n".join(value) if isinstance(value, list | tuple) else str(value)
    return artefact | {"text": hide(text)}


def _content(
    name: str,
    given: Mapping[str, object],
    fits: Callable[[object], bool],
    wanted: str,
    options: Sequence[str] = (),
) -> tuple[object, Artefact]:
    """The one value that `fits`, whatever its key, and the rest of the artefact."""
    kind, caption_key = str(given["kind"]), "caption" if "caption" in given else "title"
    known = ("kind", "quiet", caption_key, *options)
    rest = {key: value for key, value in given.items() if key not in known}
    found = [key for key in ([kind] if kind in rest else rest) if fits(rest[key])]
    if len(found) > 1:
        raise DataError(
            f"it has several values that could be the {kind}: {', '.join(map(str, found))}. "
            f'Put them in one list, as "{kind}", or publish each under its own name.'
        )
    if not found:
        held = ", ".join(f"`{key}` is {_described(value)}" for key, value in rest.items())
        raise DataError(f"it has no {wanted}.{f' Here {held}.' if held else ''}")
    if unused := [str(key) for key in rest if key != found[0]]:
        taken = ", ".join(known[1:])
        warn(f"The artefact '{name}' has unused keys: {', '.join(unused)}. It takes {taken}.")
    caption = plain(given.get(caption_key))
    caption = ", ".join(map(str, caption)) if isinstance(caption, list) else caption
    if caption is not None:  # A decoder that was cut off may leave half a character.
        caption = str(caption).encode(errors="backslashreplace").decode()
    return rest[found[0]], cast(Artefact, {**given, "caption": caption})


def _table(given: Mapping[str, object]) -> Artefact:
    needed = ("columns", "rows") if given["kind"] == "table" else ("rows",)
    if missing := [key for key in needed if given.get(key) is None]:
        raise DataError(f"a {given['kind']} needs `{missing[0]}`.")
    table = {key: plain(value) for key, value in given.items() if key != "images"}
    if (images := given.get("images")) is not None:
        table["images"] = list(map(_thumbnail, cast(Sequence[object], images)))
    return cast(Artefact, table)


def _thumbnail(image: object) -> str | None:
    """A picture as an item of a table's `images`."""
    if image is None or isinstance(image, str):
        return image
    from runner.common.pictures import to_png

    return base64.b64encode(to_png(image)).decode()


def _described(value: object) -> str:
    shape = getattr(value, "shape", None)
    return f"a {type(value).__name__}" + ("" if shape is None else f" of shape {tuple(shape)}")
