"""Agreeing that an attempt has failed, and bringing every rank back to where it started."""
