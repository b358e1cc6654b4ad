"""Finding, reading, querying and comparing stored runs. Nothing here writes, or runs their code."""
