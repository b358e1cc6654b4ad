import json
import sys
from dataclasses import dataclass

import numpy as np
import pytest

from runner.data.arrays import ArrayPreprocessing, load_arrays
from runner.data.preprocessing import Preprocessing, load_preprocessing, store_preprocessing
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


@pytest.mark.needs("language")
def test_a_built_in_class_is_loaded_by_its_path(tmp_path):
    from runner.domains.language.text import TextPreprocessing

    text = TextPreprocessing(["a", "b"], 8, "cp1251")
    stored = through_json(text)
    assert load_preprocessing(stored | {"kind": "renamed"}, tmp_path) == text
    del stored["_target_"]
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


def test_a_dataclass_of_plain_values_describes_itself():
    @dataclass
    class Crop(Preprocessing):
        box: tuple[int, int]
        labels: list[str]
        inputs = labelled = None

    crop = Crop((2, 3), ["caf\udce9"])  # A file's name that isn't UTF-8.
    settings = through_json(crop)["settings"]
    assert settings == {"box": [2, 3], "labels": ["caf\udce9"]}
    assert Crop.from_description(settings) == crop


def test_any_other_preprocessing_is_asked_to_describe_itself():
    @dataclass
    class Whiten(Preprocessing):
        matrix: np.ndarray
        inputs = labelled = None

    with pytest.raises(ConfigError, match="Whiten is not a dataclass of plain values"):
        store_preprocessing(Whiten(np.eye(2)))


def test_padded_sequences_are_not_taken_for_class_ids(tmp_path):
    np.savez(tmp_path / "data.npz", x=np.zeros((2, 2)), y=[[1, 2], [3, -1]])
    data = ArrayPreprocessing([2], task="ctc", outputs=4).labelled(tmp_path / "data.npz")
    assert data.fields[1].tolist() == [[1, 2], [3, -1]]
