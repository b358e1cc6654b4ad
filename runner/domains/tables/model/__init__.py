"""`model=tabular`: the network, its treatment of inputs, and the settings that suit a table."""

from runner.domains.tables.model.network import Tabular

__all__ = ["Tabular"]
