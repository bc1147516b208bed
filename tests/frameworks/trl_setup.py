"""TRL's trainers on tiny models. The oracle is stock TRL's own loss of a whole window in one float64 batch."""

import copy
import statistics

import datasets
import pytest
import tokenizers
import torch
import torch.distributed as dist
import transformers
import trl
from framework_setup import VOCABULARY, forget_accelerator, make_model, sgd, shaken, weights_of
from torch.nn.functional import pad

from harness.device import ON_GPU, on_cpu
from harness.faults import Fault
from harness.oracle import Oracle

WORDS = ["<pad>", "<eos>", *(f"w{index}" for index in range(2, VOCABULARY))]
# On two ranks, of 2 batches of 4 examples each.
WINDOW = 16
datasets.disable_progress_bars()


def make_tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: at for at, word in enumerate(WORDS)}, "<pad>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    words.add_special_tokens(WORDS[:2])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<eos>")


def text(seed, length):
    tokens = torch.randint(2, VOCABULARY, (length,), generator=torch.Generator().manual_seed(seed))
    return "".join(f" {WORDS[token]}" for token in tokens)


def make_experts():
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= {"num_key_value_heads": 2, "num_local_experts": 4, "vocab_size": VOCABULARY, "router_aux_loss_coef": 0.5}
    torch.manual_seed(0)
    config = transformers.MixtralConfig(
        **sizes, pad_token_id=0, eos_token_id=1, bos_token_id=1, experts_implementation="eager"
    )
    return shaken(transformers.MixtralForCausalLM(config))


def saved(model):
    """TRL loads a reference model from where the model came from."""
    model.save_pretrained(folder := "model")
    dist.barrier()
    model.config._name_or_path = model.name_or_path = folder
    return model


def on_disk(rows):
    """The ranks share TRL's precomputed log-probabilities through a file beside the data."""
    if dist.get_rank() == 0:
        datasets.Dataset.from_list(rows).save_to_disk("data")
    dist.barrier()
    return datasets.load_from_disk("data")


def make_trainer(kind, model, rows, extra=None, **options):
    forget_accelerator()
    name = next(name for name in ("SFT", "DPO", "GRPO") if issubclass(kind, getattr(trl, f"{name}Trainer")))
    defaults = {"output_dir": "out", "per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}
    defaults |= {"num_train_epochs": 1, "max_grad_norm": 0.5, "lr_scheduler_type": "constant", "bf16": False}
    defaults |= {"train_sampling_strategy": "sequential", "logging_steps": 1, "save_strategy": "no"}
    defaults |= {"use_cpu": not ON_GPU, "disable_tqdm": True, "pad_to_multiple_of": None}
    defaults |= {"optim": "sgd", "optim_args": "momentum=0.5", "learning_rate": 0.1}
    arguments = getattr(trl, f"{name}Config")(**defaults | options)
    data = datasets.Dataset.from_list(rows) if isinstance(rows, list) else rows
    trainer = kind(model, args=arguments, train_dataset=data, processing_class=make_tokenizer(), **extra or {})
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def fails_above(model, rows, phase="forward", rank=1):
    """Only the update runs out of memory."""

    def armed(found):
        return found > rows and dist.get_rank() == rank and (phase == "backward" or torch.is_grad_enabled())

    return Fault(model.get_input_embeddings(), phase, armed)


def logs_of(trainer):
    return [entry for entry in trainer.state.log_history if "loss" in entry]


class Stock:
    """`trainer` is TRL's own. Every rank gives it the same batch."""

    def __init__(self, trainer, loss=None):
        self.trainer, self._loss = trainer, loss or (lambda compute, batch: compute(batch))
        trainer.current_gradient_accumulation_steps, trainer.args.average_tokens_across_devices = 1, False
        for model in filter(None, [trainer.model, getattr(trainer, "ref_model", None)]):
            model.cpu().double()
        trainer.model.train()
        self.oracle = Oracle(trainer.model, sgd, 0.5, self._of)

    def _of(self, model, batch):
        return self._loss(lambda inputs: self.trainer.compute_loss(model, dict(inputs)), batch), 1

    def assert_followed_by(self, trainer, windows, tolerance=5e-5, logs=None, weights=weights_of):
        """`logs` are the names to compare, by default all. A window of several batches logs their mean."""
        for window, logged in zip(windows, logs_of(trainer), strict=True):
            self.trainer._metrics["train"].clear()
            loss, norm, _ = self.oracle.step(window)
            wanted = {name: statistics.fmean(values) for name, values in self.trainer._metrics["train"].items()}
            wanted = {name: wanted[name] for name in (wanted if logs is None else logs)}
            if "num_tokens" in wanted:  # It has added up both ranks' copies.
                wanted["num_tokens"] //= dist.get_world_size()
            wanted |= {"loss": loss, "grad_norm": norm}
            assert norm > 0
            assert {name: logged.get(name) for name in wanted} == pytest.approx(
                wanted, rel=tolerance, abs=tolerance / 5
            )
        self.oracle.assert_same_change(weights(trainer.model), tolerance)


def make_pairs(count):
    return [
        {"prompt": text(at, 1 + at % 3), "chosen": text(100 + at, 1 + at * at % 7), "rejected": text(200 + at, 4)}
        for at in range(count)
    ]


def windows_of(trainer, size=WINDOW):
    rows = list(trainer.train_dataset)
    return [trainer.data_collator(rows[start : start + size]) for start in range(0, len(rows), size)]


def batches_of(trainer):
    """Each window as its collated batches."""
    batches = windows_of(trainer, 4)
    return [batches[start : start + 4] for start in range(0, len(batches), 4)]


def mean_of_batches(compute, batches):
    return sum(map(compute, batches)) / len(batches)


def dpo_trainers(kind, model=None, rows=None, extra=None, reference=None, **options):
    """Stock's, and a function that makes the one to test."""
    model, rows = model or make_model("llama"), rows or make_pairs(WINDOW + 6)
    reference = {"ref_model": shaken(copy.deepcopy(model))} if reference is None else reference
    own = {name: options.pop(name) for name in ("fsdp", "fsdp_config", "deepspeed", "use_cpu") if name in options}
    stock = make_trainer(trl.DPOTrainer, copy.deepcopy(model), rows, copy.deepcopy(reference), **options)
    return stock, lambda: make_trainer(kind, model, rows, reference | (extra or {}), **options, **own)


def joined(batches):
    """GRPO's, as one."""
    whole = {}
    for name in batches[0]:
        fields = [batch[name] for batch in batches]
        if fields[0].ndim == 2:
            gaps = [max(each.size(1) for each in fields) - field.size(1) for field in fields]
            sides = [(gap, 0) if name.startswith("prompt") else (0, gap) for gap in gaps]
            fields = list(map(pad, fields, sides))
        whole[name] = torch.cat(fields) if fields[0].ndim else sum(fields)
    return whole


def of_all_ranks(batches):
    told = [None] * dist.get_world_size()
    dist.all_gather_object(told, on_cpu(batches))
    return told
