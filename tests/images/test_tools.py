"""Images from tools and MCP servers, and requests with images to the built-in server."""

import base64
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import transformers

from tandem.rollout.agents.chat_format import CALL, QUESTION, RESULT
from tandem.rollout.agents.messages import content_of
from tandem.servers.serve.messages import Generate, PromptImage, Rejection
from tandem.servers.serve.worker import ServerWorker
from tandem.system.images import decode_image
from tests.agents.scripts import Stage
from tests.agents.test_templates import format_of
from tests.images import families
from tests.images.families import PLACEHOLDER, file_bytes, picture
from tests.images.test_data import encoder_for


def snapshot():
    """Takes a photo."""
    return [{"type": "text", "text": "a photo\n"}, {"type": "image", "image": picture(1)}]


@pytest.mark.parametrize("kind", ["function", pytest.param("mcp", marks=pytest.mark.slow)])
def test_a_tool_shows_the_model_an_image_that_is_not_trained_on(tmp_path, monkeypatch, kind):
    model = families.qwen3_vl(tmp_path / "tiny")
    picture(1).save(tmp_path / "photo.png")
    server = f"mcp:{sys.executable} {Path(__file__).with_name('mcp_server.py')} {tmp_path / 'photo.png'}"
    stage = Stage(tmp_path, (model, transformers.AutoTokenizer.from_pretrained(model)), monkeypatch)
    sample, _ = stage.run(
        lambda context, _: "a cat" if "image_pad" in context else "snapshot()",
        tools=[server if kind == "mcp" else snapshot],
    )
    (row,) = sample.rows
    (image,) = row.images
    assert decode_image(image.file).tobytes() == picture(1).tobytes()
    assert row.ids[image.start : image.stop] == [PLACEHOLDER] * 6 and not any(row.sampled[image.start : image.stop])
    assert "tool\na photo\n<|vision_start|>" in stage.tokenizer.decode(row.ids) and sample.text == "a cat"


@pytest.mark.parametrize(
    ("ids", "start", "data"),
    [
        ([5, *[PLACEHOLDER] * 5, 5], 1, file_bytes(picture(1))),
        ([5, *[PLACEHOLDER] * 6, 5], 0, file_bytes(picture(1))),
        ([5, *[PLACEHOLDER] * 6], 1, file_bytes(picture(1))),
        ([5, *[PLACEHOLDER] * 6, 5], 1, b"/etc/hostname"),
    ],
    ids=["too few placeholders", "another place", "no text after it", "no image"],
)
def test_the_server_refuses_an_image_that_does_not_fit_its_tokens(tmp_path, ids, start, data):
    worker = SimpleNamespace(_processor=encoder_for(families.qwen3_vl(tmp_path)).processor)
    images = [PromptImage(start=start, length=6, data=base64.b64encode(data))]
    with pytest.raises(Rejection, match="images: "):
        ServerWorker._checked(worker, Generate(prompt_ids=ids, max_new_tokens=1, images=images))


def test_a_pil_image_anywhere_in_a_result_stays_an_image_and_data_stays_text():
    def kinds(result):
        content = content_of(result)
        return content if isinstance(content, str) else [part.get("text", part["type"]) for part in content]

    assert kinds({"screen": picture(0), "goal": "g"}) == ["image", "{'screen': 'image 1', 'goal': 'g'}"]
    assert kinds(["a", picture(0)]) == ["a", "image"]
    assert kinds(picture(0)) == kinds({"type": "image", "image": picture(0)}) == ["image"]
    for data in ([{"type": "image", "url": "cat.png"}], [{"type": "audio"}], {"type": "text", "text": "a"}, []):
        assert kinds(data) == str(data)


@pytest.mark.parametrize("name", ["gemma4", "qwen3_vl"])
def test_a_tools_image_is_shown_also_by_a_template_that_would_leave_it_out(name):
    chat_format = format_of(name)
    text = chat_format.render([QUESTION, CALL, RESULT | {"content": content_of(["qxresult", picture(0)])}], {})
    assert chat_format.has_own_tool_format and text.partition("qxresult")[2].count("<|image") == 1
