"""`data=table`: CSV, TSV, Parquet, JSON Lines and spreadsheets as model inputs."""

from runner.domains.tables.reader.loading import load_table
from runner.domains.tables.reader.options import Table
from runner.domains.tables.reader.preprocessing import TablePreprocessing

__all__ = ["Table", "TablePreprocessing", "load_table"]
