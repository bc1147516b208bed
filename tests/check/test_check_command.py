"""The command from end to end, and scripts that misbehave. Most of those import no torch, so they start quickly."""

import ast
import json
import os
import shlex
import signal
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import pytest
from check_runs import LOOPBACK, SCRIPTS, torchrun

from truestep import __version__, check
from truestep._check.cli import main
from truestep._check.commands import names_in

PYTHON = shlex.quote(sys.executable)
# It leaves its session and its parent, and ignores SIGTERM.
DAEMON = """
import os, signal, time
if not os.fork():
    os.setsid()
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if not os.fork():
        with open("pid.draft", "w") as file:
            file.write(str(os.getpid()))
        os.rename("pid.draft", "pid")
        time.sleep(300)
    os._exit(0)
while not os.path.exists("pid"):
    time.sleep(0.01)
print("the last thing I said")
"""
adopts_orphans = pytest.mark.skipif(sys.platform != "linux", reason="Only Linux lets a process adopt daemons.")


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    start = os.getcwd()
    monkeypatch.chdir(tmp_path)
    paths = [os.path.join(start, path) for path in os.getenv("PYTHONPATH", "").split(os.pathsep) if path]
    for name, value in {**LOOPBACK, "PYTHONPATH": os.pathsep.join(paths)}.items():
        monkeypatch.setenv(name, value)


def is_alive(pid):
    try:
        os.kill(int(pid), 0)
    except ProcessLookupError:
        return False
    return True


def wait_until(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_check_from_end_to_end(capsys):
    """Scripts that would run for ever, beside a sitecustomize of the user's that notes what each process loads."""
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text(
        "import os, signal, sys\n"
        "signal.signal(signal.SIGTERM, lambda *_: open(f'{os.getpid()}.handled', 'w').close())\n"
        "def note(event, args):\n"
        "    if event == 'exec' and getattr(args[0], 'co_filename', '').endswith('_check/recorder/__init__.py'):\n"
        "        open(f'{os.getpid()}.recorder', 'w').close()\n"
        "sys.addaudithook(note)\n"
        "open(f'{os.getpid()}.process', 'w').close()\n"
    )
    paths = shlex.quote(os.pathsep.join(filter(None, ["site", os.environ["PYTHONPATH"]])))
    script = [str(SCRIPTS / "plain_train.py"), "--steps", "1000000"]
    candidate = [*torchrun(2), *script, "--layout", "by-hand", "--fault", "summed"]
    reference, candidate = (
        f"TOKEN=s3cret PYTHONPATH={paths} {shlex.join(each)} --token s3cret"
        for each in ([sys.executable, *script], candidate)
    )
    options = ["--reference", reference, "--candidate", candidate, "--out", "kept", "--json", "kept/v.json"]
    status, (out, err) = main(["check", *options]), capsys.readouterr()
    assert status == 1, err
    assert "candidate ÷ reference = 2.000, which is the world size (2)" in out
    assert "reference: step 3 of 3" in err
    assert "candidate: waiting for the first optimizer step" in err
    names = f"{Path(sys.executable).name} -m torch.distributed.run plain_train.py"
    assert json.loads(Path("kept/v.json").read_text())["candidate"] == {"command": names, "ranks": 2}
    files = [zipfile.ZipFile(path) for path in Path("kept").glob("*/*.zip")]
    stored = b"".join(file.read(name) for file in files for name in file.namelist())
    assert "s3cret" not in stored.decode("latin-1") + out + err + Path("kept/v.json").read_text()
    assert len({json.loads(file.read("header.json"))["key"] for file in files}) == 1
    assert {path.stat().st_mode & 0o077 for path in [Path("kept"), *Path("kept").rglob("*")]} == {0}
    assert not list(Path().glob("*.handled"))
    started, recording = ({path.stem for path in Path().glob(f"*.{kind}")} for kind in ("process", "recorder"))
    assert (len(started), len(recording)) == (4, 3)  # Not the launcher.
    assert not any(map(is_alive, started))
    assert main(["compare", "kept/candidate", "kept/candidate"]) == 0


def test_record_leaves_data_loader_workers_alone(capsys):
    Path("train.py").write_text(
        "import os, torch\n"
        "model, in_worker = torch.nn.Linear(2, 1), torch.nn.Linear(2, 2).bfloat16()\n"
        "optimizer = torch.optim.SGD(model.parameters(), lr=0.1)\n"
        "def collate(rows):\n"
        "    open(f'{os.getpid()}.worker', 'w').close()\n"
        "    return in_worker(torch.stack(rows).bfloat16()).detach().float()\n"
        "options = dict(collate_fn=collate, num_workers=1, multiprocessing_context='fork')\n"
        "for batch in torch.utils.data.DataLoader(torch.rand(2, 2), **options):\n"
        "    model(batch).sum().backward()\n"
        "    optimizer.step()\n"
    )
    assert main(["record", "--out", "run", "--", sys.executable, "train.py"]) == 0
    assert os.listdir("run") == ["rank-0.zip"]
    [worker] = Path().glob("*.worker")
    assert not is_alive(worker.stem)
    about = check.compare("run", "run").as_dict()
    assert (about["same"], about["steps"], about["dtype"]) == (True, 2, "float32")


@pytest.mark.parametrize(
    ("script", "words"),
    [
        ("raise ValueError('no such data')", ["exit status 1", "ValueError: no such data"]),
        ("import os; print('so far'); os.kill(os.getpid(), 9)", ["exit status 137", "so far"]),
        ("print('all done')", ["without an optimizer step", "all done"]),
        ("input()", ["EOFError"]),
        (r"import os; os.write(1, b'1%\r99%\n\xff \x1b[31mred\x07\n'); exit(4)", ["| 99%\n", "� red\\x07"]),
    ],
)
def test_a_script_that_fails(script, words, capsys):
    assert main(["record", "--out", "run", "--", sys.executable, "-c", script]) == 2
    out, err = capsys.readouterr()
    assert all(each in err for each in words), err
    assert (out, os.listdir("run")) == ("", [])


def test_the_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"truestep {__version__}\n"


def test_a_command_that_does_not_exist(capsys):
    assert main(["check", "--reference", "no-such-launcher train.py", "--candidate", "true"]) == 2
    assert "The reference failed with exit status 127" in capsys.readouterr().err


@pytest.mark.parametrize(("rest", "timeout"), [("true", 600), ("sleep 300", 0.2)], ids=["ends", "runs on"])
def test_a_wrapper_that_sets_pythonpath_is_suspected(rest, timeout):
    Path("train.sh").write_text(f"export PYTHONPATH=src\n{rest}\n")
    with pytest.raises(check.CheckError, match="a wrapper script that sets PYTHONPATH"):
        check.record("sh train.sh", "run", timeout=timeout)


def test_pythonpath_in_quotes_is_left_alone():
    words = r"""'a PYTHONPATH=b' "c \" PYTHONPATH=d" e\ f\' """
    with pytest.raises(check.CheckError, match="without an optimizer step"):
        check.record(f"printf '%s|' {words} > words; PYTHONPATH='src' printenv PYTHONPATH > path", "run")
    assert Path("words").read_text() == """a PYTHONPATH=b|c " PYTHONPATH=d|e f'|"""
    assert Path("path").read_text().endswith("inject:src\n")


def test_a_hang_is_stopped():
    with pytest.raises(check.CheckError, match=r"(?s)still running after 3 s.*--timeout.*\| stuck"):
        check.record("echo stuck; sleep 300 & echo $! > pid; wait", "run", timeout=3)
    assert not is_alive(Path("pid").read_text())


# A launcher that passes its worker's death on, and workers that save on any signal, on any exit and on losing a peer.
SAVES = """
import atexit, os, signal, subprocess, sys
def save(*_):
    open("last.ckpt", "w").close()
for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGCHLD, signal.SIGCONT):
    signal.signal(number, save)
atexit.register(save)
ours, theirs = os.pipe()
if not os.fork():
    os.setpgid(0, 0)
    os.close(theirs)
    open("ready", "w").close()
    os.read(ours, 1)
    save()
os.wait()
"""


@pytest.mark.parametrize("ending", ["time-out", "Ctrl-C"])
def test_no_handler_of_the_script_runs(ending):
    def watch(_):
        wait_until(Path("ready").exists)
        if ending == "Ctrl-C":
            raise KeyboardInterrupt

    Path("last.ckpt").write_text("good")
    command = f"trap 'echo > last.ckpt' TERM EXIT; {shlex.join([sys.executable, '-c', SAVES])}"
    with pytest.raises(KeyboardInterrupt if ending == "Ctrl-C" else check.CheckError):
        check.launch.record(command, Path("run"), check.Orders(1), 1e-9, "script", watch)
    assert Path("last.ckpt").read_text() == "good"


@pytest.mark.parametrize(
    ("command", "names"),
    [
        ("HF_TOKEN=x python t.py --hub_token x --config x.py", "python t.py"),
        ("A='x x' B=$(cat $(echo x) x) C=`cat x` /home/x/python3.11 -u /home/x/t.py x", "python3.11 t.py"),
        (
            "export A=x/x.py; cd x && env B=x torchrun --rdzv-id x --standalone t.py 2>&1 | tee x",
            "export; cd; env torchrun t.py; tee",
        ),
        (
            "python -m torch.distributed.run --nproc-per-node=2 -m my.train x.py",
            "python -m torch.distributed.run -m my.train",
        ),
        ("accelerate launch --config_file x t.py https://x:x@x/x", "accelerate t.py"),
        ("./train -m x --password ';' x", "train"),
        ("./run.sh x.py", "run.sh"),
        ("sh -c 'python t.py x/x.py'", "sh"),
        ("python - <<E\nx; x\nE", "python"),
        ("python t.py 'x", ""),
    ],
)
def test_only_names_are_kept_of_a_command(command, names):
    assert names_in(command) == names


def test_an_error_shows_no_value():
    with pytest.raises(check.CheckError, match=r"(?s)\$ printenv; echo; false\n.*--tokenizer my-own") as caught:
        check.record(
            "TOKEN=s3cret1 printenv TOKEN; echo --api-key=s3cret2 a://me:s3cret@b --tokenizer my-own; false", "run"
        )
    assert "s3cret" not in str(caught.value)


@pytest.mark.slow
def test_a_finished_rank_does_not_go_on_to_save():
    Path("train.py").write_text(
        "import os, time, torch\n"
        "torch.distributed.init_process_group('gloo')\n"
        "model = torch.nn.Linear(2, 1)\n"
        "optimizer = torch.optim.SGD(model.parameters(), lr=0.1)\n"
        "model(torch.ones(1, 2)).sum().backward()\n"
        "torch.distributed.barrier()\n"
        "time.sleep(12 * int(os.environ['RANK']))\n"
        "optimizer.step()\n"
        "with open('last.ckpt', 'w'):\n"
        "    time.sleep(300)\n"
    )
    Path("last.ckpt").write_text("good")
    check.record([*torchrun(2), "train.py"], "run", steps=1)
    assert Path("last.ckpt").read_text() == "good"


@adopts_orphans
def test_a_crash_leaves_no_daemon():
    with pytest.raises(check.CheckError, match="the last thing I said"):
        check.record([sys.executable, "-c", DAEMON + "exit(1)"], "run")
    assert not is_alive(Path("pid").read_text())


@adopts_orphans
@pytest.mark.parametrize(
    "number", [signal.SIGINT, pytest.param(signal.SIGKILL, marks=pytest.mark.slow)], ids=["Ctrl-C", "killed"]
)
def test_stopping_the_checker_stops_everything(number):
    Path("train.py").write_text(DAEMON + "open('ready', 'w').close(); time.sleep(300)")
    command = [sys.executable, "-m", "truestep", "record", "--out", "run", f"{PYTHON} train.py"]
    # A shell's background job starts with Ctrl-C ignored.
    options = {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL), "env": os.environ | {"TMPDIR": "."}}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **options) as checker:
        wait_until(Path("ready").exists)
        checker.send_signal(number)
        err = checker.communicate()[1]
    if number == signal.SIGINT:
        assert (checker.returncode, "Interrupted" in err, "the last thing I said" in err) == (2, True, True)
        assert not is_alive(Path("pid").read_text())
    wait_until(lambda: not is_alive(Path("pid").read_text()))
    assert os.listdir("run") == []


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--out", "full"], "not empty"),
        (["--out", "full/mine"], "Cannot use"),
        (["--json", "full/mine"], "exists"),
        (["--json", "nowhere/v.json"], "does not exist"),
        (["--plot", "v.txt"], ".png"),
        (["--json", "v.png", "--plot", "v.png"], "same file"),
        (["--steps", "0"], "1 or more"),
        (["--timeout", "nan"], "positive"),
        (["--tolerance", "-1"], "between 0 and 1"),
        (["--candidate", " "], "empty"),
    ],
)
def test_bad_options_are_refused_before_anything_runs(options, words, capsys):
    Path("full").mkdir()
    Path("full/mine").write_text("precious")
    assert main(["check", "--reference", "touch ran", "--candidate", "touch ran", *options]) == 2
    assert words in capsys.readouterr().err
    assert (os.listdir(), Path("full/mine").read_text()) == (["full"], "precious")


def test_a_process_without_an_optimizer_imports_nothing_more(monkeypatch):
    Path("sitecustomize.py").write_text("OWNER = 'user'")
    monkeypatch.setenv("PYTHONPATH", os.getcwd())
    code = (
        "import sys, sitecustomize; open(sys.argv[1], 'w').write(repr((sitecustomize.OWNER, sys.path, {*sys.modules})))"
    )
    subprocess.run([sys.executable, "-c", code, "alone"], check=True)
    with pytest.raises(check.CheckError, match="without an optimizer step"):
        check.record([sys.executable, "-c", code, "recorded"], "run")
    alone, recorded = (ast.literal_eval(Path(name).read_text()) for name in ("alone", "recorded"))
    assert recorded[:2] == alone[:2] == ("user", alone[1])
    assert {name.partition(".")[0] for name in recorded[2] - alone[2]} <= sys.stdlib_module_names
