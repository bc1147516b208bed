"""The order of operations between a batch and `optimizer.step()`."""
