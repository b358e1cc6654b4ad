# A small causal transformer that predicts the next token
_target_: runner.domains.language.gpt.GPT
vocabulary: ${facts.outputs}
context: ${facts.features}
width: 64
depth: 2
heads: 4
dropout: 0.0
positions: learned # or rotary
qk_norm: false # Normalises each head's queries and keys.
activation: gelu # or relu2, the square of ReLU
zero_init: false # Starts each block's output layers, and an untied head, at zero.
tie_head: true # The output layer shares the token embedding's weights.
