import pytest

from runner.display.output import Output
from runner.errors import UserError


def test_secrets_stay_out_of_messages_and_the_log(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("TOKEN", "hunter22")
    output = Output()
    output.hide_environment(["TOKEN"])
    output.keep_log(tmp_path / "train.log")
    output.error(UserError("hunter22 is refused."))
    output.close_log()
    expected = "Error: ${oc.env:TOKEN} is refused.\n"
    assert capsys.readouterr().err == (tmp_path / "train.log").read_text() == expected


@pytest.mark.parametrize(
    ("kind", "debug", "start"),
    [
        (ValueError, False, "Error in your code"),
        (ValueError, True, "Error: Traceback"),
        (UserError, False, "Error: in your table"),
    ],
)
def test_the_label_follows_the_error_and_not_its_text(capsys, kind, debug, start):
    with pytest.raises(kind) as raised:
        raise kind("in your table")
    Output().error(raised.value, debug)
    assert capsys.readouterr().err.startswith(start)
