# Unaligned sequences; CTC loss and edit distance
defaults:
  - /evaluators@_global_.evaluators: [ctc_edit_distance]
_target_: runner.tasks.CTC
loss:
  _target_: torch.nn.CTCLoss
  blank: 0
  zero_infinity: true
val_loss: null
evaluate_training: false
ema: null
