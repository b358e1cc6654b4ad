# @package _global_
# @reads .conll
# Sentences with a word and its tag on each line, for model=hf. Needs data.path.
defaults:
  - /task: tagging

data:
  _target_: runner.domains.language.conll.load_conll
  path: ???
  val_path: null
  test_path: null
  split: ${split}
  pretrained: ${oc.select:model.hf_processor,null} # Whose tokenizer reads the words.
  max_length: null # Tokens in a row; null is the model's limit, up to 512
  word_column: null # Counted from 1. null is the first that isn't a count.
  tag_column: null # null is the last, or in CoNLL-U the fourth.
  encoding: null # null detects UTF-8, UTF-16, UTF-32 and Windows-1252
