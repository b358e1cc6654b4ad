"""Checks model=timm and data.transform for real, against timm, torchvision and albumentations.

    python scripts/check_vision.py [--env FOLDER] [CHECK ...]

Those libraries need a matching build of torch, so they are not in the test suite's environment.
The checks run in FOLDER, a virtual environment that is made if it is missing. They download
timm/resnet18.a1_in1k.
"""

import argparse
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).parents[1]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--env", type=Path, default=ROOT / "build" / "vision")
    parser.add_argument("checks", nargs="*", help="Parts of the names of the checks to run.")
    given = parser.parse_args()
    python = given.env.absolute() / ("Scripts" if os.name == "nt" else "bin") / "python"
    if not given.env.exists():
        venv.create(given.env, with_pip=True)
        packages = ["-e", f"{ROOT}[timm]", "albumentations", "pytest"]
        subprocess.run([python, "-m", "pip", "install", *packages], check=True)
    command = [python, "-m", "pytest", "-q", ROOT / "scripts/vision_checks.py"]
    command += ["-k", " or ".join(given.checks)]
    quiet = os.environ | {"NO_ALBUMENTATIONS_UPDATE": "1"}
    return subprocess.run(command, cwd=ROOT, env=quiet).returncode


if __name__ == "__main__":
    sys.exit(main())
