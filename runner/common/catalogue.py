"""`runner.tasks`, `runner.evaluators` and `runner.hooks` as catalogues that import on demand."""

import pkgutil
import sys
from collections.abc import Callable, Mapping

from runner.common import plugins


def lazy_attributes(
    package: str, stock: Mapping[str, str]
) -> tuple[Callable[[str], object], Callable[[], list[str]]]:
    """A `__getattr__` and a `__dir__` for `package`.

    They offer the `stock` classes, each given with the submodule that defines it, and the entries
    that plug-ins have in the table of the package's name, such as `[hooks]`.
    """
    table = package.rpartition(".")[2]

    def find(name: str) -> object:
        if name in stock:
            return pkgutil.resolve_name(f"{package}.{stock[name]}:{name}")
        if name == "__all__":
            return [each for each in names() if each[0].isupper() and each != "TYPE_CHECKING"]
        if name not in plugins.extensions(table):
            raise AttributeError(f"module '{package}' has no attribute '{name}'")
        return plugins.extensions(table)[name].load()

    def names() -> list[str]:
        return sorted({*vars(sys.modules[package]), *stock, *plugins.extensions(table)})

    return find, names
