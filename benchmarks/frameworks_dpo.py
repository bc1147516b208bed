"""The rows of frameworks.py as preference pairs: TRL's DPO with an SFT term, and the same loss in plain torch."""

import copy

import torch
import transformers
from torch.nn.functional import cross_entropy, logsigmoid

BETA, END, VOCABULARY = 0.1, 1, 32


def pair_of(row):
    """Its first token is the prompt, and the rest is chosen."""
    tokens = row.clamp(min=END + 1).tolist()
    return {"prompt": tokens[:1], "chosen": tokens[1:], "rejected": tokens[::-1][:4]}


def reference_of(model):
    torch.manual_seed(1)
    return transformers.AutoModelForCausalLM.from_config(copy.deepcopy(model.config))


def gradient(model, rows):
    model, reference = copy.deepcopy(model).double(), reference_of(model).double()

    def log_probs(network, pair, side):
        tokens = torch.tensor([*pair["prompt"], *pair[side], END])
        return -cross_entropy(network(tokens[None]).logits[0, :-1], tokens[1:], reduction="none")

    def margin(network, pair):
        return log_probs(network, pair, "chosen").sum() - log_probs(network, pair, "rejected").sum()

    pairs = list(map(pair_of, rows))
    margins = torch.stack([margin(model, pair) - margin(reference, pair).detach() for pair in pairs])
    chosen = torch.cat([log_probs(model, pair, "chosen") for pair in pairs])
    (-logsigmoid(BETA * margins).mean() - chosen.mean()).backward()
    return [param.grad for param in model.parameters()]


def train(kind, model, optimizer, rows, arguments):
    import datasets
    import tokenizers
    import trl

    datasets.disable_progress_bars()
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"<{at}>": at for at in range(VOCABULARY)}, "<0>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<0>", eos_token=f"<{END}>")
    texts = [{name: "".join(f" <{at}>" for at in part) for name, part in pair_of(row).items()} for row in rows]
    config = trl.DPOConfig(loss_type=["sigmoid", "sft"], beta=BETA, bf16=False, pad_to_multiple_of=None, **arguments)
    given = {"train_dataset": datasets.Dataset.from_list(texts), "optimizers": (optimizer, None)}
    kind(model, reference_of(model), config, processing_class=tokenizer, **given).train()
