"""`data=none`: for work without a data set, such as a physics-informed network."""

from runner.data.splits import Splits


class NoData:
    """Stands for a data set whose every batch is None, and which has no epochs."""


def no_data() -> Splits:
    """Training never runs out of batches, and an evaluation gets one."""
    return Splits(NoData(), NoData(), fingerprint="none")
