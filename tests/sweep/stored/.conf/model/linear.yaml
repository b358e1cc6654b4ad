_target_: torch.nn.Linear
in_features: ${facts.features}
out_features: ${facts.outputs}
