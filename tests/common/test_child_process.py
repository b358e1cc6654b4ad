import os
import signal
import sys
import time
from functools import partial

import pytest

from runner.common.failures import Failure, summarise, user_frames
from runner.common.processes.children import Reply, describe_exit, fork, spawn
from runner.common.processes.signals import Interrupted, release_signals
from runner.errors import ConfigError

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs fork")


@pytest.fixture(params=[spawn, fork])
def call(request, tmp_path):
    """Runs a function in a child, and gives the exit code and the reply."""

    def call(function, then_signal=None):
        reply = Reply(tmp_path / "reply")
        variables = {"PYTHONPATH": os.pathsep.join(sys.path), "GREETING": "hello"}
        child = request.param(function, reply, variables, tmp_path / "log")
        try:
            if then_signal:
                child.send_signal(then_signal)
            deadline = time.monotonic() + 60
            while child.poll() is None and time.monotonic() < deadline:
                time.sleep(0.01)
            return child.poll(), reply.read()
        finally:
            child.kill()

    return call


def greet(text, _signals):
    print(os.environ["GREETING"])
    return len(text)


def fail(_signals):
    raise KeyError("no such thing")


def die(_signals):
    os.kill(os.getpid(), signal.SIGKILL)


def wait_for_signal(_signals):
    release_signals()
    time.sleep(60)


def test_a_function_goes_in_memory_and_its_value_comes_back(call, tmp_path):
    assert call(partial(greet, "hunter2" * 100_000)) == (0, 700_000)
    assert (tmp_path / "log").read_text() == "hello\n"
    assert not [path for path in tmp_path.iterdir() if b"hunter2" in path.read_bytes()]


def test_an_exception_comes_back_with_its_type_and_frames(call):
    error = call(fail)[1].error()
    assert (type(error), error.args) == (KeyError, ("no such thing",))
    assert user_frames(error)[-1].name == "fail"


def test_a_death_leaves_no_reply_and_is_described(call):
    code, reply = call(die)
    assert reply is None
    assert describe_exit(code).startswith("was killed by signal 9 (SIGKILL).")


def test_an_early_signal_waits_until_the_child_is_ready(call):
    error = call(wait_for_signal, then_signal=signal.SIGTERM)[1].error()
    assert (type(error), error.exit_code) == (Interrupted, 143)


def test_an_exception_that_cannot_be_pickled_reads_the_same_in_another_process():
    class OddError(ConfigError):
        def __init__(self, a, b):
            super().__init__(f"{a} and {b}")

    for raised in (OddError(1, 2), KeyError(lambda: 0)):
        try:
            raise raised
        except Exception as error:
            carried = Failure.of(error).error()
        assert summarise(carried) == summarise(raised)
        assert user_frames(carried) == user_frames(raised) != []
        assert getattr(carried, "exit_code", 1) == getattr(raised, "exit_code", 1)
