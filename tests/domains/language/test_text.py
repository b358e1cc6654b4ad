import gzip
import json
import random
import unicodedata

import pytest
import torch

from runner.common import findings
from runner.domains.language.text import TextPreprocessing, load_text
from runner.errors import ConfigError, DataError

pytestmark = pytest.mark.filterwarnings("error")
TEXT = "“Café au lait” costs 3 €.\nA naïve second line.\n" * 6
DISTINCT = "".join(map(chr, range(0x4E00, 0x4E00 + 400)))


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("RUNNER_CACHE", str(folder))
    return folder


@pytest.fixture
def write(tmp_path):
    def write(content, name="text.txt"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write


def rows(data, classes):
    """The inputs and the targets, as text."""
    batch = data.take(torch.arange(len(data)))
    assert [part.dtype for part in batch] == [torch.int64] * 2
    return [["".join(classes[number] for number in row) for row in part] for part in batch]


def test_targets_are_the_next_characters_and_splits_follow_one_another(write):
    splits = load_text(write(DISTINCT), context=8, split={"val": 0.2, "test": 0.1})
    assert (splits.outputs, splits.classes) == (400, list(DISTINCT))
    for name, (start, end) in {"train": (0, 272), "val": (280, 352), "test": (360, 392)}.items():
        inputs, targets = rows(splits[name], splits.classes)
        assert "".join(inputs) == DISTINCT[start:end]
        assert "".join(targets) == DISTINCT[start + 1 : end + 1]


@pytest.mark.parametrize("fold", range(4))
def test_a_fold_shares_no_text_with_overlapping_training_rows(write, fold):
    splits = load_text(write(DISTINCT), context=9, stride=1, split={"folds": 4, "fold": fold})
    train, val = (
        {character for part in rows(data, splits.classes) for character in "".join(part)}
        for data in splits.values()
    )
    assert val == set(DISTINCT[100 * fold : 100 * fold + 100])
    assert train == set(DISTINCT) - val


@pytest.mark.parametrize(
    "content",
    [
        *(
            TEXT.encode(name)
            for name in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
        ),
        TEXT.replace("\n", "\r\n"),
        TEXT.replace("\n", "\r"),
        unicodedata.normalize("NFD", TEXT),
    ],
    ids=range(8),
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(write, content, monkeypatch):
    clean = load_text(write(TEXT, "clean.txt"), context=8)
    monkeypatch.setattr("runner.domains.language.text.BLOCK", 33)
    saved = load_text(write(content), context=8)
    assert saved.fingerprint == clean.fingerprint
    assert TEXT.startswith("".join(rows(saved.train, saved.classes)[0]))


def test_a_passage_that_is_in_two_splits_stops(write):
    book = "".join(random.Random(0).choices("abcdef \n", k=5000))
    load_text(write(book))
    load_text(write("A refrain is no leak. " * 300))
    with pytest.raises(findings.CheckError, match="(?s)from the val split.*held_out_copies"):
        load_text(write(book + book[7:3000]))


def test_prompts_that_are_mostly_cut_off_stop(write):
    reader = TextPreprocessing(["a", "b"], 4)
    [batch] = reader.prompts(write("aaabab"), 2)
    assert batch.values.tolist() == [[0, 1, 0, 1]]
    with pytest.raises(findings.CheckError, match="(?s)60% of.*cut_prompts"):
        list(reader.prompts(write("ab" * 5), 2))


def test_windows_1252_is_taken_for_western_text_and_other_encodings_must_be_named(write):
    assert load_text(write(TEXT.encode("cp1252")), context=8).classes == sorted(set(TEXT))
    russian = write(("да нет" * 20).encode("cp1251"))
    with pytest.raises(findings.CheckError, match="(?s)data.encoding=.*guessed_encoding"):
        load_text(russian, context=8)
    assert load_text(russian, context=8, encoding="cp1251").classes == sorted("да нет")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (TEXT[:100], "leaves 20 for the val split, but one row needs 65.*data.context=19"),
        (TEXT.encode() + b"caf\xe9\n", "not valid utf-8 at line 13"),
        (gzip.compress(TEXT.encode()), "not plain text"),
    ],
    ids=range(4),
)
def test_a_bad_file_is_explained(write, content, message):
    with pytest.raises(DataError, match=message):
        load_text(write(content))


@pytest.mark.parametrize("setting", [{"context": 0}, {"stride": 1.5}, {"encoding": "ansii"}])
def test_a_wrong_setting_is_named(write, setting):
    with pytest.raises(ConfigError, match=f"data.{next(iter(setting))}"):
        load_text(write(TEXT), **setting)


def test_new_text_is_encoded_with_the_training_vocabulary(write):
    splits = load_text(write(TEXT), context=8)
    description = json.loads(json.dumps(splits.preprocessing.describe()))
    saved = TextPreprocessing.from_description(description)
    new = write("a second lait costs 3", "new.txt")
    assert rows(saved.labelled(new), splits.classes)[1] == [" second ", "lait cos"]
    first, last = saved.inputs(new, 4)
    assert first.keys == {"offset": [0, 8], "text": ["a second", " lait co"]}
    assert last.values.tolist() == [[splits.classes.index(c) for c in "sts 3"]]
    with pytest.raises(DataError, match="'Z' at line 2"):
        saved.labelled(write("lait\nlait Z", "unseen.txt"))
