"""Runs the tests that follow the device on CUDA and NCCL, then the benchmarks, and writes one summary.

Without a GPU it runs the same on the CPU and gloo. It needs no network, and truestep need not be installed.
"""

import argparse
import contextlib
import importlib.metadata
import io
import json
import os
import platform
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import torch
import torch.distributed as dist

ROOT = Path(__file__).resolve().parents[1]
# name: (where its tests are, the packages that they need)
GROUPS = {
    "matrix": (["tests/test_matrix.py"], []),
    "recovery": (["tests/recovery/test_recovery_sweep.py", "tests/recovery/test_recovery_gpu.py"], []),
    "spilling": (["tests/cuts/test_spill_memory.py", "tests/cuts/test_cuts_on_ranks.py"], []),
    "nccl": (["tests/recovery/test_recovery_nccl.py"], []),
    "cluster": (["tests/cluster/test_parting.py", "tests/cluster/test_other_wrappers.py"], []),
    "precision": (["tests/precision"], []),
    "deepspeed": (["tests/deepspeed_engine"], ["deepspeed", "hypothesis"]),
    "frameworks": (["tests/frameworks/test_frameworks.py"], ["accelerate", "lightning", "peft", "transformers"]),
    "kernels": (["tests/kernels/test_kernel_gpu.py", "tests/kernels/test_kernel_results.py"], ["triton", "hypothesis"]),
    "syncs": (["tests/speed/test_syncs_on_gpu.py"], []),
}
# name: (the packages that it needs, its options on a GPU, and on the CPU, where it only shows that it still runs)
BENCHMARKS = {
    "clip": (["matplotlib"], "--only local fsdp2 --rounds 2 --chart {folder}/clip.svg", "--only local --rounds 1"),
    "step": (["transformers"], "--model {folder}/gpt2 --rounds 4", "--model {folder}/gpt2 --rounds 1"),
    "policies": ([], "--only GPT-2 --rounds 3", "--only '20,000 vectors' --rounds 1"),
    "recovery_overhead": (
        ["transformers"],
        "--model {folder}/gpt2 --rounds 10",
        "--model {folder}/gpt2 --rounds 2 --length 8",
    ),
    "sequences": (
        ["accelerate"],
        "--data gsm8k code_alpaca --width 1024 --layers 8 --sizes 4 16 32",
        "--data code_alpaca --steps 1 --width 64 --layers 1 --sizes 1",
    ),
    "reducer": ([], "--rounds 20 --apply 2000", "--only '24 layers of 1024, bf16 wire' --rounds 2 --apply 100"),
}
PACKAGES = ("torch", "triton", "numba", "deepspeed", "transformers", "accelerate", "lightning", "peft")
OUTCOMES = ("passed", "failed", "skipped", "cut short", "not reached")
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
# A worker has up to 8 ranks beside itself, and each holds a CUDA context and NCCL's buffers.
GPU_BYTES_PER_WORKER = 9 * 2**30
SHARE_FOR_TESTS = 0.72
# Tests with this in their names leave no memory for others. They run first, one at a time, for at most these seconds.
ALONE, SECONDS_ALONE = "filling_the_device", 45
# Random weights take as long as trained ones, and need no download.
SAVE_MODEL = """
import json, sys, transformers
transformers.GPT2LMHeadModel(transformers.GPT2Config(**json.loads(sys.argv[2]))).save_pretrained(sys.argv[1])
"""


class Summary:
    """Written anew with each addition, so that a run which is killed leaves what it had."""

    def __init__(self, path):
        self.path, self.parts, self.problems, self.started = path, [], [], time.monotonic()
        self.finished = False
        path.parent.mkdir(parents=True, exist_ok=True)

    def add(self, *lines):
        print(*lines, sep="\n", end="\n\n", flush=True)
        self.parts.append("\n".join(lines))
        self.write()

    def verdict(self):
        outcome = f"FAILED ({'; '.join(self.problems)})" if self.problems else "Passed" if self.finished else "Running"
        return f"{outcome} after {time.monotonic() - self.started:.0f} s"

    def write(self):
        self.path.write_text("\n\n".join([f"# {self.verdict()}", *self.parts]) + "\n", encoding="utf-8")


def main():
    options = parse()
    summary, gpus = Summary(options.summary), torch.cuda.device_count() if torch.cuda.is_available() else 0
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    paths = filter(None, [str(ROOT / "src"), str(ROOT / "tests"), os.getenv("PYTHONPATH")])
    os.environ |= {"PYTHONPATH": os.pathsep.join(paths), "TEST_DEVICE": "cuda" if gpus else "cpu"}
    os.environ |= {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1"}
    try:
        with tempfile.TemporaryDirectory() as folder:
            describe(summary, gpus)
            os.environ["TEST_BACKEND"] = choose_backend(summary, gpus)
            share = SHARE_FOR_TESTS if BENCHMARKS.keys() & options.only else 1
            run_tests(summary, options, gpus, Path(folder), summary.started + share * options.seconds)
            run_benchmarks(summary, options, gpus, Path(folder), summary.started + options.seconds)
        summary.finished = True
    except BaseException as error:
        summary.problems.append(f"stopped by {error!r}")
        raise
    finally:
        summary.write()
        print(f"{summary.verdict()}, on {'CUDA' if gpus else 'the CPU only'}. The summary is in {options.summary}")
    return bool(summary.problems)


def parse():
    parser, names = argparse.ArgumentParser(description=__doc__), [*GROUPS, *BENCHMARKS]
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("-k", default="", help="only the tests that match, as in pytest")
    parser.add_argument("--summary", type=Path, default=Path(f"out/test-gpu-{time.strftime('%Y%m%d-%H%M%S')}.md"))
    parser.add_argument("--workers", type=int, help="by default, as many as the cores and the GPU's memory allow")
    parser.add_argument("--seconds", type=float, default=560 * max(1, 16 / CORES), help="for all of the run")
    return parser.parse_args()


def version(package):
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        return importlib.metadata.version(package)


def missing(packages):
    return ", ".join(package for package in packages if not version(package))


def describe(summary, gpus):
    device = "**torch sees no GPU here. All of this ran on the CPU, and shows nothing about CUDA or NCCL.**"
    if gpus:
        nccl = ".".join(map(str, torch.cuda.nccl.version())) if dist.is_nccl_available() else "missing"
        device = f"Device: {gpus} × {torch.cuda.get_device_name()}, CUDA {torch.version.cuda}, NCCL {nccl}"
    packages = ", ".join(f"{package} {version(package) or 'missing'}" for package in PACKAGES)
    summary.add(device, "", f"Python {platform.python_version()} on {CORES} cores, {packages}")


def probe():
    """On each rank: the kinds of call that the tests cannot do without."""
    from harness.device import DEVICE

    rank, world = dist.get_rank(), dist.get_world_size()
    dist.all_reduce(total := torch.ones(1, device=DEVICE))
    assert total.item() == world
    if dist.get_backend() == "nccl":
        received = torch.zeros_like(total)
        transfers = (
            dist.P2POp(dist.isend, total, (rank + 1) % world),
            dist.P2POp(dist.irecv, received, (rank - 1) % world),
        )
        for work in dist.batch_isend_irecv(list(transfers)):
            work.wait()
        assert received.item() == world


def choose_backend(summary, gpus):
    from harness.device import BACKEND, LOOPBACK
    from harness.ranks import run

    os.environ |= {"GLOO_SOCKET_IFNAME": LOOPBACK, "NCCL_SOCKET_IFNAME": LOOPBACK, "NCCL_IB_DISABLE": "1"}
    # The largest test has 8 ranks. With fewer GPUs, the probe makes two ranks share one.
    world = min(max(gpus, 1) + 1, 8)
    for backend in dict.fromkeys([BACKEND, "gloo"]):
        try:
            with contextlib.redirect_stdout(io.StringIO()):
                run(world, probe, backend=backend, timeout=60)
        except AssertionError as error:
            summary.add(f"**{world} ranks could not talk over {backend}:**", *quoted(str(error)))
            continue
        note = ""
        if gpus and backend == "gloo":
            note = " with CUDA tensors. **The tests show nothing about NCCL, and pipelines are skipped**"
        elif 0 < gpus < 8:
            note = ". Where a test has more ranks than GPUs, they share, and NCCL carries their data through sockets"
        summary.add(f"Backend: {backend}{note}.")
        return backend
    summary.problems.append("no backend works")
    return "gloo"


def run_tests(summary, options, gpus, folder, deadline):
    groups = {name: group for name, group in GROUPS.items() if name in options.only}
    lacking = {name: missing(["pytest-xdist", *packages]) for name, (_, packages) in groups.items()}
    paths = [path for name, (paths, _) in groups.items() if not lacking[name] for path in paths]
    workers, started, results = options.workers or count_workers(gpus), time.monotonic(), {}
    if paths:
        os.environ["TEST_RESULTS"] = str(notes := folder / "results")
        notes.touch()
        # Stealing leaves each worker a run of neighbouring tests, which can share their ranks.
        rounds = [(paths, ["-n", workers, "--dist", "worksteal"], f"not {ALONE}", deadline)]
        if "nccl" in groups:
            rounds.insert(0, (GROUPS["nccl"][0], [], ALONE, started + SECONDS_ALONE * max(1, 16 / CORES)))
        for files, spreading, chosen, limit in rounds:
            chosen += f" and ({options.k})" if options.k else ""
            pytest = ["-m", "pytest", "-p", "harness.results", *spreading, "-k", chosen, "--tb=short"]
            problem, output = call([*pytest, "--continue-on-collection-errors", *files], min(limit, deadline))
            results = read_results(notes)
            # Status 5 says that -k chose none.
            if problem and not (options.k and problem.endswith("status 5")):
                summary.problems.append(f"pytest {problem}")
                if all(outcome != "failed" for outcome, _, _ in results.values()):
                    summary.add(f"**pytest {problem}:**", *quoted(output))
        if not results:
            summary.problems.append("no test was chosen")
    elif groups:
        summary.problems.append("no test could run")
    if groups:
        summary.add(f"## Tests: {time.monotonic() - started:.0f} s, workers: {workers}")
        report_tests(summary, groups, lacking, results)


def count_workers(gpus):
    if not gpus:
        return max(2, CORES // 2)
    # Ranks spin while they wait for the GPU, so each needs a core.
    return max(1, min(CORES // 3, torch.cuda.mem_get_info()[0] // GPU_BYTES_PER_WORKER))


def read_results(notes):
    results = {}
    for line in notes.read_text(encoding="utf-8").split("\n")[:-1]:  # The last may be unfinished.
        test, *result = json.loads(line)
        if test not in results or result[0] != "not reached":  # Each worker lists all tests.
            results[test] = result
    return results


def report_tests(summary, groups, lacking, results):
    table = [["group", *OUTCOMES, "seconds, summed"], ["---"] * (len(OUTCOMES) + 2)]
    for name, (paths, _) in groups.items():
        own = [result for test, result in results.items() if test.startswith(tuple(paths))]
        counts = Counter(outcome for outcome, _, _ in own)
        title = f"{name}: **not run**, needs {lacking[name]}" if lacking[name] else name
        table.append([title, *(counts[outcome] for outcome in OUTCOMES), round(sum(result[1] for result in own))])
    summary.add(*(f"| {' | '.join(map(str, row))} |" for row in table))
    if skips := Counter(why for outcome, _, why in results.values() if outcome == "skipped"):
        summary.add(*(f"- {count} skipped: {why}" for why, count in skips.items()))
    for test, (outcome, _, why) in results.items():
        if outcome in ("failed", "cut short"):
            summary.add(f"### {outcome.capitalize()}: {test}", *quoted(why))


def run_benchmarks(summary, options, gpus, folder, deadline):
    model, ranks = folder / "gpt2", min(2, gpus or 2)
    torchrun = ["-m", "torch.distributed.run", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    launchers = {"recovery_overhead": [*torchrun, "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]}
    names = [name for name in BENCHMARKS if name in options.only]
    for index, name in enumerate(names):
        packages, on_gpu, on_cpu = BENCHMARKS[name]
        arguments = [word.format(folder=folder) for word in shlex.split(on_gpu if gpus else on_cpu)]
        if lacking := missing(packages) or ("two GPUs" if name == "reducer" and gpus == 1 else ""):
            summary.add(f"## benchmarks/{name}.py: not run, needs {lacking}")
            continue
        started, problem = time.monotonic(), None
        # One that hangs leaves half of the time to the others.
        limit = deadline if index == len(names) - 1 else (started + deadline) / 2
        if "--model" in arguments and not model.exists():
            sizes = {"n_layer": 6} if gpus else {"n_layer": 2, "n_embd": 48}
            problem, output = call(["-c", SAVE_MODEL, model, json.dumps(sizes)], limit)
        if not problem:
            problem, output = call([*launchers.get(name, []), f"benchmarks/{name}.py", *arguments], limit)
        summary.problems += [f"benchmarks/{name}.py {problem}"] * bool(problem)
        title = f"## benchmarks/{name}.py: {problem or 'ran'} after {time.monotonic() - started:.0f} s"
        summary.add(title, *quoted(output.replace(f"{folder}{os.sep}", ""), most=80 if problem else 400))


def call(arguments, deadline):
    """Run Python in a process group of its own. Returns what went wrong, or None, and its output."""
    with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as errors:
        command = [sys.executable, *map(str, arguments)]
        job = subprocess.Popen(command, cwd=ROOT, stdout=out, stderr=errors, start_new_session=True)
        try:
            status = job.wait(max(deadline - time.monotonic(), 0))
            problem = f"ended with status {status}" if status else None
        except subprocess.TimeoutExpired:
            problem = "ran out of time"
        finally:
            # torchrun's ranks are in other groups, and it ends them only if it is asked to end.
            for number in (signal.SIGTERM, signal.SIGKILL):
                with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                    os.killpg(job.pid, number)
                    job.wait(5)
        output = ""
        for file in (out, errors) if problem else (out,):
            file.seek(0)
            output += file.read().decode(errors="replace")
    return problem, output


def quoted(text, most=80):
    lines = text.strip().splitlines()
    if len(lines) > most:
        lines = [*lines[: most // 2], "…", *lines[-most // 2 :]]
    return ["", "```", *lines, "```"] if lines else []


if __name__ == "__main__":
    sys.exit(main())
