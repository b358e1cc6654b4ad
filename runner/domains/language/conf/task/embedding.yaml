# A vector for each text, trained on queries and their documents with in-batch negatives
defaults:
  - /evaluators@_global_.evaluators: [retrieval]
_target_: runner.tasks.Embedding
similarity: null # cosine, dot, euclidean or manhattan. Default: the model's own
scale: null # Multiplies the similarities in the loss. Default: 20 for unit vectors, or else 1
ema: null
