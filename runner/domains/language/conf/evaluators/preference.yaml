# How often the chosen answer of a pair has the higher reward, and by how much
preference:
  _target_: runner.evaluators.PreferenceAccuracy
  prefix: ""
