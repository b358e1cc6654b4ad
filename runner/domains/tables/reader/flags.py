"""The spellings of yes and no. Files differ in which they use."""

from collections.abc import Collection

from runner.data.frames.numbers import MISSING

PAIRS = (("0", "1"), ("false", "true"), ("no", "yes"), ("n", "y"), ("f", "t"))
FLAGS = {word: value for pair in PAIRS for value, word in enumerate(pair)}


def flag_aliases(values: Collection[str]) -> dict[str, str]:
    """If these folded values are a yes and a no, the one that each other spelling stands for."""
    known = set(values) - MISSING
    if known <= {"n", "y", "f", "t"} and len(known) == 1:  # A lone letter may mean anything.
        return {}
    pair = next((pair for pair in PAIRS if known <= set(pair)), None)
    if pair is None:
        return {}
    return {word: pair[v] for word, v in FLAGS.items() if word not in pair and pair[v] in known}
