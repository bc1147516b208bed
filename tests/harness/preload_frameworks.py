"""What a second fork server imports as well, for the ranks that run DeepSpeed, Transformers or Lightning on the CPU."""

import contextlib
import gc
import os
import pkgutil

NAMES = (
    "deepspeed",
    "deepspeed.runtime.zero.muon.muon_optimizer",  # The first engine imports this, and Inductor with it.
    "accelerate",
    "transformers:Trainer",
    "transformers:AutoModelForCausalLM",
    "transformers:AutoTokenizer",
    "transformers:GPT2LMHeadModel",
    "transformers:LlamaForCausalLM",
    "peft",
    "lightning",
)

os.environ["DS_ACCELERATOR"] = "cpu"
gc.disable()
for name in NAMES:
    with contextlib.suppress(ImportError):  # The tests that need it skip, or fail with this error themselves.
        pkgutil.resolve_name(name)
gc.freeze()
gc.enable()
