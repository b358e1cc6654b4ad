"""Runs the commands of the README and docs/, a page at a time, in a folder with sample files.

A block whose first line is `# NAME.py` or `# NAME.yaml` is saved as that file. A block after
`<!-- not run: REASON -->` is left out.
"""

import re
import shlex
from pathlib import Path

import numpy as np
import openpyxl
import pytest
from PIL import Image

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"(<!-- not run: [^\n]+ -->\n+)?^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def steps_of(page):
    for not_run, language, text in BLOCK.findall(page.read_text()):
        if not_run:
            continue
        if file := re.match(r"# (\S+\.(py|yaml))\n", text):
            yield "write", file[1], text
        elif language in ("bash", "sh", "console"):
            lines = text.replace("\\\n", " ").splitlines()
            if language == "console":
                lines = [line[2:] for line in lines if line.startswith("$ ")]
            for words in filter(None, (shlex.split(line, comments=True) for line in lines)):
                if words[0] not in ("pip", "make", "git", "source"):
                    yield words


def write_samples(project):
    random = np.random.default_rng(0)
    project.write("conf/config.yaml", "trainer: {epochs: 2}")  # To keep every run short.
    x = random.normal(size=(80, 3)).round(3)
    rows = [f"{a},{b},{'ab'[int(c > 0)]},{'yes' if a + c > 0 else 'no'}" for a, b, c in x]
    for name in ("churn.csv", "march.csv", "new.csv", "export/part-0.csv", "export/part-1.csv"):
        project.write(name, "\n".join(["age,spend,plan,churned", *rows]))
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
    for folder in ("pets/cat", "pets/dog", "new_photos"):
        Path(folder).mkdir(parents=True)
        for number in range(6):
            Image.fromarray(random.integers(0, 255, (20, 24, 3), "uint8")).save(
                f"{folder}/{number}.png"
            )


@pytest.mark.slow
@pytest.mark.parametrize("page", [p for p in PAGES if any(steps_of(p))], ids=lambda p: p.name)
def test_the_commands_work(project, warm_python, page):
    write_samples(project)
    folder = project.path
    for words in steps_of(page):
        if words[0] == "write":
            project.write(*words[1:])
        elif words[0] == "cd":
            folder /= words[1]
        else:
            assert words[0] in ("runner", "python"), f"can't run {words}"
            words = words[: words.index(">")] if ">" in words else words
            environment = project.env | {"WANDB_MODE": "offline"}
            arguments = words[1:] if words[0] == "python" else ["-m", *words]
            done = warm_python.run(arguments, folder, environment)
            assert done.code == 0, f"{words}\n{done.out}{done.err}"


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
