# AdamW at a rate that suits pretrained weights; model=hf chooses it
_target_: torch.optim.AdamW
lr: 5e-5
betas: [0.9, 0.999]
eps: 1e-8
weight_decay: 0.01
