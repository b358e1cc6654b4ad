# Recall, MRR and nDCG of each query against all the split's documents
retrieval:
  _target_: runner.evaluators.Retrieval
  prefix: ""
