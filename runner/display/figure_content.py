"""Which lines a figure has, and what they are called."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from runner.common.words import first_few
from runner.display.standings import caveats, group_label
from runner.errors import UserError
from runner.results.bands import Band, band_of, curves_by, drawn_members
from runner.results.curves import Curves
from runner.results.groups import Group
from runner.results.metric_names import is_of_optimizer, to_plot
from runner.results.provenance import provenance_of
from runner.results.standings import Standings

_MOST_PANELS = 12
_BANDS = {
    "ci": "their 95% confidence intervals",
    "sd": "one standard deviation",
    "range": "the lowest and highest values",
}


class FigureContent:
    """The first `top` groups, each as a line. One from a single folder in `names` has its name."""

    def __init__(
        self,
        standings: Standings,
        patterns: Sequence[str],
        top: int,
        x: str,
        kind: str,
        names: Mapping[Path, str],
    ) -> None:
        every = [group for group in standings.groups if drawn_members(group)]
        self.groups, self.kind = every[:top], kind
        self.members = list(map(drawn_members, self.groups))
        self.labels = [self._label(group, names) for group in self.groups]
        drawn = [member for members in self.members for member in members]
        curves = {member: curves_by(member, x) for member in drawn}
        if not any(curves.values()):
            raise UserError(f"There is no curve to draw: no run has recorded a whole {x} yet.")
        metrics = to_plot({m.label: curves[m] for m in drawn}, drawn[0].run.monitored, patterns)
        if not patterns:
            telling = [name for name in metrics if name.startswith("val/")]
            metrics = (telling or [n for n in metrics if not is_of_optimizer(n)] or metrics)[:2]
        if not (metrics := [name for name in metrics if not _is_final_test(name, curves.values())]):
            raise UserError("The test is run once, so it has no curve. `runner compare` shows it.")
        if len(metrics) > _MOST_PANELS:
            raise UserError(f"That is {len(metrics)} metrics. A figure takes up to {_MOST_PANELS}.")
        self.warnings = provenance_of([m.run for m in drawn], [m.label for m in drawn]).warnings
        self.warnings += self._left_out(standings, every)
        self.panels: dict[str, list[Band | None]] = {}
        for metric in metrics:
            bands = []
            for label, members in zip(self.labels, self.members, strict=True):
                having = [(m.repeat, curves[m][metric]) for m in members if metric in curves[m]]
                bands.append(band := band_of(having, kind) if having else None)
                if band is None or len(having) < len(members):
                    why = "share no step of" if having and not band else "don't all have"
                    self.warnings.append(f"The runs of {label} {why} {metric}.")
                elif band.is_cut:
                    self.warnings.append(f"{label} is drawn to where its shortest repeat ends.")
            if any(bands):
                self.panels[metric] = bands
        if not self.panels:
            raise UserError(f"There is no curve to draw. {' '.join(self.warnings[-1:])}")
        self.warnings = list(dict.fromkeys(self.warnings))

    @property
    def about_bands(self) -> str:
        """For the figure's caption."""
        if not any(band and band.edges for bands in self.panels.values() for band in bands):
            return ""
        return f"Lines are means over repeats, and bands are {_BANDS[self.kind]}."

    def lines(self, labels: Sequence[str]) -> list[dict[str, object]]:
        """The numbers that are drawn."""
        return [
            {
                "label": labels[place],
                "settings": group.settings,
                "runs": [str(member.run.path.absolute()) for member in self.members[place]],
                "curves": {
                    metric: _points(band)
                    for metric, bands in self.panels.items()
                    if (band := bands[place])
                },
            }
            for place, group in enumerate(self.groups)
        ]

    def _label(self, group: Group, names: Mapping[Path, str]) -> str:
        members = drawn_members(group)
        sources = {names.get(m.run.path) or names.get(m.run.path.parent) for m in members}
        label = (sources.pop() if len(sources) == 1 else None) or group_label(group)
        statuses = sorted({member.left_out for member in members} - {""})
        repeats = len({member.repeat for member in members})
        remarks = [f"n={repeats}"] * (repeats > 1) + statuses
        return f"{label} ({', '.join(remarks)})" if remarks else label

    def _left_out(self, standings: Standings, every: list[Group]) -> list[str]:
        complete = [Group(group.settings, group.counted) for group in self.groups]
        notes = caveats(Standings(standings.keys, complete), [])
        members = [(m, drawn_members(g)) for g in standings.groups for m in g.members]
        if names := [f"{m.label} ({m.left_out})" for m, drawn in members if m not in drawn]:
            notes.append(f"Not drawn: {first_few(names)}.")
        if len(every) > len(self.groups):
            notes.append(
                f"Only the first {len(self.groups)} of {len(every):,} are drawn. See --top."
            )
        return notes


def _is_final_test(metric: str, runs: Iterable[Curves]) -> bool:
    points = (len(curves[metric].steps) for curves in runs if metric in curves)
    return metric.startswith("test/") and max(points) == 1


def _points(band: Band) -> dict[str, object]:
    low, high = (edge.tolist() for edge in band.edges) if band.edges else (None, None)
    points = {"x": band.x.tolist(), "mean": band.mean.tolist()}
    return {"n": band.repeats, **points, "low": low, "high": high}
