"""Files of rows, such as CSV and Parquet, as columns of cells."""
