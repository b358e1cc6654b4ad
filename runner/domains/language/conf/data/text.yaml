# @package _global_
# @reads .txt
# The characters of a text file, for a model that predicts the next one.
defaults:
  - /task: language
  - override /model: gpt

data:
  _target_: runner.domains.language.text.load_text
  path: ???
  context: 64  # characters in a row
  stride: null  # between the starts of training rows; null is the context, so rows don't overlap
  encoding: null  # null detects UTF-8, UTF-16, UTF-32 and Windows-1252
  split: ${split}
  pretrained: ${oc.select:model.hf_processor,null}  # with model=hf, its tokens replace characters
