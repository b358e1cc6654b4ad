# As default, and show a linear and a boosted model's scores on the same splits
baselines: { linear: true, boosted: true }
