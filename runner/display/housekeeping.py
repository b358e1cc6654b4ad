"""What `runner rm` lists."""

from collections.abc import Sequence

from rich.filesize import decimal

from runner.common.words import counted, first_few
from runner.display.output import Output
from runner.display.text import one_line
from runner.results.entries import RunOrSweep, SweepEntry
from runner.store.removal import Removal


def show_removals(output: Output, planned: Sequence[tuple[RunOrSweep, Removal]]) -> None:
    """A line for each, never cut, as the user decides by it."""
    for entry, removal in planned:
        about = [str(entry.status)]
        if isinstance(entry, SweepEntry):
            about.append(f"a sweep of {counted(entry.trial_count, 'trial')}")
        if entry.tags:
            about.append(f"tagged {', '.join(entry.tags)}")
        if removal.checkpoints and not entry.status.is_done:
            about.append("a resume would start over")
        what = "" if removal.checkpoints is None else "the checkpoints of "
        line = f"{decimal(removal.size):>10}  {what}{entry.path}  ({'; '.join(about)})"
        output.line(one_line(line))
        if kept := [str(path.relative_to(removal.folder)) for path in removal.kept]:
            output.line(one_line(f"{'':12}but not what was added: {first_few(kept, 10)}"))
    output.line(f"{decimal(sum(removal.size for _, removal in planned)):>10}  in all")
