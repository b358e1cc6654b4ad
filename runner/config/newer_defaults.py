"""Defaults that were added after the first release. Its runs and sweeps go on without them."""

from collections.abc import Sequence
from dataclasses import replace

from runner.common.trees import Tree, copy_tree, is_within, subtree
from runner.config.resolved import Config

DEFAULTS = 2
"""A sweep records this. One of the first release has none."""
ADDED: dict[tuple[str, str], Tree] = {
    ("data", "runner.data.table.load_table"): {"clip": False, "revision": 1},
    ("model", "runner.models.gpt.GPT"): {
        "positions": "learned",
        "qk_norm": False,
        "activation": "gelu",
        "zero_init": False,
        "tie_head": True,
    },
}
"""For a section and its `_target_`, each key with the value that leaving it out amounts to."""
_RENAMED = ("runner.models.hf.load_classifier", "runner.models.hf.load_model")
"""The `_target_` that `model=hf` had in the first release, and has now. They build the same."""


def means_the_same(key: str, stored: object, now: object) -> bool:
    """Whether two values differ only as the first release wrote that setting in another way."""
    is_still_off = is_within(key, "hooks.baselines") and not (stored or now)
    return is_still_off or (stored, now) == _RENAMED


def without_newer_defaults(config: Config, stored: Config | None = None) -> Config:
    """As the first release composed it. What the user has set stays, as does what `stored` has."""
    tree = copy_tree(config.tree)
    for section, name, _ in _added(config):
        if stored is None or name not in subtree(stored.tree, section):
            del subtree(tree, section)[name]
    return replace(config, tree=tree)


def overrides_of_first_release(config: Config) -> Sequence[str]:
    """Those with which a new run does what `without_newer_defaults(config)` does."""
    return [
        f"{section}.{name}={str(old).lower()}"
        for section, name, old in _added(config)
        if subtree(config.tree, section)[name] != old
    ]


def _added(config: Config) -> list[tuple[str, str, object]]:
    typed = [word.lstrip("+~").partition("=")[0] for word in config.overrides]
    chosen = [*config.origins, *(key for key in typed if "." in key)]
    return [
        (section, name, old)
        for (section, target), keys in ADDED.items()
        if (node := subtree(config.tree, section)).get("_target_") == target
        for name, old in keys.items()
        if name in node and not is_within(f"{section}.{name}", *chosen)
    ]
