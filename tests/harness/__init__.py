"""What the tests share: real ranks, a small model, the layouts, and the float64 oracle."""
