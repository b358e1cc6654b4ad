from functools import partial
from threading import Event

from runner.store.background import BackgroundWriter


def test_of_quick_rewrites_the_newest_comes_unasked_or_at_the_close(monkeypatch):
    writer, written, came = BackgroundWriter(), [], Event()

    def rewrite(*values):
        for value in values:
            writer.rewrite("file", partial(written.append, value))

    writer.submit("job", partial(rewrite, 1, 2, 3))
    writer.submit("job", partial(writer.rewrite, "file", came.set))
    assert came.wait(60)
    assert written[0] == 1
    monkeypatch.setattr("runner.store.background._SECONDS_BETWEEN_REWRITES", 1000)
    writer.submit("job", partial(rewrite, 4, 5, 6))
    writer.close()
    assert written[-1] == 6
    assert 5 not in written
