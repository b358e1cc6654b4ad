"""Tables as Markdown and LaTeX, in which users' text stays text."""

import re
from collections.abc import Sequence

from runner.display.board import Board, Cell
from runner.display.text import one_line

_MARKDOWN = str.maketrans(
    {sign: f"\\{sign}" for sign in "\\`*_[]|~$"} | {"&": "&amp;", "<": "&lt;", ">": "&gt;"}
)
_LATEX = str.maketrans(
    {sign: f"\\{sign}" for sign in "&%$#_{}"}
    # At the start of a row, these would be taken for arguments of the line before.
    | {sign: f"{{{sign}}}" for sign in "[]*"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        '"': r"\texttt{\char34}",
        "`": r"\textasciigrave{}",
        "±": r"$\pm$",
        "†": r"$\dagger$",
    }
)
_LIGATURE = re.compile(r"([-',])(?=\1)")
_MINUS = re.compile(r"(?<![\w-])-(?=\d)")


def markdown(board: Board, remarks: Sequence[str] = ()) -> str:
    def text(cell: Cell) -> str:
        escaped = _markdown(cell.text)
        return f"**{escaped}**" if cell.style == "best" else escaped

    rules = ["---:" if is_numeric else ":---" for is_numeric in board.numeric]
    rows = [map(_markdown, board.heads), rules, *(map(text, row) for row in board.rows)]
    table = "\n".join(f"| {' | '.join(row)} |" for row in rows)
    return "\n\n".join([table, *map(_markdown, filter(None, [board.caption, *remarks]))]) + "\n"


def latex(board: Board, remarks: Sequence[str] = ()) -> str:
    def text(cell: Cell) -> str:
        escaped = _latex(cell.text)
        escaped = escaped if cell.sort_key is None else _MINUS.sub("$-$", escaped)
        return f"\\textbf{{{escaped}}}" if cell.style == "best" else escaped

    columns = "".join("r" if is_numeric else "l" for is_numeric in board.numeric)
    lines = [
        r"% Needs \usepackage{booktabs}.",
        r"\begin{table}",
        r"\centering",
        f"\\caption{{{_latex(board.caption)}}}",
        r"\smallskip\small",
        f"\\begin{{tabular}}{{{columns}}}",
        r"\toprule",
        " & ".join(map(_latex, board.heads)) + r" \\",
        r"\midrule",
        *(" & ".join(map(text, row)) + r" \\" for row in board.rows),
        r"\bottomrule",
        r"\end{tabular}",
        r"\end{table}",
        *(f"% {_latex(remark)}" for remark in remarks),
    ]
    return "\n".join(lines) + "\n"


def _markdown(text: str) -> str:
    return one_line(text).translate(_MARKDOWN)


def _latex(text: str) -> str:
    escaped = _LIGATURE.sub(r"\1{}", one_line(text).translate(_LATEX))
    return f"{{}}{escaped}" if escaped.startswith("(") else escaped
