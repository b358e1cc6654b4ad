import pytest

from runner.common.files.spreadsheet import cell, escape_formula


@pytest.mark.parametrize(
    "text", ["=1", "+1", "-a", "-1+1", "@a", " =1", "\ufeff=1", "\ta", "\uff1d1"]
)
def test_a_formula_gets_an_apostrophe(text):
    assert escape_formula(text) == cell(text) == f"'{text}"


@pytest.mark.parametrize("text", ["", "a=1", "-1", "-.5", "-1.5e-3"])
def test_other_text_and_negative_numbers_stay(text):
    assert escape_formula(text) == cell(text) == text


def test_cells_of_other_types():
    values = [None, float("nan"), -0.1, True, [1, "é"], "a\x1b"]
    assert list(map(cell, values)) == ["", "", -0.1, "true", '[1, "é"]', "a\\x1b"]
