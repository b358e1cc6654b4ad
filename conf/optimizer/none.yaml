# No optimizer, for a task that makes its own
