# A small causal transformer that predicts the next character
_target_: runner.models.gpt.GPT
vocabulary: ${facts.outputs}
context: ${facts.features}
width: 64
depth: 2
heads: 4
dropout: 0.0
