"""The checker.

`recorder`, `evidence`, `sketch`, `precision`, `archive` and `errors` run inside the script under test, loaded by
path and without the rest of truestep. They import relatively, and only each other and `_engines.observe*`.
"""
