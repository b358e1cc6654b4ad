"""Redraw docs/terminal.svg from a real `runner train` in a real terminal. Needs tmux."""

import io
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from rich.console import Console
from rich.text import Text

COMMAND = "runner train hooks.evaluate.every=4"
COLUMNS = 100


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        tmux = ["tmux", "-u", "-S", f"{folder}/socket"]
        shell = f"echo '$ {COMMAND}'; {Path(sys.executable).parent}/{COMMAND}; touch done; sleep 60"
        size = ["-x", str(COLUMNS), "-y", "80"]
        subprocess.run([*tmux, "new-session", "-d", "-c", folder, *size, shell], check=True)
        while not Path(folder, "done").exists():
            time.sleep(0.2)
        screen = subprocess.check_output([*tmux, "capture-pane", "-p", "-e"], text=True)
        subprocess.run([*tmux, "kill-server"], check=True)
    console = Console(record=True, width=COLUMNS, file=io.StringIO())
    console.print(Text.from_ansi(screen.rstrip()))
    # Without the web font, the picture asks nothing of the network.
    picture = re.sub(r"@font-face \{.*?\}", "", console.export_svg(title=""), flags=re.DOTALL)
    (Path(__file__).parents[1] / "docs" / "terminal.svg").write_text(picture)


if __name__ == "__main__":
    main()
