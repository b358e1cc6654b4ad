from torch import nn

from runner.config import compose
from runner.data.preprocessing import KeptFiles
from runner.data.splits import Splits
from runner.experiment.model_files import from_run_folder, keep_pretrained
from runner.models import mlp
from runner.store.run_folder import RunFolder


def save_classes(folder, model, arguments, classes, task):
    (folder / "classes.txt").write_text(" ".join(classes))


def test_any_model_factory_can_keep_files_in_the_run(tmp_path, monkeypatch):
    config, folder = compose([]), RunFolder(tmp_path)
    splits = Splits([], classes=["a", "b"])
    keep_pretrained(config, splits, nn.Identity(), folder)
    assert not (tmp_path / "pretrained").exists()

    keeps = KeptFiles(lambda place, arguments: {"files": str(place)}, save_classes)
    monkeypatch.setattr(mlp, "MLP", keeps(lambda files=None: None))
    keep_pretrained(config, splits, nn.Identity(), folder)
    assert (tmp_path / "pretrained/classes.txt").read_text() == "a b"
    assert from_run_folder(config, folder).settings.model["files"] == str(tmp_path / "pretrained")
