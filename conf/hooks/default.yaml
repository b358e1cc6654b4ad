# Evaluate and save after every epoch; log every 50 steps
