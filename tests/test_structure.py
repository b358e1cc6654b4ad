"""Rules for the source that ruff, mypy and import-linter don't hold."""

import graphlib

import grimp


def test_no_files_import_one_another_in_a_cycle():
    graph = grimp.build_graph("runner", exclude_type_checking_imports=True, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert "runner.engine.step" in imports["runner.engine.trainer"]
    graphlib.TopologicalSorter(imports).prepare()  # Raises a CycleError that names the files.
