import html
import re

from markdown_it import MarkdownIt

from runner.display.board import Board, Cell

TEXTS = ["a|b\\|c", "*x* _y_ `z` ~~w~~", "<img src=x> &amp; ![a](b)", "$1 50% #2 {a}^b", "end\\"]


def test_markdown_shows_each_text_as_it_is():
    board = Board(TEXTS, [[Cell(text) for text in TEXTS], [Cell("a\nb")] * 5], caption=TEXTS[2])
    page = MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(board.to_markdown())
    cells = re.findall(r"<(?:th|td|p)\b[^>]*>([^<]*)</", page)
    assert list(map(html.unescape, cells)) == [*TEXTS, *TEXTS, *["a\\nb"] * 5, TEXTS[2]]


def test_latex_has_none_of_the_users_commands():
    cells = [Cell("[1]\\input{x}"), Cell("a_b & 5% $ #~^\n--"), Cell("-1.0 ± 2", -1.0, "best")]
    lines = Board(["a", "b", "c"], [cells]).to_latex(["one\n\\input{x}"]).splitlines()
    assert lines[lines.index(r"\midrule") + 1].split(" & ") == [
        r"{[}1{]}\textbackslash{}input\{x\}",
        r"a\_b \& 5\% \$ \#\textasciitilde{}\textasciicircum{}\textbackslash{}n-{}-",
        r"\textbf{$-$1.0 $\pm$ 2} \\",
    ]
    assert lines[-2] == r"\end{table}"
