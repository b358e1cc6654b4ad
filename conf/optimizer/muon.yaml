# Muon for the weights of hidden linear layers, and AdamW for the rest
_target_: runner.optim.muon.MuonWithAdamW
lr: 1e-3
weight_decay: 0.01
momentum: 0.95
betas: [0.9, 0.999]
eps: 1e-8
convolutions: false # true: Muon also gets the convolutions after the first.
