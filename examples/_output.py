"""What a run writes: its settings, its log, checkpoints that survive a kill, and the finished model."""

import collections
import contextlib
import hashlib
import importlib.util
import json
import re
import shutil
import warnings

import torch.distributed.checkpoint as dcp
from _job import rank, say, together
from torch.distributed.checkpoint import state_dict as helpers
from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm
from transformers import AutoModelForCausalLM

# A resumed run may change the other options, the layout and the number of ranks among them.
_FIXED = ("model", "batch", "length", "lr", "clip", "precision", "no_dropout", "seed")
# Nested, the parameter groups of different pipeline stages would be saved under one key.
_FLAT = helpers.StateDictOptions(flatten_optimizer_state_dict=True)


class Output:
    """The folder of one run. Making this only checks it. The methods are called by every rank."""

    def __init__(self, args, texts):
        self._args, self._folder = args, args.out
        self._log, self._record, self._partial = (args.out / name for name in ("steps.jsonl", "run.json", "partial"))
        self._settings = {name: getattr(args, name) for name in _FIXED}
        self._settings["data"] = "sha256:" + hashlib.sha256(json.dumps(texts).encode()).hexdigest()
        if args.tensorboard and not importlib.util.find_spec("tensorboard"):
            raise ValueError("--tensorboard needs TensorBoard: pip install tensorboard")
        if args.out.exists() and any(args.out.iterdir()):
            self._check_resumable()

    def _check_resumable(self):
        if not self._record.exists():
            raise ValueError(f"{self._folder} has files that are not from a run. Give --out a new or empty folder.")
        if not self._args.resume:
            raise ValueError(f"{self._folder} has a run already. Pass --resume, or give --out a new folder.")
        try:
            saved = json.loads(self._record.read_bytes())
        except ValueError as error:
            raise ValueError(f"{self._record} is damaged ({error}). Give --out a new folder.") from None
        for name, value in self._settings.items():
            if saved.get(name) != value:
                option = "--" + name.replace("_", "-")
                raise ValueError(f"The run in {self._folder} began with {option} {saved.get(name)}, not {value}.")
        done = max(self._checkpoints(), default=0)
        if done > self._args.steps:
            raise ValueError(f"The run in {self._folder} is at step {done} already. Raise --steps.")
        if not done and (self._folder / "config.json").exists() and not self._partial.exists():
            raise ValueError(f"{self._folder} has a finished model but no checkpoint. Start from it with --model.")

    def _checkpoints(self):
        matches = (re.fullmatch(r"checkpoint-(\d+)", path.name) for path in self._folder.glob("checkpoint-*"))
        return {int(match[1]): self._folder / match[0] for match in matches if match}

    def resume(self, model, optimizer, step):
        """Load the latest checkpoint, if there is one. Returns the number of steps done."""
        done = max(self._checkpoints(), default=0)
        if done:
            state = _state(model, optimizer, step)
            with together(), _on_disk(f"read {self._checkpoints()[done]}"):
                dcp.load(state, checkpoint_id=self._checkpoints()[done])
            weights, moments = state["model"], state["optimizer"]
            helpers.set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments, options=_FLAT)
        if self._args.resume:
            say(f"Resuming after step {done}." if done else f"No checkpoint in {self._folder}: starting at step 1.")
        return done

    @contextlib.contextmanager
    def logging(self, start):
        """Yields `log(step, report)`, which writes to the terminal, steps.jsonl and TensorBoard."""
        with contextlib.ExitStack() as stack:
            with together():
                log = self._open_logs(stack, start) if rank() == 0 else lambda *_: None
            yield log

    def _open_logs(self, stack, start):
        board = None
        if self._args.tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            board = stack.enter_context(SummaryWriter(self._args.tensorboard, purge_step=start + 1))
        self._folder.mkdir(parents=True, exist_ok=True)
        if not self._record.exists():
            self._record.write_text(json.dumps(self._settings, indent=2) + "\n", encoding="utf-8")
        file = stack.enter_context(self._log.open("a+b"))
        file.seek(0)
        file.truncate(sum(map(len, file.readlines()[:start])))  # Steps after the checkpoint are taken again.
        say("step      loss       norm  tokens  padded  computed  microbatch  retries")
        totals = collections.Counter()
        stack.callback(_say_savings, totals)
        bar = stack.enter_context(tqdm(initial=start, total=self._args.steps, unit="step", disable=None))
        stack.enter_context(logging_redirect_tqdm())

        def log(number, report):
            file.write(json.dumps({"step": number, **report.as_dict()}).encode() + b"\n")
            file.flush()
            if board is not None:
                for name, value in report.as_dict().items():
                    board.add_scalar(name, value, number)
                board.flush()
            numbers = f"{report.loss:9.6f} {report.grad_norm:10.6f} {report.count:7.0f}"
            totals.update(report.metrics, tokens=report.count)
            sizes = "{padded_tokens:7.0f} {computed_tokens:9.0f}".format(**report.metrics)
            say(f"{number:4} {numbers} {sizes} {report.microbatch:11} {report.retries:8}")
            bar.set_postfix(loss=report.loss, norm=report.grad_norm, refresh=False)
            bar.update()

        return log

    def checkpoint(self, done, model, optimizer, step):
        """A checkpoint gets its name once it is whole, and only then does the one before go."""
        self._write(_state(model, optimizer, step))
        with together():
            if rank() == 0:
                older = self._checkpoints().values()
                self._partial.rename(self._folder / f"checkpoint-{done}")
                for path in older:
                    shutil.rmtree(path)

    def export(self, model, tokenizer):
        """Save the model for `from_pretrained`. Going by way of the disk joins the pieces of any layout."""
        self._write({"model": helpers.get_model_state_dict(model)})
        with together():
            if rank() == 0:
                whole = AutoModelForCausalLM.from_pretrained(self._args.model, dtype=model.dtype)
                with _on_disk(f"read {self._partial}"):
                    dcp.load({"model": whole.state_dict()}, checkpoint_id=self._partial, no_dist=True)
                whole.save_pretrained(self._folder)
                tokenizer.save_pretrained(self._folder)
                shutil.rmtree(self._partial)
        say(f"Saved the model in {self._folder}.")

    def _write(self, state):
        with together():
            if rank() == 0 and self._partial.exists():
                shutil.rmtree(self._partial)
        with together(), _on_disk(f"write {self._partial}"):
            dcp.save(state, checkpoint_id=self._partial)


def _say_savings(totals):
    real, padded, computed = (totals[name] for name in ("tokens", "padded_tokens", "computed_tokens"))
    if computed < padded:
        saved = f"{(padded - computed) / (padded - real):.0%} of the padding was saved"
        say(f"Computed {computed:,.0f} of the padded batches' {padded:,.0f} tokens: {saved}.")


def _state(model, optimizer, step):
    unused = not optimizer.state
    weights, moments = helpers.get_state_dict(model, optimizer, options=_FLAT)
    for state in optimizer.state.values() if unused else ():
        state["step"].zero_()  # The helper fills an unused optimizer by taking a step, which must not count.
    return {"model": weights, "optimizer": moments, "step": step}


@contextlib.contextmanager
def _on_disk(doing):
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            yield
    except dcp.CheckpointException as error:
        cause, _ = next(iter(error.failures.values()))
        raise OSError(f"Cannot {doing}: {cause!r}") from error
