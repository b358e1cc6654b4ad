"""The typer commands and their exit codes."""
