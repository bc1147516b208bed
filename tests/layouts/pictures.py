"""Small vision-language models, and batches as their processors make them."""

import torch
import transformers

IMAGE, VIDEO, VOCABULARY = 1, 2, 24
SMALL = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT = SMALL | {"vocab_size": VOCABULARY, "num_key_value_heads": 2, "bos_token_id": None, "eos_token_id": None}


def qwen():
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
    vision = {"depth": 1, "embed_dim": 16, "hidden_size": 16, "num_heads": 2, "patch_size": 2, "initializer_range": 0.3}
    config = transformers.Qwen2VLConfig(
        text_config=TEXT | {"rope_parameters": rope}, vision_config=vision, image_token_id=IMAGE, video_token_id=VIDEO
    )
    torch.manual_seed(0)
    return transformers.Qwen2VLForConditionalGeneration(config)


def llava(kind="Llava", **settings):
    config = getattr(transformers, f"{kind}Config")(
        text_config=transformers.LlamaConfig(**TEXT),
        vision_config=transformers.CLIPVisionConfig(**SMALL, image_size=4, patch_size=2),
        image_token_index=IMAGE,
        vision_feature_layer=-1,
        **settings,
    )
    torch.manual_seed(0)
    model = getattr(transformers, f"{kind}ForConditionalGeneration")(config)
    for name, param in model.named_parameters():
        if name.endswith("k_proj.bias"):  # Its gradient is all rounding, which would be all that moved a zero.
            torch.nn.init.normal_(param)
    return model


def text_around(rows):
    """Each row is a list of runs of placeholders. They are set apart by words, which alone count."""
    made = []
    for index, runs in enumerate(rows):
        words = torch.randint(3, VOCABULARY, (len(runs) + 2 + index % 3,)).tolist()
        made.append(torch.tensor([token for run in runs for token in (words.pop(), *run)] + words))
    ids = torch.nn.utils.rnn.pad_sequence(made, batch_first=True)
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": ids.masked_fill(ids < 3, -100)}


def qwen_batch(rows):
    """Each row is a list of grids, of which those with more than one frame are videos."""
    torch.manual_seed(len(rows))
    batch = text_around([[[IMAGE if t == 1 else VIDEO] * (t * h * w // 4) for t, h, w in row] for row in rows])
    batch["mm_token_type_ids"] = batch["input_ids"] * (batch["input_ids"] < 3)
    for pixels, name, is_video in (("pixel_values", "image", False), ("pixel_values_videos", "video", True)):
        if grids := [grid for row in rows for grid in row if (grid[0] > 1) == is_video]:
            batch[f"{name}_grid_thw"] = torch.tensor(grids)
            batch[pixels] = torch.randn(int(torch.tensor(grids).prod(1).sum()), 24)
    return transformers.BatchFeature(batch)


def llava_batch(counts):
    """Each row has so many images, with no word between them."""
    torch.manual_seed(len(counts))
    batch = text_around([[[IMAGE] * 4 * count] for count in counts])
    return batch | ({"pixel_values": torch.randn(sum(counts), 3, 4, 4)} if sum(counts) else {})


def llava_next_batch(rows):
    """Each row is a list of sizes. An image has its overview, its tiles, and a token after each line of them."""
    torch.manual_seed(len(rows))
    batch = text_around([[[IMAGE] * (4 + h // 2 * (w // 2 + 1)) for h, w in row] for row in rows])
    sizes = torch.tensor([size for row in rows for size in row])
    return batch | {"image_sizes": sizes, "pixel_values": torch.randn(len(sizes), 3, 3, 4, 4)}


def whole_loss(model, *batches):
    """For the oracle: summed over the batches."""
    total = count = 0
    for batch in batches:
        inputs = {name: field.double() if field.is_floating_point() else field for name, field in batch.items()}
        labels = inputs.pop("labels")[:, 1:]
        logits = model(**inputs).logits[:, :-1]
        total += torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum")
        count += (labels != -100).sum()
    return total, count


# As many images as rows, but not one in each.
QWEN_ROWS = [[(1, 2, 4), (1, 4, 4)], [], [(2, 2, 2), (1, 2, 2)], [(1, 6, 2)]]
CASES = {
    "qwen": (qwen, lambda: qwen_batch(QWEN_ROWS)),
    "llava": (llava, lambda: llava_batch([2, 0, 1, 1])),
    "llava_next": (
        lambda: llava("LlavaNext", image_grid_pinpoints=[[4, 8], [8, 4]]),
        lambda: llava_next_batch([[(4, 8), (8, 4)], [], [(8, 4)], [(4, 8)]]),
    ),
}
