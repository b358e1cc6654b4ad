# Perplexity of logits, over all tokens
perplexity:
  _target_: runner.evaluators.Perplexity
  prefix: ""
  ignore_index: -100
