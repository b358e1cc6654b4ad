"""Runs the commands of the README and docs/, a page at a time, in a folder with sample files.

A block whose first line is `# NAME.py` or `# NAME.yaml` is saved as that file. A block after
`<!-- not run: REASON -->` is left out.

A page states a result by showing it under its `$ command` in a `console` block. Each line shown
must be part of a line that the command prints, in order; spacing and table borders don't count.
`...` stands for any text. A figure with four decimals is a measurement, and may be off by
`TOLERANCE`; all else is exact. Runs take 2 epochs by default, except on a page that shows output.
"""

import re
import shlex
from pathlib import Path
from typing import NamedTuple

import numpy as np
import openpyxl
import pytest
from PIL import Image

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"(<!-- not run: [^\n]+ -->\n+)?^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)
BORDER = re.compile(r"[\u2500-\u257f]")
MEASUREMENT = r"(?<![\d.=])(-?\d+\.\d{4})(?!\d)"
TOLERANCE = 0.005  # Another CPU may round so that one of the 359 validation digits changes class.


class File(NamedTuple):
    name: str
    text: str


class Command(NamedTuple):
    words: list[str]
    shown: list[str]


def commands_of(language, text):
    commands = []
    for line in text.replace("\\\n", " ").splitlines():
        if language == "console" and not line.startswith("$ "):
            commands[-1].shown.append(line)
        elif words := shlex.split(line.removeprefix("$ "), comments=True):
            commands.append(Command(words, []))
    return [each for each in commands if each.words[0] not in ("pip", "make", "git", "source")]


def steps_of(page):
    for not_run, language, text in BLOCK.findall(page.read_text()):
        if not_run:
            continue
        if file := re.match(r"# (\S+\.(py|yaml))\n", text):
            yield File(file[1], text)
        elif language in ("bash", "sh", "console"):
            yield from commands_of(language, text)


def plain(line):
    return " ".join(BORDER.sub(" ", line).split())


def agrees(shown, printed):
    parts = re.split(MEASUREMENT, shown)
    texts = [re.escape(text).replace(re.escape("..."), ".*") for text in parts[::2]]
    found = re.search(rf"(?<!\S){MEASUREMENT.join(texts)}(?!\S)", printed)
    return found is not None and all(
        abs(float(stated) - float(actual)) <= TOLERANCE
        for stated, actual in zip(parts[1::2], found.groups(), strict=True)
    )


def first_not_printed(shown, output):
    remaining = map(plain, output.splitlines())
    for line in filter(None, map(plain, shown)):
        if not any(agrees(line, printed) for printed in remaining):
            return line
    return None


def write_samples(project):
    random = np.random.default_rng(0)
    x = random.normal(size=(80, 3)).round(3)
    rows = [f"{a},{b},{'ab'[int(c > 0)]},{'yes' if a + c > 0 else 'no'}" for a, b, c in x]
    for name in ("churn.csv", "new.csv", "export/part-0.csv", "export/part-1.csv"):
        project.write(name, "\n".join(["age,spend,plan,churned", *rows]))
    later = (row.replace(",", "1,", 1) for row in rows)
    project.write("march.csv", "\n".join(["age,spend,plan,churned", *later]))
    posts = [f'{{"length": {a}, "spam": {int(b > 0)}, "rude": {int(c > 0)}}}' for a, b, c in x]
    project.write("posts.jsonl", "\n".join(posts))
    book = openpyxl.Workbook()
    book.active.append(["area", "sold", "price"])
    for number, (a, b, _) in enumerate(x):
        book.active.append([a, f"20{number // 10 + 10}-03-{number % 10 + 14}", 99.5 + a + b])
    book.save("houses.xlsx")
    np.savez("data.npz", x=x, y=(x[:, 0] > 0).astype(int))
    np.save("new.npy", x)
    project.write("book.txt", "It was the best of times, it was the worst of times. " * 60)
    Path("roads/masks").mkdir(parents=True)
    for number in range(6):
        Image.fromarray(np.tri(20, 24, number, bool)).save(f"roads/masks/{number}.png")
    for folder in ("pets/cat", "pets/dog", "new_photos", "roads/images"):
        Path(folder).mkdir(parents=True)
        for number in range(6):
            Image.fromarray(random.integers(0, 255, (20, 24, 3), "uint8")).save(
                f"{folder}/{number}.png"
            )


@pytest.mark.needs("language", "tables", "vision")
@pytest.mark.slow
@pytest.mark.parametrize("page", [p for p in PAGES if any(steps_of(p))], ids=lambda p: p.name)
def test_the_commands_work(project, warm_python, page):
    write_samples(project)
    steps = list(steps_of(page))
    if not any(isinstance(step, Command) and step.shown for step in steps):
        project.write("conf/config.yaml", "trainer: {epochs: 2}")
    folder = project.path
    for step in steps:
        if isinstance(step, File):
            project.write(*step)
            continue
        words, shown = step
        if words[0] == "cd":
            folder /= words[1]
        else:
            assert words[0] in ("runner", "python"), f"can't run {words}"
            words = words[: words.index(">")] if ">" in words else words
            environment = project.env | {"WANDB_MODE": "offline"}
            arguments = words[1:] if words[0] == "python" else ["-m", *words]
            done = warm_python.run(arguments, folder, environment)
            assert done.code == 0, f"{words}\n{done.out}{done.err}"
            missing = first_not_printed(shown, done.out + done.err)
            assert missing is None, f"{words} didn't print\n{missing}\nbut\n{done.out}{done.err}"


@pytest.mark.parametrize(
    ("shown", "holds"),
    [
        (["trained 900 steps", "val/accuracy   0.9694"], True),
        (["val/accuracy 0.9721"], True),
        (["trained ... lr 0.001"], True),
        (["val/accuracy 0.9794"], False),
        (["val/accuracy -0.9694"], False),
        (["val/accuracy 0.96"], False),
        (["val/loss 0.9694"], False),
        (["trained 90"], False),
        (["lr 0.002"], False),
        (["val/accuracy 0.9694", "trained 900 steps"], False),
    ],
)
def test_a_wrong_result_is_noticed(shown, holds):
    output = "│ trained      │ 900 steps │ lr 0.001 │\n│ val/accuracy │ 0.9694 │"
    assert (first_not_printed(shown, output) is None) == holds


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        headings = re.findall(r"(?m)^#+ (.+)", linked.read_text()) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


def test_the_manual_lists_every_check():
    source = "".join(file.read_text() for file in (ROOT / "runner").rglob("*.py"))
    names = set(re.findall(r'fail\(\s*"(\w+)"', source))
    assert len(names) > 50
    assert names <= set(re.findall(r"`(\w+)`", (ROOT / "docs/checks.md").read_text()))


def test_the_map_names_files_that_exist():
    named = re.findall(r"`(\w+/[\w/]+\.py)`", (ROOT / "docs/architecture.md").read_text())
    named = [name for name in named if not name.startswith(("domains/", "scripts/", "tests/"))]
    assert len(named) > 20
    assert [name for name in named if not (ROOT / "runner" / name).exists()] == []
