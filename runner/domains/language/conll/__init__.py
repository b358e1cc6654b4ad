"""`data=conll`: sentences with a word and its tag on each line."""

from runner.domains.language.conll.loading import TagPreprocessing, load_conll

__all__ = ["TagPreprocessing", "load_conll"]
