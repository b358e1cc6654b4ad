# Linear layers with ReLU between them, sized from the data
_target_: runner.models.mlp.MLP
features: ${facts.features}
outputs: ${facts.outputs}
hidden: [64]
dropout: 0.0
