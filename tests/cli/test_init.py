import json
from pathlib import Path

import pytest

import runner
from runner.errors import DataError


@pytest.mark.slow
def test_the_starter_project_works_as_its_readme_says(project, monkeypatch):
    project.run("init", "my project")
    monkeypatch.chdir("my project")
    assert runner.train(quiet=True).metrics["val/accuracy"] > 0.95
    assert runner.evaluate("last", ["data.noise=0.2"], quiet=True).metrics["val/accuracy"] < 0.95
    runner.predict("last", "new_points.csv", "p.jsonl", quiet=True)
    with pytest.raises(DataError, match="trained on arrays, and can't read conf"):
        runner.predict("last", "conf", "none.csv", quiet=True)
    rows = map(json.loads, Path("p.jsonl").read_text().splitlines())
    assert [row["prediction"] for row in rows] == ["red", "green", "blue"]
    assert runner.export("last", "model.pt2", quiet=True)["classes"] == ["red", "green", "blue"]
    other = ["data=diabetes", "task=regression", "trainer.steps=1"]
    assert runner.train(other, quiet=True)["status"] == "finished"


def test_never_overwrites(project):
    readme = project.write("README.md", "mine")
    assert project.run("init", "--json").json["kept"] == ["README.md"]
    model = project.write("my_model.py", "edited")
    Path("my_data.py").unlink()
    assert "my_model.py" in project.run("init", code=2).err
    assert (readme.read_text(), model.read_text()) == ("mine", "edited")
    assert not Path("my_data.py").exists()
