"""Runs the tests in a fresh environment: with the oldest libraries allowed, or another Python.

    python scripts/check_versions.py oldest --python python3.11
    python scripts/check_versions.py newest --python python3.14 -- tests/config

A torch that the given Python has already is used if it fits, which saves a large download.
What follows `--` goes to pytest. The extras are left out, so the tests that need one are too.
"""

import argparse
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TEST_TOOLS = (
    "pytest",
    "pytest-xdist",
    "hypothesis",
    "psutil",
    "openpyxl",
    "jiwer",
    "schedulefree",
    "grimp",
)
NEED_EXTRAS = (
    "integrations",
    "test_docs.py",
    "hooks/loggers",
    "integrations/test_torchmetrics.py",
    "sweep/test_clusters.py",
)


def lower_bounds() -> list[str]:
    """Each dependency at the first release that its `>=` allows, with that release's patches."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    bounds = (each.partition(",")[0].split(">=") for each in project["dependencies"])
    return [f"{name}=={version}.*" for name, version in bounds]


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("libraries", choices=["oldest", "newest"])
    parser.add_argument("--python", default=sys.executable)
    parser.add_argument("--venv", type=Path, help="Keep the environment here, for another try.")
    words = sys.argv[1:]
    end = words.index("--") if "--" in words else len(words)
    options, for_pytest = parser.parse_args(words[:end]), words[end + 1 :]

    wanted = lower_bounds() if options.libraries == "oldest" else []
    with tempfile.TemporaryDirectory() as scratch:
        venv = (options.venv or Path(scratch)).absolute()
        python = str(venv / "bin" / "python")
        subprocess.run([options.python, "-m", "venv", "--system-site-packages", venv], check=True)
        install = [
            python,
            "-m",
            "pip",
            "install",
            "--quiet",
            *wanted,
            *TEST_TOOLS,
            "--editable",
            ".",
        ]
        subprocess.run(install, cwd=ROOT, check=True)
        tests = [python, "-m", "pytest", "--quiet", "--numprocesses=auto"]
        tests += [f"--ignore=tests/{path}" for path in NEED_EXTRAS]
        tests += ["-k", "not (hf or onnx or adafactor)"]
        return subprocess.run([*tests, *for_pytest], cwd=ROOT).returncode


if __name__ == "__main__":
    sys.exit(main())
