"""Stepping optimizers: plain ones, those that a framework has wrapped, and those that an engine keeps."""
