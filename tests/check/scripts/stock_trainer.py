"""Transformers' Trainer on a tiny model, or with --by-hand the one-process loop that it should equal."""

import sys
import tempfile

import plain_model
import torch
import transformers


def main(argv):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": plain_model.VOCABULARY}
    own = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0} if "gpt2" in argv else {"intermediate_size": 32}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(argv[0], **sizes, **own, bos_token_id=0, eos_token_id=0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    rows = [
        {"input_ids": tokens, "labels": tokens.masked_fill(labels == -100, -100)}
        for tokens, labels, _ in plain_model.dataset(uneven=True)
    ]
    if "--own-count" in argv:  # The ranks take rows in turn, and need unequal counts.
        rows = [rows[8 * step + at] for step in range(3) for at in (0, 1, 3, 5, 2, 4, 6, 7)]
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    if "--by-hand" in argv:
        for batch in torch.utils.data.DataLoader(rows, batch_size=plain_model.ROWS):
            plain_model.loss(model(batch["input_ids"]).logits[:, :-1], batch["labels"][:, 1:]).backward()
            optimizer.step()
            optimizer.zero_grad()
        return
    if "--nan" in argv:
        model.lm_head.weight.register_hook(lambda grad: grad * torch.nan)
    ranks = torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=4 // ranks,
            gradient_accumulation_steps=2,
            num_train_epochs=1,
            max_grad_norm=0.1 * ("--clip" in argv),
            bf16="--bf16" in argv,
            average_tokens_across_devices="--own-count" not in argv,
            lr_scheduler_type="constant",
            train_sampling_strategy="sequential",
            use_cpu=True,
            save_strategy="no",
            disable_tqdm=True,
        )
        transformers.Trainer(model, arguments, train_dataset=rows, optimizers=(optimizer, None)).train()


if __name__ == "__main__":
    main(sys.argv[1:])
