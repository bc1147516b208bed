"""The dtypes that gradients are kept in, and fp32 master weights."""
