# @package _global_
# Files of token ids, of any size, for a model that predicts the next one.
defaults:
  - /task: language
  - override /model: gpt

data:
  _target_: runner.domains.language.tokens.load_tokens
  path: ???  # a file, a folder, a pattern such as shards/train_*.bin, or a list of those
  val_path: null  # null cuts split.val from the end of path
  test_path: null
  dtype: null  # of raw files, such as uint16; .npy and llm.c files state their own
  vocabulary: null  # how many ids there are; null reads or estimates it
  context: 256  # tokens in a row
  stride: null  # between the starts of training rows; null is the context, so rows don't overlap
  split: ${split}
  pretrained: ${oc.select:model.hf_processor,null}  # with model=hf, its ids and positions are the limits
  pretrained_config: ${oc.select:model.config,null}
