"""`model=tabular`: the network, its treatment of inputs, and the settings that suit a table."""

from runner.models.tabular.network import Tabular

__all__ = ["Tabular"]
