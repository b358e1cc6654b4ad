# Exact matches, chrF and BLEU of generated text
text_match:
  _target_: runner.evaluators.TextMatch
  tokenize: 13a  # For BLEU: 13a, intl, zh, char or none
  prefix: ""
