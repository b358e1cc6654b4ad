"""Records in; tables, plots and reports out."""
