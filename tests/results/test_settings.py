import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from runner.common.files.yaml_files import to_yaml
from runner.common.trees import flatten
from runner.errors import StoreError
from runner.results.settings import SettingsReader

KEYS = st.sampled_from(["a", "b", "lr", "_target_", "x y", "Z", "no"])
SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False)
SCALARS |= st.text("a :#-\n'\"*&1e.${}é")
VALUES = st.recursive(SCALARS, lambda inner: st.lists(inner) | st.dictionaries(KEYS, inner))


@settings(max_examples=200, deadline=None, derandomize=True, database=None)
@given(st.dictionaries(KEYS, VALUES, min_size=1))
@pytest.mark.slow
def test_it_reads_what_was_written(tmp_path_factory, tree):
    file = tmp_path_factory.getbasetemp() / "written.yaml"
    file.write_text(to_yaml(tree), encoding="utf-8")
    assert SettingsReader().read(file) == {k: v for k, v in flatten(tree).items() if v != {}}


def test_a_file_edited_by_hand(tmp_path):
    file = tmp_path / "config.yaml"
    file.write_bytes(b"\xef\xbb\xbf# mine\r\na: &x\r\n    lr: 1e-3\r\n\r\nb: *x\r\n")
    assert SettingsReader().read(file) == {"a.lr": 0.001, "b.lr": 0.001}


def test_aliases_can_not_make_it_endless(tmp_path):
    file = tmp_path / "config.yaml"
    file.write_text("a: &a [*a, *a]\n")
    with pytest.raises(StoreError, match="damaged"):
        SettingsReader().read(file)
