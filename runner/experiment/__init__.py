"""One config in, one result out.

`lifecycle` claims a run's folder and writes its outcome, `launch` starts its processes, and each of
them calls `execute`, which builds the training with `assembly` and runs it.
"""
