import io

import numpy as np
import pytest

from runner.display.output import Output
from runner.display.plots import Plots, run_panels
from runner.results.curves import Curve


def drawn(values):
    curve = Curve(np.arange(1.0, len(values) + 1), np.array(values, dtype=float))
    stream = io.StringIO()
    Output(stream).show(Plots(run_panels({"val/loss": curve}, ["val/loss"])))
    return stream.getvalue().splitlines()


def dots(line):
    return [place for place, char in enumerate(line) if "\u2800" < char <= "\u28ff"]


def test_one_spike_in_many_points_is_drawn_where_it_is():
    values = np.zeros(200_000)
    values[100_001] = 5
    lines = drawn(values)
    [spike] = dots(lines[2])
    assert lines[2].lstrip().startswith("5┤")
    assert abs(spike - (lines[-1].index("100,000") + 3)) <= 1


@pytest.mark.parametrize(
    "values",
    [[0], [3], [1, 1], [-1.7e308, 1.7e308], [5e-324, 0], [1e-300, 1e-300, 1e300], [1, 1 + 1e-15]],
)
def test_any_finite_values_can_be_drawn(values):
    lines = drawn(values)
    assert any(map(dots, lines))
    assert any("┤" in line for line in lines)
