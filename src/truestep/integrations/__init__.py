"""Adapters for training frameworks. Each needs its framework, so none is imported here."""
