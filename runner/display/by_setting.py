"""`runner plot --x SETTING`: each setting's result as a point, against a setting or its size."""

import numpy as np

from runner.common.trees import is_within
from runner.common.words import first_few, natural_order
from runner.display.figure import Band, FigureContent, edges_of
from runner.display.standings import caveats, group_label
from runner.display.text import setting_text
from runner.errors import UserError
from runner.results.compare import provenance_of
from runner.results.entries import RunEntry
from runner.results.groups import Group, group_by, varied_settings
from runner.results.standings import Standings
from runner.results.uncertainty import mean_of
from runner.store.metrics import finite

SIZES = ("parameters", "macs")


class SettingContent(FigureContent):
    """A line for each value of `keys`, by default the settings that differ at the same x."""

    has_points = True

    def __init__(
        self, runs: list[RunEntry], keys: list[str], asked: list[str], top: int, x: str, kind: str
    ) -> None:
        for run in runs if x in SIZES else ():
            graph = run.read_graph()
            is_counted = graph and not (x == "macs" and graph.get("not_counted"))
            run.group_settings[x] = dict(graph or {}).get(x) if is_counted else None
        having = [run for run in runs if run.group_settings.get(x) is not None or x not in SIZES]
        alike = (varied_settings(group.counted) for group in group_by(having, [x]))
        keys = keys or list(dict.fromkeys(key for found in alike for key in found))
        points = Standings.of_runs(having, list(dict.fromkeys([x, *keys])))
        self.groups, self.x, self.kind, self.saved = group_by(having, keys), x, kind, set()
        explained = [*points.keys, "model"] if x in SIZES else points.keys
        # In a search, the points differ in other settings too, so no line runs through them.
        self.joined = all(is_within(key, *explained) for key in varied_settings(having))
        more, self.groups = self.groups[top:], self.groups[:top]
        self.labels = list(map(group_label, self.groups))
        values = [group.settings[x] for group in points.groups]
        if None in map(finite, values):
            self.ticks = sorted(set(map(setting_text, values)), key=natural_order)
            self.joined = False
        metrics = points.metrics(asked)[: None if asked else 2]
        self.panels = {m: [self._line(line, points, m) for line in self.groups] for m in metrics}
        self.panels = {metric: bands for metric, bands in self.panels.items() if any(bands)}
        if not self.panels:
            raise UserError(f"There is no point to draw: no finished run has {x} and a metric.")
        self.warnings = provenance_of(having, [run.label for run in having]).warnings
        self.warnings += caveats(Standings(explained, points.groups), metrics)
        if more:
            self.warnings.append(f"Only the first {top} lines are drawn. See --top.")
        if lacking := first_few(run.label for run in runs if run not in having):
            self.warnings.append(f"Not drawn, as the graph summary has no {x}: {lacking}.")

    def _line(self, line: Group, points: Standings, metric: str) -> Band | None:
        rows, repeats = [], 1
        for point in points.groups:
            if point.runs[0] in line.runs and (sample := point.sample(metric)):
                value, mean = point.settings[self.x], mean_of(sample)
                place = self.ticks.index(setting_text(value)) if self.ticks else value
                rows.append([place, mean, *(edges_of(sample, self.kind) or (mean, mean))])
                repeats = max(repeats, len(sample))
        if not rows:
            return None
        x, mean, low, high = np.array(sorted(rows), float).T
        return Band(x, mean, (low, high) if (low < high).any() else None, repeats)
