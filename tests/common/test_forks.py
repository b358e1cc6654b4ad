"""Each case is a program of its own, as fork handlers can't be taken back."""

import subprocess
import sys

START = """
import gc, io, os, sys, threading, time
from runner.common.processes.forks import safe_forks

def in_child(work):
    with safe_forks():
        child = os.fork()
    if not child:
        work()
        sys.stdout.flush()
        os._exit(0)
    os.waitpid(child, 0)
"""


def printed(project, code):
    command = [sys.executable, project.write("program.py", START + code)]
    return subprocess.run(command, capture_output=True, text=True, check=True, timeout=60).stdout


def test_a_child_that_hangs_as_it_starts_is_replaced(project):
    code = """
from runner.common.processes import forks
forks._SECONDS_TO_START = (0.1, 30)
lock = threading.Lock()
lock.acquire()
os.register_at_fork(after_in_child=lock.acquire)
os.register_at_fork(after_in_parent=lambda: lock.locked() and lock.release())
in_child(lambda: print("worked"))
try:
    os.wait()
except ChildProcessError:
    print("none left")
"""
    assert printed(project, code) == "worked\nnone left\n"


def test_a_child_can_import_what_another_thread_was_importing(project):
    project.write("slow.py", "import sys, time\nsys.began.set()\ntime.sleep(0.2)\nvalue = 7")
    code = """
sys.began = threading.Event()
threading.Thread(target=__import__, args=["slow"]).start()
sys.began.wait()
in_child(lambda: print(__import__("slow").value))
"""
    assert printed(project, code) == "7\n"


def test_a_child_can_print_while_another_thread_draws(project):
    code = """
from rich.live import Live
from rich.console import Console

class Slow(io.FileIO):
    def write(self, data):
        if threading.current_thread() is not threading.main_thread():
            writing.set()
            time.sleep(999)
        return super().write(data)

writing = threading.Event()
sys.stdout = io.TextIOWrapper(io.BufferedWriter(Slow(1, "w")))
Live("bar", console=Console(force_terminal=True, _environ={})).start()
writing.wait()
in_child(lambda: print("worked"))
os._exit(0)
"""
    assert printed(project, code).endswith("worked\n")


def test_a_child_leaves_its_parents_garbage_alone(project):
    code = """
class Garbage:
    def __del__(self):
        print("freed in", "parent" if os.getpid() == parent else "child")

gc.disable()
parent, garbage = os.getpid(), Garbage()
garbage.itself = garbage
del garbage
in_child(gc.collect)
gc.collect()
"""
    assert printed(project, code) == "freed in parent\n"
