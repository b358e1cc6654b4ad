# A class for each pixel; cross-entropy, and IoU and accuracy at the size of the masks
defaults:
  - /evaluators@_global_.evaluators: [iou, classification_error]
_target_: runner.tasks.Segmentation
loss:
  _target_: torch.nn.CrossEntropyLoss
  label_smoothing: 0.0
  weight: null
val_loss: null
evaluate_training: false
ema: null
mixup: 0.0
cutmix: 0.0
