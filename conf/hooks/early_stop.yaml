# As default, and stop after 5 evaluations without improvement
early_stop: { patience: 5 }
