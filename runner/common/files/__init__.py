"""Reading and writing files: atomic writes, locks, encodings and YAML."""
