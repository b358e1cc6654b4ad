"""`data=none`: for work without a data set, such as a physics-informed network."""

from runner.data.splits import Splits


class NoData:
    """Stands for a data set whose every batch is None. It has no epochs."""


def no_data() -> Splits:
    """Evaluation is on one such batch."""
    return Splits(NoData(), NoData(), fingerprint="none")
