"""A Ray cluster that only this machine can reach, and that reaches nothing."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

from runner.errors import import_extra


def import_ray(private: bool) -> ModuleType:
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    if private and "ray" not in sys.modules:
        # Despite its name, this is how Ray is told to use loopback, on Linux as well.
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    return import_extra("ray", "ray")


@contextmanager
def private_nodes() -> Iterator[None]:
    """Nodes that are started inside use loopback, and have no dashboard process.

    Ray starts that process even with the dashboard and usage statistics off, and it then asks the
    cloud providers' metadata addresses where it is running. There is no setting against that.
    """
    from unittest import mock

    import_ray(private=True)
    with (
        mock.patch.dict(os.environ, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0"),
        mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        mock.patch("ray._private.node.Node.start_api_server"),
    ):
        yield
