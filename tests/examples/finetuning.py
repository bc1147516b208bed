"""Tiny models and texts for examples/finetune.py, and ways to run it inside a rank."""

import contextlib
import io
import json
import sys
from pathlib import Path

import torch

EXAMPLES = Path(__file__).parents[2] / "examples"
sys.path.append(str(EXAMPLES))

WORDS = [f"w{index}" for index in range(45)]
# Of 1 to 23 words, so that some are cut in two and no two ranks count the same tokens.
TEXTS = [" ".join(WORDS[(row * 7 + at * at) % 45] for at in range(1 + row * 5 % 23)) for row in range(12)]
OPTIONS = {"steps": 3, "batch": 7, "length": 16, "lr": 1e-3, "clip": 0.5, "save_every": 0}


def make_model(folder, kind, vocab_size=47, **options):
    import transformers
    from tokenizers import Tokenizer, models, pre_tokenizers

    vocabulary = {word: index for index, word in enumerate([*WORDS, "unknown", "<end>"])}
    words = Tokenizer(models.WordLevel(vocabulary, unk_token="unknown"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>").save_pretrained(folder)
    options |= {"hidden_size": 16, "num_hidden_layers": 4, "num_attention_heads": 4, "max_position_embeddings": 32}
    options |= {"vocab_size": vocab_size, "bos_token_id": 46, "eos_token_id": 46, "initializer_range": 0.2}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **options)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)


def command(home, out, model="gpt2", **options):
    options = {"out": home / out, "model": home / model, "data": home / "rows.txt", **OPTIONS, **options}
    flags = {"--" + name.replace("_", "-"): value for name, value in options.items()}
    return [flag if value is True else f"{flag}={value}" for flag, value in flags.items()]


def finetune(home, out, **options):
    """Returns None, or the message with which the script gave up."""
    import finetune

    if torch.distributed.is_initialized():
        # After a fork torch rebuilds its thread pool on first use, and Transformers' loading threads race to do so.
        torch.set_num_threads(1)
    with contextlib.redirect_stderr(io.StringIO()) as errors:
        try:
            finetune.main(command(home, out, **options))
        except SystemExit as stop:
            assert stop.code  # noqa: PT017
            return errors.getvalue()


def steps(folder):
    return [json.loads(line) for line in (folder / "steps.jsonl").read_text().splitlines()]
