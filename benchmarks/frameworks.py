"""One optimizer step in each framework, stock and with truestep, on two CPU ranks against one float64 process.

A figure is the relative L2 error of the change in all weights. A rank's batch has 4 rows, and a window 2 batches.
The stock loops take the model's own mean loss. Trainer has auto_find_batch_size on, and so answers a lack of memory
with a step on fewer rows. Lightning, DeepSpeed and TRL are left out if they are not installed. Under TRL each row
becomes a preference pair, and the loss is DPO's plus an SFT term. A second table has Whisper and T5 under
Seq2SeqTrainer, with rows of one length.
"""

import argparse
import contextlib
import copy
import gc
import importlib.util
import json
import os
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from _timing import print_table, stay_on_loopback
from frameworks_dpo import gradient as dpo_gradient
from frameworks_loops import LOOPS, RANKS, ROWS, SEQ2SEQ_LOOPS, WINDOW, collate
from torch.nn.functional import cross_entropy

FULL = RANKS * ROWS * WINDOW
UNEVEN = [2 + row * row % 3 + 12 * (row // ROWS == 1) for row in range(FULL)]
# name: (model, the length of each row, fault)
CASES = {
    "uneven tokens, Llama": ("llama", UNEVEN, None),
    "uneven tokens, GPT-2": ("gpt2", UNEVEN, None),
    "last window half full": ("llama", [8] * (FULL // 2), None),
    "NaN gradient on one rank": ("llama", [8] * FULL, "nan"),
    "out of memory above 2 rows": ("llama", [8] * FULL, "memory"),
}
# name: (model, the batches in a rank's window)
SEQ2SEQ_CASES = {f"{name}, {steps} batches": (name.lower(), steps) for name in ("Whisper", "T5") for steps in (2, 4)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=sorted({package for package, _ in LOOPS.values()}), help="one framework")
    only = parser.parse_args().only
    names = [name for name, (of, _) in LOOPS.items() if only in (None, of) and importlib.util.find_spec(of)]
    stay_on_loopback()
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(on_rank, (folder, names), RANKS)
        table, seq2seq = json.loads(Path(folder, "table.json").read_text())
    print_table("Error of one step", ["", *CASES], table)
    if seq2seq:
        print_table("Error of one step, encoder-decoders", ["", *SEQ2SEQ_CASES], seq2seq)


def on_rank(rank, folder, names):
    dist.init_process_group("gloo", init_method=Path(folder, "store").as_uri(), rank=rank, world_size=RANKS)
    table = measure(folder, names)
    if rank == 0:
        Path(folder, "table.json").write_text(json.dumps(table))
    dist.barrier()
    dist.destroy_process_group()


def measure(folder, names):
    rank, size = str(dist.get_rank()), str(RANKS)
    os.environ |= {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500", "DS_ACCELERATOR": "cpu", "OMP_NUM_THREADS": "1"}
    torch.set_num_threads(1)
    with open(os.devnull, "w") as nowhere, contextlib.redirect_stdout(nowhere):
        table = [[name, *(outcome(*LOOPS[name], folder, *case) for case in CASES.values())] for name in names]
        loops = SEQ2SEQ_LOOPS if any(LOOPS[name][0] == "transformers" for name in names) else {}
        cases = SEQ2SEQ_CASES.values()
        return table, [
            [name, *(seq2seq_outcome(loop, folder, *case) for case in cases)] for name, loop in loops.items()
        ]


def outcome(package, loop, folder, kind, lengths, fault):
    model = make_model(kind)
    rows = [torch.randint(1, 32, (length,)) for length in lengths]
    is_dpo = package == "trl"
    start, wanted = flat(model.parameters()), -flat(dpo_gradient(model, rows) if is_dpo else gradient(model, rows))
    layer = model.get_input_embeddings() if is_dpo else model.lm_head  # TRL multiplies by the head's weight itself.
    layer.register_forward_hook(lambda module, inputs, output: strike(fault, output))
    gc.freeze()  # The frameworks collect garbage, which is slow with all that they import.
    try:
        loop(model, torch.optim.SGD(model.parameters(), lr=1.0), rows, folder)
    except torch.OutOfMemoryError:
        return "raises"
    change = flat(model.parameters()) - start
    if not change.isfinite().all():
        return "NaN weights"
    if not change.any():
        return "skipped" if fault == "nan" else "no step"
    return error(change, wanted)


def seq2seq_outcome(loop, folder, kind, steps):
    model, count = make_seq2seq(kind), RANKS * ROWS * steps
    source = torch.randn(count, 4, 16) if kind == "whisper" else torch.randint(2, 32, (count, 8))
    batch = {model.main_input_name: source, "labels": torch.randint(2, 32, (count, 8))}
    wide = copy.deepcopy(model).double()
    logits = wide(source.double() if kind == "whisper" else source, labels=batch["labels"]).logits
    cross_entropy(logits.flatten(0, 1), batch["labels"].flatten()).backward()
    trained = [param for param in model.parameters() if param.requires_grad]
    start, wanted = flat(trained), -flat(param.grad for param in wide.parameters() if param.requires_grad)
    rows = [{name: field[row] for name, field in batch.items()} for row in range(count)]
    loop(model, torch.optim.SGD(trained, lr=1.0), rows, folder, steps, transformers.default_data_collator)
    return error(flat(trained) - start, wanted)


def error(change, wanted):
    return f"{(change - wanted).norm() / wanted.norm():.2g}"


def strike(fault, output):
    if fault == "memory" and len(output) > 2:
        raise torch.OutOfMemoryError("CUDA out of memory.")
    if fault == "nan" and dist.get_rank() == 1 and output.requires_grad:
        output.register_hook(lambda grad: grad * torch.nan)


def make_model(kind):
    sizes = {"vocab_size": 32, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= {"max_position_embeddings": 16, "bos_token_id": 1, "eos_token_id": 1}
    own = {"intermediate_size": 32} if kind == "llama" else {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **sizes, **own))


def make_seq2seq(kind):
    ids = {"vocab_size": 32, "d_model": 16, "pad_token_id": 0, "eos_token_id": 1, "decoder_start_token_id": 0}
    torch.manual_seed(0)
    if kind == "t5":
        sizes = {"d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2, "dropout_rate": 0.0}
        return transformers.T5ForConditionalGeneration(transformers.T5Config(**ids, **sizes))
    sizes = {"num_mel_bins": 4, "max_source_positions": 8, "max_target_positions": 8, "bos_token_id": 1}
    for side in ("encoder", "decoder"):
        sizes |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 32}
    return transformers.WhisperForConditionalGeneration(transformers.WhisperConfig(**ids, **sizes))


def gradient(model, rows):
    model, batch = copy.deepcopy(model).double(), collate(rows)
    logits = model(batch["input_ids"]).logits
    cross_entropy(logits[:, :-1].flatten(0, 1), batch["labels"][:, 1:].flatten()).backward()
    return [param.grad for param in model.parameters()]


def flat(tensors):
    return torch.cat([tensor.detach().double().flatten() for tensor in tensors])


if __name__ == "__main__":
    main()
