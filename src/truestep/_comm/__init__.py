"""Process groups, the control channel, and sums over ranks."""
