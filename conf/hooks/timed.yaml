# Evaluate and save every 10 minutes
evaluate: { every: 10, unit: minute }
checkpoint: { every: 10, unit: minute }
