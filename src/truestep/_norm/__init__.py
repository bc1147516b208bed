"""The only norm, clip and statistics."""
