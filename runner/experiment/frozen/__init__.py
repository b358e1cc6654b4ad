"""`trainer.cache_frozen`: `search` finds a frozen part, `part` skips it, `hook` keeps its rows."""
