"""What a run chooses and says when it starts on a GPU."""

import contextlib
import json
import logging

import pytest
import torch
import transformers

import tandem
from tandem.config.model import ModelConfig
from tandem.model.loading import prepare
from tandem.model.selfcheck import choose_backend
from tandem.rewards.model import RewardModel
from tests.pretended import run
from tests.pretended.cuda import Graph, pretend
from tests.pretended.device import Gpu
from tests.support import SMALL, tiny_model, tiny_tokenizer

pytestmark = pytest.mark.slow

BRIEF = {"rollout": {"prompts_per_step": 1, "group_size": 2, "max_new_tokens": 2}, "run.steps": 1}


def backends_and_notices(capability, choices):
    pretend(Gpu(16, capability))
    notices = []
    handler = logging.Handler()
    handler.emit = lambda record: notices.append(record.getMessage())
    logging.getLogger("tandem").addHandler(handler)
    model = prepare(tiny_model(num_hidden_layers=1))
    backends = [choose_backend(model, ModelConfig(name="tiny", **choice)) for choice in choices]
    return [(backend.kernels.__name__.rpartition(".")[2], backend.dtype) for backend in backends], notices


def test_a_gpu_from_before_ampere_gets_what_is_fast_on_it_and_is_told():
    backends, notices = run.in_a_fork(backends_and_notices, (7, 5), [{}, {"dtype": "bfloat16"}, {"kernels": "exact"}])
    assert backends == [("stock", torch.float32), ("stock", torch.bfloat16), ("gpu", torch.float32)]
    assert "compute capability 7.5" in notices[0] and "runs in float32 on stock operations" in notices[0]
    assert ["will be slow" in notice for notice in notices] == [False, True, True]
    assert run.in_a_fork(backends_and_notices, (8, 0), [{}]) == ([("gpu", torch.bfloat16)], [])


def test_the_micro_batch_follows_the_gpus_memory_and_a_resumed_run_keeps_it(tmp_path):
    def tokens(memory_gb, overrides=()):
        file = run.write_config(tmp_path, "qwen3-0.6b", BRIEF | dict(overrides), num_hidden_layers=1)
        return run.in_a_fork(run.train, file, Gpu(memory_gb)).config.trainer.micro_batch_tokens

    small = tokens(7)
    assert small < tokens(80, {"run.dir": str(tmp_path / "other")}) == 16384
    record = json.loads((tmp_path / "run/run.json").read_text())
    assert record["config"]["trainer"]["micro_batch_tokens"] == small
    assert tandem.load_config(tmp_path / "config.toml").trainer.micro_batch_tokens == "auto"
    assert tokens(80) == small


def train_with_failing_captures(file):
    def capturing(*_):
        raise RuntimeError("CUDA error: operation failed due to a previous error during capture")

    Graph.capturing = contextlib.contextmanager(lambda *_: (yield capturing()))
    return run.train(file, Gpu())


def test_a_run_goes_on_without_graphs_if_a_capture_fails_or_they_are_off(tmp_path):
    file = run.write_config(tmp_path, "qwen3-0.6b", BRIEF | {"rollout.max_new_tokens": 4}, num_hidden_layers=1)
    failed = run.in_a_fork(train_with_failing_captures, file)
    overrides = BRIEF | {"rollout.max_new_tokens": 4, "generator.cuda_graphs": False}
    for report in (failed, run.count("qwen3-0.6b", overrides, num_hidden_layers=1)):
        assert report.config.model.kernels == "exact" and report.metrics and "graph" not in report.sections


def batches_of_a_reward_model(texts, dtype):
    pretend(Gpu())
    config = transformers.LlamaConfig(vocab_size=64, num_labels=1, **SMALL)
    module = transformers.LlamaForSequenceClassification(config).cuda()
    seen = []
    module.score.register_forward_hook(lambda _, __, output: seen.append((*output.shape[:2], output.dtype)))
    reward = RewardModel("rewards.0", module, tiny_tokenizer(), {})
    reward.compute_like(ModelConfig(name="policy", dtype=dtype))
    reward._prepare()
    assert len(reward._score([""] * len(texts), texts)) == len(texts)
    return seen


def test_a_reward_model_scores_batches_in_the_compute_type():
    texts = ["a" * 100] * 40 + ["b" * 300]
    found = run.in_a_fork(batches_of_a_reward_model, texts, "auto")
    assert found == [(32, 128, torch.bfloat16), (32, 128, torch.bfloat16), (10, 384, torch.bfloat16)]
    assert run.in_a_fork(batches_of_a_reward_model, texts[-1:], "float32") == [(10, 384, torch.float32)]
