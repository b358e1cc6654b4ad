"""The content of graph.json."""

from typing import Any

Graph = dict[str, Any]
