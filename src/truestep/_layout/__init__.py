"""For each gradient: which ranks hold the same values, which sums it still needs, and what it is multiplied by."""
