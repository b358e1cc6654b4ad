"""`data=table`: CSV, TSV, Parquet, JSON Lines and spreadsheets as model inputs."""

from runner.data.table.loading import load_table
from runner.data.table.preprocessing import TablePreprocessing

__all__ = ["TablePreprocessing", "load_table"]
