# Evaluate and save every 500 steps
evaluate: { every: 500, unit: step }
checkpoint: { every: 500, unit: step }
