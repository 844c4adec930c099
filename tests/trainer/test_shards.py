import json
import os
import weakref

import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from tandem.trainer.shards import Shards


@given(st.lists(st.integers(0, 40), min_size=1, max_size=12), st.integers(1, 200))
def test_each_tensor_comes_once_and_few_are_held_at_a_time(sizes, max_bytes):
    like = {str(index): torch.empty(size, device="meta") for index, size in enumerate(sizes)}
    alive, seen = [], {}

    def made(name):
        tensor = torch.full(like[name].shape, float(name))
        alive.append(weakref.ref(tensor.untyped_storage()))
        return name, tensor

    for shard in Shards(like, max_bytes).fill(map(made, like)):
        size = sum(tensor.nbytes for tensor in shard.values())
        assert size <= max_bytes or len(shard) == 1
        assert sum(storage().nbytes() for storage in alive if storage() is not None) <= size + max_bytes * 2
        assert not seen.keys() & shard.keys()
        seen |= {name: tensor.tolist() for name, tensor in shard.items()}
    assert seen == {str(index): [index] * size for index, size in enumerate(sizes)}


def test_files_hold_views_and_shared_memory_and_follow_the_umask(tmp_path):
    whole = torch.arange(40.0).view(4, 10)
    tensors = {"a": whole[0], "same": whole[0], "large": whole.T, "b": whole[1], "count": torch.tensor(3)}
    before = os.umask(0o027)
    try:
        Shards(tensors, 128).save(tensors.items(), tmp_path)
    finally:
        os.umask(before)
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())
    assert index["metadata"]["total_size"] == 288
    assert all(torch.equal(load_file(tmp_path / index["weight_map"][name])[name], tensors[name]) for name in tensors)
    assert [file.stat().st_mode & 0o777 for file in tmp_path.iterdir()] == [0o640] * 3
