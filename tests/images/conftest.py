import inspect
import json

import pytest

from tests.images import families
from tests.support import count_of_a


def write_image_project(folder, family=families.qwen3_vl):
    """Rows with and without an image, of which two differ only in that. Returns the config's path."""
    family(folder / "tiny")
    (folder / "data").mkdir()
    rows = [{"prompt": "what is this?", "image": f"{n}.png"} for n in range(4)] + [{"prompt": "1 + 1?"}] * 2
    for n in range(4):
        families.picture(n, (48, 32 + 16 * (n // 2))).save(folder / f"data/{n}.png")
    (folder / "data/rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "rewards.py").write_text(
        inspect.getsource(count_of_a).replace('text.count("a")', "sum(map(ord, str(text))) % 7")
    )
    (folder / "config.toml").write_text(
        'model.name = "tiny"\n'
        'data = {train = "data/rows.jsonl", eval = "data/rows.jsonl"}\n'
        'rewards = [{function = "rewards.py:count_of_a"}]\n'
        "rollout = {prompts_per_step = 4, group_size = 3, max_new_tokens = 6}\n"
        "optimizer.lr = 1e-2\n"
        'run = {dir = "run", steps = 3}\n'
    )
    return folder / "config.toml"


@pytest.fixture
def image_project(tmp_path):
    return write_image_project(tmp_path)
