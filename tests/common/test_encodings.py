import io
import subprocess
import sys

import pytest

from runner.common.files.encodings import detect_encoding, first_bad_line

TEXT = "name,price\r\nCafé „groß“,3 €\r\ntea,2\r\n"


def decoded(content):
    return content.decode(detect_encoding(io.BytesIO(content)))


@pytest.mark.parametrize(
    "encoding",
    [
        "utf-8",
        "utf-8-sig",
        "utf-16",
        "utf-16-le",
        "utf-16-be",
        "utf-32",
        "utf-32-le",
        "utf-32-be",
        "cp1252",
    ],
)
@pytest.mark.parametrize("start", ["", "1,2\r\n" * 300_000], ids=len)
def test_text_comes_back_as_it_was_saved(encoding, start):
    assert decoded((start + TEXT).encode(encoding)) == start + TEXT


@pytest.mark.parametrize("text", ["", "BMI,age\n1,2\n", "a\0b\n" + TEXT, "IBM’s\n", "a: 1\n\x1a"])
def test_utf_8_is_not_taken_for_another_format(text):
    assert decoded(text.encode()) == text


def test_the_line_of_a_stray_byte_is_found():
    assert first_bad_line(io.BytesIO(TEXT.encode() + b"caf\xe9,1\n"), "utf-8") == 4


def test_the_built_in_configs_need_no_detection():
    code = "import sys, runner.config as c; c.compose([]); sys.exit('chardet' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
