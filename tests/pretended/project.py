"""A model at its published size whose files take no room on the disk, with prompts and a reward to train it on."""

import json
import random
import string

import torch
import transformers

from tests.launch.shapes import save_shape
from tests.support import tiny_tokenizer

FILE_BYTES = 2**32  # the system refuses to map a file that is larger than its memory
PROMPTS = 256
REWARD = "def alternating(completions, **_):\n    return [float(index % 2) for index in range(len(completions))]\n"


def write_inputs(folder, model, prompt_tokens, **architecture):
    """Write the model, the prompts and the reward. Returns the config overrides that name them."""
    rng = random.Random(0)
    rows = ({"prompt": "".join(rng.choices(string.ascii_lowercase, k=prompt_tokens))} for _ in range(PROMPTS))
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (folder / "reward.py").write_text(REWARD)
    return {
        "model.name": str(write_model(folder, model, **architecture)),
        "data": {"train": str(folder / "rows.jsonl"), "chat": False},
        "rewards": [{"function": f"{folder / 'reward.py'}:alternating"}],
    }


def write_model(parent, model, **architecture):
    """A bfloat16 checkpoint of zeros, in sparse files. `architecture` changes the model's config."""
    folder = save_shape(parent, model, dtype="bfloat16", **architecture)
    tiny_tokenizer().save_pretrained(folder)
    with torch.device("meta"):
        skeleton = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder))
    headers = [{}]
    size = 0
    for name, weight in skeleton.named_parameters():
        if size > FILE_BYTES:
            headers.append({})
            size = 0
        headers[-1][name] = {"dtype": "BF16", "shape": weight.shape, "data_offsets": [size, size + 2 * weight.numel()]}
        size += 2 * weight.numel()
    files = {}
    for number, header in enumerate(headers, 1):
        path = folder / f"model-{number:05d}-of-{len(headers):05d}.safetensors"
        _write_zeros(path, header)
        files |= dict.fromkeys(header, path.name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    return folder


def _write_zeros(path, header):
    text = json.dumps({"__metadata__": {"format": "pt"}, **header}).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + max(entry["data_offsets"][1] for entry in header.values()))
