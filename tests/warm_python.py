"""Stands for `python ARGS`, in real processes that are forked from one with torch imported.

Each line of input is a request in JSON. The replies are the child's id, and then its exit code.
"""

import gc
import json
import os
import runpy
import sys

import numpy as np
import torch

import runner.experiment.execute  # noqa: F401


def serve():
    """Returns only in a child, with its request."""
    gc.freeze()
    for line in sys.stdin:
        if not (child := os.fork()):
            return json.loads(line)
        print(child, flush=True)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
    os._exit(0)


def become(words, folder, environment, out, err):
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    for descriptor, name in enumerate((os.devnull, out, err)):
        opened = os.open(name, os.O_WRONLY if descriptor else os.O_RDONLY)
        os.dup2(opened, descriptor)
        os.close(opened)
    np.random.seed()  # As in a new process, or unseeded code would look repeatable.
    torch.seed()
    sys.path[0], sys.argv = folder, words[words[0] == "-m" :]
    if words[0] == "-m":
        runpy.run_module(words[1], run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(words[0], run_name="__main__")


if __name__ == "__main__":
    become(**serve())
