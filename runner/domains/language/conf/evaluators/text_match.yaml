# Exact matches, chrF and BLEU of generated text
text_match:
  _target_: runner.evaluators.TextMatch
  tokenize: auto  # For BLEU: auto, 13a, intl, zh, char or none
  prefix: ""
