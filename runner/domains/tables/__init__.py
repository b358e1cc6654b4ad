"""Tables: `data=table`, `model=tabular` and `runner export --raw`."""
