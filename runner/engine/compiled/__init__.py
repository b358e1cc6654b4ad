"""`trainer.compile=step`: the forward pass, the backward pass and the update as one graph."""
