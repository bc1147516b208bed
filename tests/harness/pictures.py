"""Small vision-language models, and batches as their processors make them."""

import torch
import transformers

IMAGE, VIDEO, VOCABULARY = 1, 2, 24
SMALL = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT = SMALL | {"vocab_size": VOCABULARY, "num_key_value_heads": 2, "bos_token_id": None, "eos_token_id": None}
VISION = SMALL | {"image_size": 4, "patch_size": 2}


def qwen():
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
    vision = {"depth": 1, "embed_dim": 16, "hidden_size": 16, "num_heads": 2, "patch_size": 2, "initializer_range": 0.3}
    config = transformers.Qwen2VLConfig(
        text_config=TEXT | {"rope_parameters": rope}, vision_config=vision, image_token_id=IMAGE, video_token_id=VIDEO
    )
    torch.manual_seed(0)
    return transformers.Qwen2VLForConditionalGeneration(config)


def later_qwen(kind, **vision):
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
    vision |= {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "out_hidden_size": 16, "num_heads": 2}
    text, vision = TEXT | {"rope_parameters": rope, "head_dim": 8}, vision | {"patch_size": 2, "initializer_range": 0.3}
    return build(kind, text_config=text, vision_config=vision, image_token_id=IMAGE, video_token_id=VIDEO)


def llava(kind="Llava", **settings):
    text, vision = transformers.LlamaConfig(**TEXT), transformers.CLIPVisionConfig(**VISION)
    settings |= {"image_token_index": IMAGE, "vision_feature_layer": -1}
    return build(kind, text_config=text, vision_config=vision, **settings)


def gemma():
    text = TEXT | {"head_dim": 8}
    return build("Gemma3", text_config=text, vision_config=VISION, mm_tokens_per_image=4, image_token_index=IMAGE)


def idefics():
    text = TEXT | {"model_type": "llama", "pad_token_id": 0}
    return build("Idefics3", text_config=text, vision_config=VISION, image_token_id=IMAGE, scale_factor=1)


def qwen_audio():
    audio = {"d_model": 16, "encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 16}
    audio |= {"num_mel_bins": 3, "max_source_positions": 8}
    return build("Qwen2Audio", text_config=dict(TEXT), audio_config=audio, audio_token_index=IMAGE)


def build(kind, **settings):
    torch.manual_seed(0)
    config = getattr(transformers, f"{kind}Config")(**settings)
    model = getattr(transformers, f"{kind}ForConditionalGeneration")(config)
    for param in model.parameters():
        if not param.any():  # It would hide the gradients of others, or be moved by rounding alone.
            torch.nn.init.normal_(param, std=0.3)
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


def timed_videos():
    rows = [[(2, 2, 2), (3, 2, 2)], [(1, 2, 4)], [], [(2, 2, 4), (2, 2, 2)]]
    return {**qwen_batch(rows), "second_per_grid_ts": torch.tensor([1.0, 2.0, 3.0, 4.0])}


def onevision_batch():
    """A row's only image is tiled, and its several images are not. A video has a token for each frame, and one more."""
    rows = [[[IMAGE] * 5, [IMAGE] * 5], [[VIDEO] * 3], [[IMAGE] * 14], [[VIDEO] * 3, [IMAGE] * 14]]
    torch.manual_seed(0)
    images = {"pixel_values": torch.randn(4, 3, 3, 4, 4), "image_sizes": torch.tensor([[4, 8]] * 4)}
    images["batch_num_images"] = torch.tensor([2, 0, 1, 1])
    return text_around(rows) | images | {"pixel_values_videos": torch.randn(2, 2, 3, 4, 4)}


def gemma_batch():
    batch = llava_batch([2, 0, 1, 1])
    return batch | {"token_type_ids": (batch["input_ids"] == IMAGE).long()}


def idefics_batch():
    """Each row's images are padded with black ones."""
    is_real = torch.arange(2) < torch.tensor(counts := [2, 0, 1, 1])[:, None]
    return llava_batch(counts) | {"pixel_values": torch.randn(4, 2, 3, 4, 4) * is_real[..., None, None, None]}


def sounds_batch():
    """A sound has a token for each four frames."""
    rows = [[8, 8], [], [16], [12]]
    torch.manual_seed(0)
    mask = torch.arange(16) < torch.tensor([frames for row in rows for frames in row])[:, None]
    batch = text_around([[[IMAGE] * (frames // 4) for frames in row] for row in rows])
    return batch | {"input_features": torch.randn(4, 3, 16), "feature_attention_mask": mask.long()}


def in_float64(batch):
    return {name: field.double() if field.is_floating_point() else field for name, field in batch.items()}


def whole_loss(model, *batches):
    """For the oracle: summed over the batches."""
    total = count = 0
    for batch in batches:
        inputs = in_float64(batch)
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
    "qwen2.5": (lambda: later_qwen("Qwen2_5_VL", window_size=8, fullatt_block_indexes=[]), timed_videos),
    "qwen3": (
        lambda: later_qwen("Qwen3VL", deepstack_visual_indexes=[0], num_position_embeddings=16),
        lambda: qwen_batch([[(1, 2, 4), (1, 4, 4)], [], [(1, 2, 2)], [(1, 6, 2)]]),
    ),
    "onevision": (
        lambda: llava(
            "LlavaOnevision",
            image_grid_pinpoints=[[4, 8]],
            video_token_index=VIDEO,
            vision_feature_select_strategy="default",
        ),
        onevision_batch,
    ),
    "gemma": (gemma, gemma_batch),
    "idefics": (idefics, idefics_batch),
    "sounds": (qwen_audio, sounds_batch),
}
