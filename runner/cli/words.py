"""Telling a run from the overrides around it."""

from pathlib import Path

from runner.errors import UserError


def take_run(words: list[str], required: bool = False) -> tuple[str, list[str]]:
    """The run, or "" if none is named, and the overrides. They may come in any order."""
    for number, word in enumerate(words):
        if (
            Path(word).expanduser().is_dir()
            if word.startswith("~/")
            else _may_be_run(words, number)
        ):
            return word, words[:number] + words[number + 1 :]
    if required:
        raise UserError("Name the run: its folder, name or id, or `last`. `runner ls` lists them.")
    return "", words


def _may_be_run(words: list[str], number: int) -> bool:
    word, before = words[number], words[number - 1] if number else ""
    if "=" in word:
        return len(word) < 255 and Path(word).is_dir()
    # Not a deletion, a flag, or the tail of a value that the shell split at a space.
    return not word.startswith(("~", "-")) and not before.endswith((",", "="))
