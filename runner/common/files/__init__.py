"""Reading and writing files: paths, atomic writes, locks, encodings, JSON and YAML."""
