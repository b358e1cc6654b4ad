import json
import sys

import numpy as np
import pytest

from runner.data.arrays import ArrayPreprocessing, load_arrays
from runner.data.preprocessing import Preprocessing, load_preprocessing, store_preprocessing
from runner.data.text import TextPreprocessing
from runner.errors import ConfigError, DataError


class Words(Preprocessing):
    """Keeps its words in a file of its own."""

    def __init__(self, words):
        self.words = words

    def describe(self):
        return {"count": len(self.words)}

    def save(self, folder):
        (folder / "words.txt").write_text(" ".join(self.words))

    @classmethod
    def load(cls, description, folder):
        return cls((folder / "words.txt").read_text().split())

    from_description = inputs = labelled = None


def through_json(preprocessing):
    return json.loads(json.dumps(store_preprocessing(preprocessing)))


def test_a_users_class_is_loaded_by_its_path_with_its_files(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "their_words", sys.modules[__name__])
    monkeypatch.setattr(Words, "__module__", "their_words")
    words = Words(["a", "b"])
    words.save(tmp_path)
    stored = through_json(words)
    assert stored == {"kind": "custom", "settings": {"count": 2}, "_target_": "their_words.Words"}
    assert load_preprocessing(stored, tmp_path).words == ["a", "b"]
    with pytest.raises(ConfigError, match="data.sheet was fixed in training"):
        words.with_options(sheet=2)


def test_a_built_in_class_is_loaded_by_its_path_or_in_format_1_by_its_kind(tmp_path):
    text = TextPreprocessing(["a", "b"], 8, "cp1251")
    stored = through_json(text)
    assert load_preprocessing(stored | {"kind": "renamed"}, tmp_path) == text
    del stored["_target_"]
    assert load_preprocessing(stored, tmp_path) == text
    with pytest.raises(DataError, match="can't read 'audio' inputs"):
        load_preprocessing(stored | {"kind": "audio"}, tmp_path)
    with pytest.raises(ConfigError, match="'gone.Words', but that can't be imported"):
        load_preprocessing(stored | {"_target_": "gone.Words"}, tmp_path)


def test_an_unknown_kind_of_task_is_refused_by_the_reader_and_scored_as_ids(tmp_path):
    path = tmp_path / "data.npz"
    np.savez(path, x=np.zeros((3, 2)), y=[0.0, 2.0, 1.0])
    with pytest.raises(ConfigError, match="data.task can't be 'ranking'"):
        load_arrays(path, task="ranking")
    targets = ArrayPreprocessing([2], task="ranking").labelled(path).fields[1]
    assert targets.tolist() == [0, 2, 1] and not targets.is_floating_point()
