import json
import warnings

import pytest

from runner.errors import RunnerWarning
from runner.store.media import MediaFiles
from runner.store.metrics import MetricsFile, copy_of, read_rows

ROWS = [{"step": step, "val/{a}": 1 / step, "lr": 1e-5} for step in range(1, 9)]
RESAVED = {
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf16": lambda text: text.encode("utf-16"),
    "no last newline": lambda text: text.rstrip().encode(),
    "blank lines": lambda text: text.replace("\n", " \n\n").encode(),
    "zeros after a power cut": lambda text: text.encode() + bytes(4096),
    "compact": lambda text: text.replace(" ", "").encode(),
    "indented": lambda text: text.replace(', "', ',\n  "').encode(),
}
LOST = {
    "deleted": lambda path: path.unlink(),
    "emptied": lambda path: path.write_text(""),
    "first row": lambda path: path.write_text(path.read_text().partition("\n")[2]),
    "cut": lambda path: path.write_text(path.read_text()[:70]),
}


def write(path, rows, size=0):
    """Returns the size after each row."""
    file, sizes = MetricsFile(path, size), []
    for row in rows:
        file.append(row)
        sizes.append(file.size)
    file.close()
    return sizes


@pytest.fixture
def path(tmp_path):
    return tmp_path / "metrics.jsonl"


@pytest.mark.parametrize("has_copy", [True, False])
@pytest.mark.parametrize("saved", [4, 6])
@pytest.mark.parametrize("how", RESAVED)
def test_a_file_that_an_editor_saved_goes_on_as_if_untouched(path, how, saved, has_copy):
    size = write(path, ROWS[:6])[saved - 1]
    path.write_bytes(RESAVED[how](path.read_text()))
    if not has_copy:
        copy_of(path).unlink()
    with warnings.catch_warnings(action="error"):
        write(path, ROWS[saved:], size)
    assert path.read_bytes().decode() == "".join(json.dumps(row) + "\n" for row in ROWS)


@pytest.mark.parametrize("how", LOST)
def test_lost_rows_come_back_from_the_copy(path, how):
    size = write(path, ROWS[:6])[3]
    LOST[how](path)
    with pytest.warns(RunnerWarning, match="restored"):
        write(path, ROWS[4:], size)
    assert list(read_rows(path)) == ROWS


@pytest.mark.parametrize("how", LOST)
def test_without_a_copy_the_gap_is_told_and_no_row_comes_twice(path, how):
    size = write(path, ROWS[:6])[3]
    LOST[how](path)
    copy_of(path).unlink()
    with pytest.warns(RunnerWarning, match="gap"):
        write(path, ROWS[4:], size)
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    assert rows[-4:] == ROWS[4:] and all(row in ROWS[:4] for row in rows[:-4])


@pytest.mark.parametrize("how", LOST)
def test_rows_lost_while_the_run_goes_on_come_back(path, how, monkeypatch):
    monkeypatch.setattr("runner.store.metrics._SECONDS_TO_SETTLE", 0)
    file = MetricsFile(path)
    for row in ROWS[:-1]:
        file.append(row)
    LOST[how](path)
    with pytest.warns(RunnerWarning, match="restored"):
        file.append(ROWS[-1])
    file.close()
    assert list(read_rows(path)) == ROWS


def test_an_edit_is_set_aside_rather_than_lost(path):
    size = write(path, ROWS)[-1]
    path.write_text(edited := path.read_text().replace("0.5", "0.4"))
    with pytest.warns(RunnerWarning, match="metrics.jsonl.found"):
        write(path, [], size)
    assert path.with_name("metrics.jsonl.found").read_text() == edited


def test_an_index_of_media_saved_with_crlf_keeps_its_files(tmp_path):
    media = MediaFiles(tmp_path)
    for step in (1, 2, 3):
        size = media.size
        media.add("sample", {"kind": "text", "text": str(step), "caption": None}, step)
    media.index.write_bytes(RESAVED["crlf"](media.index.read_text()))
    media.cut_back(size)
    assert [media.read(frame)["text"] for frame in media.frames()] == ["1", "2"]
    assert len(list(tmp_path.rglob("*.txt"))) == 2
