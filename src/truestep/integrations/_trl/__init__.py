"""What `integrations.trl` is made of."""
