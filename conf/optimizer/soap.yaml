# AdamW in the eigenbasis of each matrix's gradients; model=tabular chooses it
_target_: runner.optim.soap.SOAP
lr: 3e-3
betas: [0.9, 0.95]
weight_decay: 0.01
l2: 0.0
gentle_steps: 0
average: 0.0
