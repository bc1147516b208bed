"""`python -m truestep` is the `truestep` command."""

from truestep._check.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
