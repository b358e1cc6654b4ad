"""What a sweep remembers of its data, to tell whether it has changed."""

from typing import NamedTuple

from runner.config import Config
from runner.store.records import DataRecord


class DataReading(NamedTuple):
    """The first trial of a sweep that read some data, and what its run recorded of it."""

    number: int
    config: Config
    data: DataRecord

    def agrees_with(self, other: DataRecord) -> bool:
        ours, theirs = self.data["probes"], other["probes"]
        same_rows = all(ours[row] == theirs[row] for row in ours.keys() & theirs.keys())
        return same_rows and self.data["fingerprint"] == other["fingerprint"]
