"""Writing ONNX nodes as expressions."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import reduce

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

OPSET = 20
"""The first opset that has RegexFullMatch."""
ML_OPSET = helper.make_opsetid("ai.onnx.ml", 2)
DOUBLE, FLOAT, INT64 = TensorProto.DOUBLE, TensorProto.FLOAT, TensorProto.INT64


class Graph:
    """Collects nodes. Their values' names start with `prefix`."""

    def __init__(self, prefix: str) -> None:
        self.prefix = prefix
        self.nodes: list[NodeProto] = []
        self.constants: list[TensorProto] = []

    def add(self, operator: str, *inputs: Operand, **attributes: object) -> Value:
        names = [self.value(each).name for each in inputs]
        output = f"{self.prefix}{len(self.nodes)}"
        node = helper.make_node(operator, names, [output], output)
        node.attribute.extend(helper.make_attribute(*item) for item in attributes.items())
        self.nodes.append(node)
        return Value(self, output)

    def value(self, given: Operand) -> Value:
        """The operand as a `Value`, adding a constant if needed. A number becomes a double."""
        if isinstance(given, Value):
            return given
        if not isinstance(given, np.ndarray):
            given = np.array(given, object if isinstance(given, str) else float)
        name = f"{self.prefix}constant{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(given, name))
        return Value(self, name)


def _binary(operator: str) -> Callable[[Value, Operand], Value]:
    return lambda value, other: value.apply(operator, other)


@dataclass
class Value:
    graph: Graph
    name: str

    __add__, __sub__ = _binary("Add"), _binary("Sub")
    __mul__, __truediv__ = _binary("Mul"), _binary("Div")
    __lt__, __gt__ = _binary("Less"), _binary("Greater")
    __and__, __or__ = _binary("And"), _binary("Or")

    def __invert__(self) -> Value:
        return self.apply("Not")

    def __floordiv__(self, divisor: float) -> Value:
        """Divide, rounding towards zero."""
        return (self / divisor).cast(INT64).cast(DOUBLE)

    def __mod__(self, divisor: float) -> Value:
        """The remainder has the sign of this value."""
        return self.apply("Mod", divisor, fmod=1)

    def apply(self, operator: str, *others: Operand, **attributes: object) -> Value:
        return self.graph.add(operator, self, *others, **attributes)

    def cast(self, dtype: int) -> Value:
        return self.apply("Cast", to=dtype)

    def choose(self, if_true: Operand, if_false: Operand) -> Value:
        return self.apply("Where", if_true, if_false)

    def matches(self, pattern: str) -> Value:
        """Whether each string as a whole fits this RE2 pattern."""
        return self.apply("RegexFullMatch", pattern=pattern)

    def look_up(self, spellings: Mapping[int, str], around: Callable[[str], str]) -> Value:
        """The number whose pattern a string fits, once put in `around`, or else 0.

        ONNX can't take a string apart, so one expression tests for each bit of the number.
        """
        bits = []
        for bit in range(max(spellings).bit_length()):
            if chosen := [pattern for number, pattern in spellings.items() if number >> bit & 1]:
                bits.append(self.matches(around(any_of(chosen))).cast(DOUBLE) * 2**bit)
        return reduce(Value.__add__, bits)

    def failing_where(self, bad: Value, problem: str) -> Value:
        """This value, but the run stops where `bad`. ONNX has no assert, so an index overflows."""
        zero = self.graph.add("Gather", np.zeros(1), bad.cast(INT64))
        self.graph.nodes[-1].name += f": {problem}"  # The runtime's error names the node.
        return self + zero


Operand = Value | float | str | np.ndarray


def any_of(patterns: Iterable[str]) -> str:
    return f"(?:{'|'.join(patterns)})"
