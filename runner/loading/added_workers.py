"""`loader.workers=auto`: handing an epoch's loading over to workers, if that changes no batch.

Each epoch starts in this process. If that proves slow, workers are forked. They first load the
latest batch again, and take over only if they get the same. If they fail, this process goes on.
"""

import os
import pickle
import shutil
import stat
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain, tee
from pathlib import Path
from time import perf_counter

from torch.utils.data import Dataset

from runner.common import findings
from runner.common.processes.settings import start_loader_worker, usable_cores
from runner.common.tensors import rng
from runner.common.tensors.digests import short_digest
from runner.common.tensors.held import Keeper
from runner.common.tensors.torch_compat import stop_workers
from runner.common.tensors.walk import Node
from runner.common.types import Data
from runner.common.words import counted
from runner.errors import DataError
from runner.loading.base import LoadOptions, MicroBatch
from runner.loading.dataset_state import held_generators
from runner.loading.reach import Reach, check_unshared, outline
from runner.loading.workers import start_workers, usual_context, worker_pool

_SECONDS_TO_START, _SECONDS_TO_SEND = 0.5, 1e-3
"""Roughly what it costs to fork workers, and to get a batch from one."""
_MOST_WORKERS = 8
_CHANGES = "reading it changes its attributes"
_SHARED_BATCHES = 6
"""The room in shared memory for each worker: three batches, and as much again to spare."""


class AddedWorkers:
    """Loads batches, in this process unless `options.adds_workers`. `used` is the user's code."""

    def __init__(self, options: LoadOptions, **used: Data) -> None:
        self._options, self._used = options, used
        is_wanted = options.adds_workers and options.compute_device.type != "cpu"
        # Workers read ahead, so they would miss what a hook changes. Only a fork copies all else.
        is_safe = not options.may_change and usual_context() is not None
        self._is_unfit = not (is_wanted and is_safe and options.replaces is None)

    def load(
        self, fetcher: Dataset[MicroBatch], requests: Iterator[object], count: int
    ) -> Iterator[MicroBatch]:
        """The batch for each of `count` requests."""
        spent = 0.0
        for done, request in enumerate(requests):
            if spent > _SECONDS_TO_START and not self._is_unfit:
                each = spent / done
                if each > _SECONDS_TO_SEND and each * (count - done) > _SECONDS_TO_START:
                    yield from self._hand_over(fetcher, request, requests, 30 + 100 * each)
                    return
            began = perf_counter()
            batch = _fetch_here(fetcher, request)
            spent += perf_counter() - began
            yield batch

    def _hand_over(
        self, fetcher: Dataset[MicroBatch], first: object, rest: Iterator[object], timeout: float
    ) -> Iterator[MicroBatch]:
        keeper, loading = Keeper(Reach()), None
        keeper.add(self._used)
        batch, (ahead, rest) = _fetch_here(fetcher, first), tee(rest)
        unsent, data = [batch], f"The {self._options.split} data"
        try:
            options = replace(self._options, workers=self._count_workers(keeper, batch))
            pool = worker_pool(
                _Watched(fetcher, keeper.initial.values()), options, chain([first], ahead)
            )
            pool.timeout = timeout
            pool.worker_init_fn = partial(start_loader_worker, os.getpid(), _close_inherited)
            loading = start_workers(pool)
            if short_digest(next(loading), objects=True) != short_digest(batch, objects=True):
                raise DataError("a worker gets other values for the same rows")
            findings.decide(f"{data} is loaded by {counted(options.workers, 'worker')}.")
            yield unsent.pop()
            yield from (loaded for loaded, _ in zip(loading, rest, strict=True))
        except Exception as error:  # If it is the data set's own, it is raised again below.
            self._is_unfit = True
            cause = str(error).strip().rpartition("\n")[2]  # A worker's error is a traceback.
            findings.decide(f"{data} is loaded without workers: {cause}.")
        finally:
            stop_workers(loading)
        yield from chain(unsent, (_fetch_here(fetcher, request) for request in rest))

    def _count_workers(self, keeper: Keeper, batch: MicroBatch) -> int:
        """How many fit. `keeper` has noted the user's objects as they were before `batch`."""
        seeded = {id(each) for each in held_generators(self._used.get("data"))}
        check_unshared(Reach().visit(self._used), seeded, self._options.trained)
        if any(record.keys() != {"state"} for record in keeper.save()["objects"].values()):
            raise DataError(_CHANGES)
        sharers = self._options.ranks.local_size
        if (cores := usable_cores() // sharers - 1) < 1:
            raise DataError("no core is free")
        room = shutil.disk_usage("/dev/shm").free // sharers
        if not (fitting := room // (_SHARED_BATCHES * len(pickle.dumps(batch)))):
            raise DataError("/dev/shm is too small")
        return min(cores, fitting, _MOST_WORKERS)


def _fetch_here(fetcher: Dataset[MicroBatch], request: object) -> MicroBatch:
    with rng.fork_rng():
        return fetcher[request]


class _Watched(Dataset[MicroBatch]):
    """Fails at the first batch that changes the user's objects, as only a worker's copy would."""

    def __init__(self, fetcher: Dataset[MicroBatch], nodes: Collection[Node]) -> None:
        self._fetcher, self._nodes, self._before = fetcher, nodes, outline(nodes)

    def __getitem__(self, request: object) -> MicroBatch:
        batch = self._fetcher[request]
        if outline(self._nodes) != self._before:
            raise DataError(_CHANGES)
        return batch


def _close_inherited(_worker: int) -> None:
    """Make reads of the parent's files and sockets fail. Workers would share their positions."""
    import fcntl

    unusable = os.open("/", os.O_PATH)
    for number in (int(path.name) for path in list(Path("/proc/self/fd").iterdir())):
        with suppress(OSError):  # The listing's own descriptor has been closed.
            mode, flags = os.fstat(number).st_mode, fcntl.fcntl(number, fcntl.F_GETFL)
            is_read = number > 2 and not flags & os.O_WRONLY
            if is_read and (stat.S_ISREG(mode) or stat.S_ISSOCK(mode)):
                os.dup2(unusable, number)
