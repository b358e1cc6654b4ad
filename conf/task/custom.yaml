# No evaluators, for a task of your own: add task._target_=my_module.MyTask
defaults:
  - /evaluators@_global_.evaluators: []
_target_: runner.Task
