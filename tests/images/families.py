"""Tiny vision-language models, saved with processors as their families publish them, and images for them."""

import io
import json
import random

import PIL.Image
import tokenizers
import torch
import transformers

from tests.support import CHARACTERS

TEXT = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2, "head_dim": 16}
TEXT |= {"num_key_value_heads": 1, "max_position_embeddings": 1024, "pad_token_id": 0, "eos_token_id": 2}
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
WINDOW = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
SMOL_MARKS = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
SMOL_MARKS += [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
QWEN_MARKS = ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>"]
GEMMA_MARKS = {
    "image_token": "<img>",
    "boi_token": "<boi>",
    "eoi_token": "<eoi>",
    "boa_token": "<boa>",
    "eoa_token": "<eoa>",
}
PLAIN = ["<pad>", "<s>", "</s>", "<unk>", *CHARACTERS, "(", ")", "\n\n", "\n\n\n"]
PLACEHOLDER = len(PLAIN)  # the first of each family's marks


def smolvlm(folder):
    """It cuts an image into tiles, with text between their placeholders."""
    config = {"vision_config": TOWER | {"image_size": 32, "patch_size": 8}, "pad_token_id": 0}
    images = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}
    text = {"model_type": "llama"}
    return _save(folder, "Idefics3", text, config, "Idefics3", images, SMOL_MARKS, "<image>", image_seq_len=4)


def qwen2_5_vl(folder, **text):
    text |= {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}}
    return _qwen(folder, "Qwen2_5_VL", text, {"fullatt_block_indexes": [0], "window_size": 32})


def qwen3_vl(folder):
    text = {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2]}}
    return _qwen(folder, "Qwen3VL", text, {"num_position_embeddings": 16, "deepstack_visual_indexes": [0]})


def qwen3_5(folder):
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1], "partial_rotary_factor": 0.5}
    text = {"rope_parameters": rope, "layer_types": ["linear_attention", "full_attention"]}
    text |= {f"linear_{part}_head_dim": 16 for part in ("key", "value")}
    text |= {f"linear_num_{part}_heads": 2 for part in ("key", "value")}
    return _qwen(folder, "Qwen3_5", text, {"num_position_embeddings": 16})


def gemma3(folder):
    """An image's tokens see each other in every layer, and there are more of them than the window holds."""
    config = {"vision_config": TOWER | {"image_size": 24, "patch_size": 8, "vision_use_head": False}}
    config |= {"mm_tokens_per_image": 9, "boi_token_index": PLACEHOLDER + 1, "eoi_token_index": PLACEHOLDER + 2}
    images = {"size": {"height": 24, "width": 24}}
    return _save(folder, "Gemma3", WINDOW, config, "Gemma3", images, GEMMA_MARKS, "<boi>", image_seq_length=9)


def gemma4(folder, **text):
    """As the small ones: causal, and with embeddings for each layer."""
    text = WINDOW | {"vocab_size_per_layer_input": 64, "hidden_size_per_layer_input": 4, "global_head_dim": 16} | text
    tower = TOWER | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 128, "patch_size": 4}
    config = {"vision_config": tower, "audio_config": None, "video_token_id": 62, "audio_token_id": 63}
    text |= {"final_logit_softcapping": 30.0}
    return _save(
        folder, "Gemma4", text, config, "Gemma4", {"max_soft_tokens": 70, "patch_size": 4}, GEMMA_MARKS, "<img>"
    )


def gemma4_large(folder):
    """An image's tokens see each other only in the layers with a window."""
    return gemma4(folder, hidden_size_per_layer_input=0, use_bidirectional_attention="vision")


def ministral3(folder):
    """A token ends each row of an image."""
    config = {"vision_config": TOWER | {"model_type": "pixtral", "patch_size": 8, "image_size": 48, "head_dim": 8}}
    images, marks = {"size": {"longest_edge": 48}, "patch_size": 8}, ["[IMG]", "[IMG_BREAK]", "[IMG_END]"]
    text = {"model_type": "ministral3", "max_position_embeddings": 2**18}
    return _save(
        folder, "Mistral3", text, config, "Pixtral", images, marks, "[IMG]", patch_size=8, spatial_merge_size=2
    )


FAMILIES = [smolvlm, qwen2_5_vl, qwen3_vl, qwen3_5, gemma3, gemma4, gemma4_large, ministral3]


def picture(seed, size=(48, 32)):
    return PIL.Image.frombytes("RGB", size, random.Random(seed).randbytes(3 * size[0] * size[1]))


def file_bytes(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def _qwen(folder, name, text, tower):
    sizes = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    config = {"vision_config": sizes | {"patch_size": 8} | tower, "video_token_id": PLACEHOLDER + 3}
    images = {"patch_size": 8, "size": {"shortest_edge": 32**2, "longest_edge": 64**2}}
    return _save(
        folder, name, text, config, "Qwen2VL", images, QWEN_MARKS, "<|vision_start|><|image_pad|><|vision_end|>"
    )


def _save(folder, name, text, config, image_class, images, marks, mark, **processor):
    vocabulary = {token: index for index, token in enumerate(PLAIN)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("\n", "\n"), ("\n\n", "\n")], unk_token="<unk>"))
    backend.decoder = tokenizers.decoders.Fuse()
    backend.add_special_tokens(list(marks.values() if isinstance(marks, dict) else marks))
    template = (
        "{% for message in messages %}<s>{{ message.role + '\n' }}"
        "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
        f"{{{{ '{mark}' if part.type == 'image' else part.text }}}}"
        "{% endfor %}{% endif %}</s>{% endfor %}{% if add_generation_prompt %}<s>{{ 'assistant\n' }}{% endif %}"
    )
    named = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    named |= {"extra_special_tokens": marks} if isinstance(marks, dict) else {}
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **named).save_pretrained(
        folder
    )

    kind = getattr(transformers, f"{name}ForConditionalGeneration")
    config = {"text_config": TEXT | {"vocab_size": 64 + 4} | text, "image_token_id": PLACEHOLDER} | config
    torch.manual_seed(0)
    model = kind(kind.config_class(**json.loads(json.dumps(config))))
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(torch.randn_like(weight) * 0.1)
    model.to(torch.bfloat16).save_pretrained(folder)
    images |= {"image_processor_type": f"{image_class}ImageProcessor"}
    (folder / "preprocessor_config.json").write_text(json.dumps(images))
    (folder / "processor_config.json").write_text(json.dumps(processor))
    return folder
