"""One ONNX model of three parts: the columns' encoders, the network, and its predictions."""

from collections.abc import Sequence
from functools import reduce

import numpy as np
import onnx
from onnx import helper

from runner.domains.tables.raw_export.columns import INPUT_TYPES, features_of
from runner.domains.tables.raw_export.graph import DOUBLE, ML_OPSET, OPSET, Graph, Value
from runner.domains.tables.reader.preprocessing import TablePreprocessing
from runner.inference.export import TensorInfo
from runner.tasks.decoders import Decoder

_IR_VERSION = 10
"""The newest version that onnxruntime 1.20 reads."""


def input_ports(table: TablePreprocessing) -> list[TensorInfo]:
    return [_port(each.name, INPUT_TYPES[each.type]) for each in table.encoders]


def encoders_alone(table: TablePreprocessing) -> onnx.ModelProto:
    """A model from the columns to their features."""
    graph = Graph(_prefix(table))
    features = _port(_features(graph, table).name, "float32", table.width)
    body = _finished(graph, "encoders", table, [features])
    opsets = [helper.make_opsetid("", OPSET), ML_OPSET]
    return helper.make_model(body, opset_imports=opsets, ir_version=_IR_VERSION)


def whole_model(
    members: Sequence[tuple[TablePreprocessing, onnx.ModelProto]],
    decoder: Decoder,
    example: np.ndarray,
) -> tuple[onnx.ModelProto, list[TensorInfo]]:
    """The model and its outputs. Each network maps its features to values such as `example`."""
    table, model = members[0]
    graph, answers = Graph(_prefix(table)), []
    for number, (own, network) in enumerate(members):
        body = onnx.compose.add_prefix_graph(network.graph, f"{graph.prefix}model{number}/")
        features = _features(graph, own)
        graph.nodes.append(helper.make_node("Identity", [features.name], [body.input[0].name]))
        graph.nodes += body.node
        graph.constants += body.initializer
        answers.append(Value(graph, body.output[0].name))
    values = reduce(Value.__add__, answers)
    if len(answers) > 1:
        values /= np.array(len(answers), example.dtype)
    ports = []
    for port, value in _predictions(values, decoder, example):
        while any(port["name"] == encoder.name for encoder in table.encoders):
            port["name"] += " (output)"
        graph.nodes.append(helper.make_node("Identity", [value.name], [port["name"]]))
        ports.append(port)
    whole = _finished(graph, "runner", table, ports)
    for node in whole.node:
        node.ClearField("metadata_props")  # The exporter's tracebacks, with the user's paths.
    model.graph.CopyFrom(whole)
    if any(node.domain == ML_OPSET.domain for node in whole.node):
        model.opset_import.append(ML_OPSET)
    return model, ports


def _finished(
    graph: Graph, name: str, table: TablePreprocessing, outputs: list[TensorInfo]
) -> onnx.GraphProto:
    takes, gives = list(map(_info, input_ports(table))), list(map(_info, outputs))
    return helper.make_graph(graph.nodes, name, takes, gives, graph.constants)


def _prefix(table: TablePreprocessing) -> str:
    """A prefix for the graph's inner names that no column's name starts with."""
    prefix = "_/"
    while any(encoder.name.startswith(prefix) for encoder in table.encoders):
        prefix = f"_{prefix}"
    return prefix


def _features(graph: Graph, table: TablePreprocessing) -> Value:
    parts = (features_of(each, Value(graph, each.name), table.dialect) for each in table.encoders)
    return graph.add("Concat", *(value for part in parts for value in part), axis=1)


def _predictions(
    values: Value, decoder: Decoder, example: np.ndarray
) -> list[tuple[TensorInfo, Value]]:
    def reaches(values: Value) -> Value:
        return values.apply("GreaterOrEqual", np.array(decoder.threshold, example.dtype))

    shape = example.shape[1:]
    probabilities = _port("probabilities", example.dtype, *shape), values
    if example.ndim == 2 and decoder.kind == "classes":
        labels = np.array(decoder.labels(example.shape[1]).tolist())
        is_text = labels.dtype.kind == "U"
        places = values.apply("ArgMax", axis=1, keepdims=0)
        if decoder.threshold is not None:
            positive = np.array(decoder.positive)
            reached = reaches(values.apply("Gather", positive, axis=1))
            places = reached.choose(positive, np.array(1 - decoder.positive))
        chosen = values.graph.add("Gather", labels.astype(object if is_text else np.int64), places)
        return [(_port("prediction", "string" if is_text else "int64"), chosen), probabilities]
    if example.ndim == 2 and decoder.kind == "labels":
        chosen = values.cast(DOUBLE) > 0.5 if decoder.threshold is None else reaches(values)
        return [(_port("prediction", "bool", *shape), chosen), probabilities]
    if shape == (1,):
        values, shape = values.apply("Squeeze", np.array([1])), ()
    return [(_port("prediction", example.dtype, *shape), values)]


def _port(name: str, dtype: object, *shape: int) -> TensorInfo:
    """An input or output. `shape` is that of one row."""
    return {"name": name, "shape": ["batch", *shape], "dtype": str(dtype)}


def _info(port: TensorInfo) -> onnx.ValueInfoProto:
    dtype = np.dtype(object if port["dtype"] == "string" else port["dtype"])
    kind = helper.np_dtype_to_tensor_dtype(dtype)
    return helper.make_tensor_value_info(port["name"], kind, port["shape"])
