# One class a clip; training shifts each batch in time
defaults:
  - /evaluators@_global_.evaluators: [classification_error]
_target_: runner.tasks.AudioClassification
shift: 4
