"""Whole runs with images."""

import base64
import copy
import json
import shutil

import PIL.Image
import pytest
import safetensors.torch
import transformers

import tandem
from tandem.cli import main
from tandem.errors import InputError
from tandem.rewards.batch import copy_data
from tandem.system.images import decode_image
from tests.images import families
from tests.images.conftest import write_image_project
from tests.images.families import PLACEHOLDER, picture
from tests.model.checkpoints import edit_json
from tests.support import relative_error, rollouts, slow, steps, train, weights
from tests.trl.cases import SMALL_RUN, spread


class Stop(tandem.Callback):
    def on_step(self, state, metrics, groups):
        if state.step == 2:
            raise RuntimeError("stopped")


def gaps(result):
    return {line["logprob_gap/max"] for line in steps(result)} - {None}


def moved_towers(project, result):
    before, after = (
        safetensors.torch.load_file(each / "model.safetensors") for each in (project.parent / "tiny", result.model_dir)
    )
    return {
        not after[name].equal(before[name].float()) for name in before if "visual" in name and before[name].ndim == 2
    }


@pytest.mark.parametrize("settings", [{}, slow({"model__train_vision": True})])
def test_a_run_under_lag_resumes_and_repeats_to_the_same_bytes(image_project, tmp_path, settings):
    settings = settings | {"rollout__max_lag": 1, "algorithm__beta": 0.1, "run__checkpoint_every": 1}
    whole = train(image_project, "whole", run__threads=1, **settings)
    assert gaps(whole) == {0.0} and steps(whole)[0]["kl"] == 0.0 and steps(whole)[2]["kl"] > 0
    assert moved_towers(image_project, whole) == {"model__train_vision" in settings}
    with pytest.raises(RuntimeError, match="stopped"):
        train(image_project, python={"callbacks": [Stop()]}, run__threads=3, generator__cache_gb=1e-4, **settings)

    original = (tmp_path / "data/3.png").read_bytes()
    picture(9, (48, 48)).save(tmp_path / "data/3.png")
    with pytest.raises(InputError, match=r"data\.train: its contents have changed"):
        train(image_project, **settings)
    (tmp_path / "data/3.png").write_bytes(original)
    assert weights(train(image_project, **settings)) == weights(whole)

    shutil.rmtree(tmp_path / "data")
    shutil.rmtree(tmp_path / "whole/checkpoints")
    assert not main(["export", str(tmp_path / "whole"), str(tmp_path / "out"), "--step", "3"])
    assert (tmp_path / "out/model.safetensors").read_bytes() == weights(whole)
    assert (tmp_path / "out/preprocessor_config.json").exists()


@pytest.mark.slow
@pytest.mark.parametrize("train_vision", [False, True])
def test_a_server_gives_the_same_bytes(image_project, train_vision):
    here = train(image_project, "here", model__train_vision=train_vision)
    served = train(image_project, model__train_vision=train_vision, generator__placement="separate")
    assert gaps(served) == {0.0} and weights(served) == weights(here)


@pytest.mark.slow
@pytest.mark.parametrize("axis", ["replicas", "shard", "sequence", "tensor"])
def test_ranks_train_the_tower_as_one_process_does(tmp_path, axis):
    project = write_image_project(tmp_path, families.gemma3 if axis == "sequence" else families.qwen2_5_vl)
    if axis == "tensor":
        families.qwen2_5_vl(tmp_path / "tiny", num_key_value_heads=2)
    settings = {"model__train_vision": True, "run__steps": 2, "algorithm__beta": 0.1, "optimizer__eps": 1e-3}
    alone, divided = (
        train(project, "alone", **settings),
        train(project, **settings, **{f"trainer__parallel__{axis}": 2}),
    )
    assert axis == "tensor" or gaps(divided) == {0.0}
    start, one, two = (
        safetensors.torch.load_file(each / "model.safetensors")
        for each in (tmp_path / "tiny", alone.model_dir, divided.model_dir)
    )
    for name in (name for name in one if "vis" in name and one[name].ndim == 2):
        assert relative_error(two[name] - start[name], one[name] - start[name]) < 1e-2, name


@pytest.mark.slow
@pytest.mark.parametrize("train_vision", [False, True])
def test_adapters_reach_the_tower_only_if_it_is_trained(image_project, train_vision):
    result = train(image_project, lora={"rank": 2}, model__train_vision=train_vision, algorithm__beta=0.1)
    adapter = safetensors.torch.load_file(result.run_dir / "adapter/adapter_model.safetensors")
    assert (
        any(weight.any() for name, weight in adapter.items() if "visual" in name and "lora_B" in name) == train_vision
    )
    assert gaps(result) == {0.0} and steps(result)[0]["kl"] == 0.0 and steps(result)[1]["kl"] > 0
    assert (result.run_dir / "adapter/preprocessor_config.json").exists()


@pytest.mark.slow
def test_a_teacher_reads_the_image_and_its_hint(image_project):
    rows = [{"prompt": [{"role": "user", "content": "what?"}], "image": picture(0), "hint": hint} for hint in ("", "a")]
    teacher = {"name": str(image_project.parent / "tiny"), "hint_column": "hint"}
    result = train(
        image_project, python={"dataset": rows}, teacher=teacher, run__steps=1, data__eval=None, data__shuffle=False
    )
    plain, hinted = (
        [line["teacher_logprobs"] == line["logprobs"] for line in rollouts(result, 1) if line["group"] == n]
        for n in (0, 1)
    )
    assert all(plain) and not any(hinted)


def test_the_saved_processor_is_the_one_that_was_trained_with(tmp_path, capsys):
    project = write_image_project(tmp_path, families.smolvlm)
    result = train(project, model__processor_args={"do_image_splitting": False}, run__steps=1)
    line = next(line for line in rollouts(result, 1) if "images" in line)
    processor = transformers.AutoProcessor.from_pretrained(result.model_dir)
    image = PIL.Image.open(result.run_dir / "rollouts/images" / line["images"][0]["file"])
    chat = [{"role": "user", "content": [{"type": "image", "image": image}, {"type": "text", "text": line["prompt"]}]}]
    assert processor.apply_chat_template(chat, add_generation_prompt=True, tokenize=True)[0] == line["prompt_ids"]
    assert line["prompt_ids"].count(PLACEHOLDER) == 4

    capsys.readouterr()
    answers = set()
    for name in ("0.png", "1.png"):
        assert not main(["generate", str(project), "--prompt", "what?", "--image", str(tmp_path / "data" / name)])
        answers.add(capsys.readouterr().out)
    assert len(answers) == 2
    assert not main(["check", str(project)])


def test_what_cannot_show_images_is_refused_before_the_run(image_project):
    with pytest.raises(InputError, match=r"row 1|line 1.*sends none to vllm"):
        train(image_project, generator={"engine": "vllm", "urls": ["http://127.0.0.1:9"]})
    with pytest.raises(InputError, match=r"train_vision: .* the run has no images"):
        train(image_project, python={"dataset": ["a"]}, data__eval=None, model__train_vision=True)


class Viewer:
    """Shows another image after each reply."""

    def reset(self, seed, options):
        return picture(5), {}

    def step(self, action):
        parts = [{"type": "text", "text": "now:\n"}, {"type": "image", "image": picture(len(action), (32, 32))}]
        return parts, sum(map(ord, action)) % 5, False, False, {}


async def over_http(episode):
    import openai

    client = openai.AsyncOpenAI(base_url=episode.base_url, api_key=episode.api_key)
    messages = episode.messages
    for turn in range(2):
        reply = (
            (await client.chat.completions.create(model="policy", messages=messages, max_tokens=4)).choices[0].message
        )
        url = "data:image/png;base64," + base64.b64encode(families.file_bytes(picture(turn, (32, 32)))).decode()
        messages = [
            *messages,
            reply.model_dump(),
            {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]},
        ]
    with pytest.raises(openai.BadRequestError, match="is not an image"):
        local = [{"type": "image_url", "image_url": {"url": episode.row["whole_path"]}}]
        await client.chat.completions.create(model="policy", messages=[{"role": "user", "content": local}])
    return sum(map(ord, reply.content)) % 5


class Check(tandem.Callback):
    """Compares each episode's tokens with what the processor makes of its whole chat."""

    def __init__(self, folder):
        self.processor = transformers.AutoProcessor.from_pretrained(folder)
        self.images = []

    def on_step(self, state, metrics, groups):
        for sample in (sample for group in groups for sample in group.samples):
            assert not sample.failure
            (row,) = sample.rows
            chat = copy_data([*sample.prompt.content, *sample.messages[:-1]])
            ids = self.processor.apply_chat_template(chat, add_generation_prompt=True, tokenize=True)[0]
            tail = len(sample.turns[-1].context) - row.images[-1].start - len(row.prompt) + 3
            assert ids[-tail:] == sample.turns[-1].context.ids[-tail:] and ids.count(
                PLACEHOLDER
            ) == row.whole.ids.count(PLACEHOLDER)
            self.images.append([decode_image(image.file).size for image in row.whole.images])


@pytest.mark.parametrize("kind", ["environment", slow("endpoint")])
def test_episodes_get_images_between_their_turns(tmp_path, kind):
    project = write_image_project(tmp_path, families.gemma3)
    check = Check(tmp_path / "tiny")
    rows = [{"prompt": "look", "image": picture(0, (40, 40)), "whole_path": str(tmp_path / "data/0.png")}]
    python = {"dataset": rows, "callbacks": [check], "agent": over_http if kind == "endpoint" else None}
    environment = {"rollout__environment": f"{__file__}:Viewer"} if kind == "environment" else {}
    settings = {
        "rollout__max_turns": 3,
        "rollout__max_new_tokens": 200,
        "rollout__stop": list("abcdefg"),
        "rollout__max_lag": 1,
    }
    result = train(project, python=python, rewards=[], data__eval=None, run__steps=2, **settings, **environment)
    assert gaps(result) == {0.0} and steps(result)[0]["grad_norm"] > 0
    first = [(40, 40), (48, 32)] if kind == "environment" else [(40, 40)]
    assert all(sizes[: len(first) + 1] == [*first, (32, 32)] for sizes in check.images)
    assert not main(["replay", str(result.run_dir), "--step", "2"])


def test_a_text_model_that_is_given_an_image_ends_the_run(project):
    with pytest.raises(InputError, match="reads only text"):
        train(project, rewards=[], rollout__environment=f"{__file__}:Viewer")


@pytest.mark.slow
def test_only_a_run_with_images_takes_the_processors_template_and_notices_its_change(image_project, tmp_path):
    template = (tmp_path / "tiny/chat_template.jinja").read_text()
    (tmp_path / "tiny/chat_template.json").write_text(json.dumps({"chat_template": "<pad>" + template}))
    text = train(image_project, "text", python={"dataset": ["a"]}, data__eval=None, run__steps=1)
    images = train(image_project, run__steps=1)
    assert [rollouts(each, 1)[0]["prompt_ids"][0] for each in (text, images)] == [1, 0]
    edit_json(tmp_path / "tiny/preprocessor_config.json", size={"shortest_edge": 64**2, "longest_edge": 96**2})
    with pytest.raises(InputError, match="the image processor"):
        train(image_project, run__steps=2)


@pytest.mark.slow
def test_a_trainer_leaves_it_to_the_script_what_is_frozen(image_project, tmp_path):
    rows = [{"prompt": [{"role": "user", "content": "what?"}], "image": picture(n)} for n in range(2)]
    args = tandem.GRPOConfig(tmp_path / "out", **SMALL_RUN, weight_decay=0.1)
    trainer = tandem.GRPOTrainer(str(tmp_path / "tiny"), spread, args, [{"prompt": "a"}] * 2, rows)
    tower = trainer.model.model.visual
    before = copy.deepcopy(tower)
    trainer.train()
    trainer.evaluate()
    assert all(weight.requires_grad for weight in tower.parameters())
    tower.blocks.requires_grad_(False)
    trainer.train_dataset = rows
    trainer.train()
    assert tower.blocks[0].attn.qkv.weight.equal(before.blocks[0].attn.qkv.weight)
    assert not tower.merger.linear_fc1.weight.equal(before.merger.linear_fc1.weight)
