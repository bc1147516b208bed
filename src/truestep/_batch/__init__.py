"""Cutting batches and choosing the size of the pieces. No collectives."""
