"""Small helpers over torch's tensors, modules and optimizers."""
