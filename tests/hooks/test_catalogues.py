"""A package's own task, kind of target, evaluator and hook, beside the stock ones."""

import os

import numpy as np
import pytest

import runner
from runner.errors import ConfigError

PLUGIN = """
import sys

import runner
from runner.data.arrays.targets import TargetForm
from runner.evaluators import Evaluator
from runner.tasks import Classification

class Grades(Classification):
    targets = "grades"

class FiveGrades(TargetForm):
    def fit(self, ys):
        return 5, None

class Positive(Evaluator):
    names = {"positive": None}
    label = 1

    def set_positive_class(self, label):
        self.label = label

    def update(self, output, target, weight=None): ...

    def compute(self):
        return {"positive": self.label}

class Imports(runner.Hook):
    def add_to_result(self, result):
        result["imported"] = sorted(sys.modules)
"""
MANIFEST = """
[tasks]
Grades = "school:Grades"
[array_targets]
grades = "school:FiveGrades"
[evaluators]
Positive = "school:Positive"
[hooks]
Imports = "school:Imports"
"""


def test_a_plug_in_adds_to_each_catalogue_and_only_what_is_used_is_imported(project):
    project.write("site/school/__init__.py", PLUGIN)
    project.write("site/school/plugin.toml", MANIFEST)
    project.register_plugin("site/school")
    paths = [str(project.path / "site"), *project.env.get("PYTHONPATH", "").split(os.pathsep)]
    project.env["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    x = np.random.default_rng(0).normal(size=(60, 1, 4, 4))
    np.savez("grades.npz", x=x, y=np.arange(60) % 3)

    project.run(
        *("train", "data=arrays", "data.path=grades.npz", "trainer.epochs=1", "run.dir=run"),
        "task._target_=runner.tasks.Grades",
        "evaluators=[precision_recall]",
        "evaluators.precision_recall.positive_label=0",
        "+evaluators.own._target_=runner.evaluators.Positive",
        "+hooks.own._target_=runner.hooks.Imports",
    )
    assert project.read_json("run/graph.json")["nodes"][0]["output_shapes"][0][1] == 5
    result = project.read_json("run/result.json")
    assert result["metrics"]["val/positive"] == 0
    assert "runner.evaluators.decisions" in result["imported"]
    unused = ("runner.evaluators.ctc", "runner.hooks.baselines", "runner.domains", "PIL")
    assert not set(unused) & set(result["imported"])


@pytest.mark.parametrize(
    ("key", "name"),
    [
        ("+hooks.own", "runner.hooks.EarlyStop"),
        ("+evaluators.own", "runner.evaluators.TorchMetric"),
        pytest.param("task", "runner.tasks.CausalLM", marks=pytest.mark.needs("language")),
    ],
)
def test_a_misspelt_class_gets_a_suggestion(project, key, name):
    with pytest.raises(ConfigError, match=f"Did you mean '{name}'"):
        runner.train([f"{key}._target_={name}x"], quiet=True)
