"""torchmetrics: any of its metrics as an evaluator."""
