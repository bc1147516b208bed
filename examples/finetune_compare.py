"""Show the losses and norms of two runs of finetune.py side by side, and fail if they differ."""

import argparse
import json
from pathlib import Path


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs=2, type=Path, metavar="OUT", help="a run's --out folder")
    parser.add_argument("--tolerance", type=float, default=1e-4, help="the largest difference allowed (%(default)s)")
    args = parser.parse_args(argv)
    try:
        first, second = ([*map(json.loads, (run / "steps.jsonl").read_bytes().splitlines())] for run in args.runs)
    except (OSError, ValueError) as error:
        raise SystemExit(f"error: cannot read the steps of a run: {error}") from None
    if len(first) != len(second) or not first:
        raise SystemExit(f"error: the runs have {len(first)} and {len(second)} steps.")
    print(f"A: {args.runs[0]}\nB: {args.runs[1]}\nstep     loss A     loss B     norm A     norm B  difference")
    differing = []
    for a, b in zip(first, second, strict=True):
        gaps = [abs(a[name] - b[name]) for name in ("loss", "grad_norm")]
        if not all(gap <= args.tolerance for gap in gaps):  # A NaN agrees with nothing.
            differing.append(a["step"])
        numbers = "".join(f"{run[name]:11.6f}" for name in ("loss", "grad_norm") for run in (a, b))
        print(f"{a['step']:4}{numbers}{max(gaps):12.1e}")
    if differing:
        raise SystemExit(f"The runs differ by more than {args.tolerance} at steps {differing}. Was dropout off?")
    print(f"The runs agree within {args.tolerance}.")


if __name__ == "__main__":
    main()
