"""Images in the forms in which people have them."""

import base64
import json

import datasets
import numpy as np
import PIL.Image
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tandem
from tandem.config.data import DataConfig
from tandem.config.model import ModelConfig
from tandem.data import Encoder, Prompts, open_rows
from tandem.errors import InputError
from tandem.model import loading
from tandem.model.processor import Processor
from tandem.plan.shape import read_shape
from tandem.system.images import decode_image, image_size, read_image
from tests.images import families
from tests.images.families import PLACEHOLDER, file_bytes, picture
from tests.support import save_tiny_model, tiny_tokenizer

PICTURE = picture(0)
PNG = file_bytes(PICTURE)
URL = "data:image/png;base64," + base64.b64encode(PNG).decode()
TEXT = {"type": "text", "text": "what is this?"}


def encoder_for(folder, **processor_args):
    config = ModelConfig(name=str(folder), processor_args=processor_args)
    processor = Processor(config, loading.load_architecture(config))
    return Encoder(loading.load_tokenizer(config), DataConfig(), processor=processor)


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return encoder_for(families.smolvlm(tmp_path_factory.mktemp("smolvlm")))


def prompts_of(source, encoder, limit=None, **settings):
    config = DataConfig(**settings)
    return Prompts(open_rows(source, config, "eval"), encoder, config, limit)


def said(*parts):
    return [{"role": "user", "content": list(parts)}]


def seen(prompt):
    return prompt.ids, [decode_image(image.file).tobytes() for image in prompt.images]


def test_every_form_and_source_gives_the_same_prompt(encoder, tmp_path):
    (tmp_path / "a [1].png").write_bytes(PNG)
    question, name = TEXT["text"], "a [1].png"
    in_files = [
        {"prompt": question, "image": name},
        {"prompt": question, "image": "no.png", " Images": [name]},
        {"prompt": [{"role": "user", "content": question}], "images": [{"path": name, "bytes": None}]},
        {"prompt": said({"type": "image"}, TEXT), "image": URL},
        {"prompt": said({"type": "image", "image": name}, TEXT)},
        {"prompt": said({"type": "image_url", "image_url": {"url": URL}}, TEXT)},
    ]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in in_files))
    (tmp_path / "rows.csv").write_text(f"prompt,images\n{question},{name}\n{question},['{name}']\n")
    typed = datasets.Dataset.from_dict({"prompt": [question], "images": [[PICTURE]]})
    typed.to_parquet(tmp_path / "rows.parquet")
    typed.save_to_disk(tmp_path / "saved")
    objects = [{"prompt": question, "image": image} for image in (PICTURE, PNG, tmp_path / name)]
    sources = [objects, typed, *(tmp_path / each for each in ("rows.jsonl", "rows.csv", "rows.parquet", "saved"))]

    first, *others = [prompt for source in sources for prompt in prompts_of(source, encoder)]
    assert len(others) == 13 and seen(first)[1] == [PICTURE.tobytes()] and PLACEHOLDER in first.ids
    assert all(seen(prompt) == seen(first) for prompt in others)
    assert isinstance(prompts_of(typed, encoder)[0].columns["images"][0], PIL.Image.Image)  # as rewards get it in TRL


def test_photos_look_as_they_do_on_a_screen():
    def shown(image, kind="PNG", **options):
        file = read_image(file_bytes(image, kind, **options))
        assert image_size(file) == decode_image(file).size
        return np.asarray(decode_image(file)).astype(int)

    exif = PIL.Image.Exif()
    exif[0x0112] = 6
    for kind, options in (("PNG", {}), ("WEBP", {"lossless": True}), ("TIFF", {})):
        assert (shown(PICTURE, kind, exif=exif, **options) == np.rot90(PICTURE, -1)).all()
    assert shown(PICTURE, "JPEG", exif=exif).shape == (48, 32, 3)
    assert (shown(PIL.Image.new("RGBA", (4, 4), (0, 0, 0, 0))) == 255).all()
    assert (shown(PIL.Image.new("P", (4, 4), 0), transparency=0) == 255).all()
    assert (shown(PIL.Image.new("L", (4, 4), 77)) == 77).all()
    assert (shown(PIL.Image.new("I", (4, 4), 77), "TIFF") == 77).all()
    assert (shown(PIL.Image.new("I;16", (4, 4), 77 * 257)) == 77).all()
    assert abs(shown(PIL.Image.new("CMYK", (8, 8), (255, 0, 0, 0)), "JPEG") - [0, 255, 255]).max() < 3


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"image": "gone.png"}, "no image file 'gone.png'"),
        ({"image": PNG[:200]}, "the image is damaged"),
        ({"image": b"<svg/>"}, "none of the formats"),
        ({"image": "http://127.0.0.1:9/a.png"}, "nothing is fetched from a URL"),
        ({"image": b"P6 9000 9000 255\n"}, "9000 x 9000 pixels"),
        ({"image": b"P6 90000 90000 255\n"}, "far more than"),
        ({"prompt": said({"type": "image"}, TEXT)}, "has no image"),
        ({"prompt": said({"type": "image"}, TEXT), "images": [PNG, PNG]}, "Make the two numbers equal"),
        ({"prompt": "<image> what?", "image": PNG}, "the model's mark for an image"),
        ({"prompt": "<image> what?"}, "1 of the model's placeholders"),
    ],
)
def test_a_mistake_is_named_with_its_row(encoder, row, message):
    with pytest.raises(InputError, match=f"row 2: .*{message}"):
        prompts_of([{"prompt": "a"}, {"prompt": "b"} | row], encoder)


def test_a_model_or_a_template_that_would_not_show_the_image_is_refused(encoder, tmp_path):
    rows = [{"prompt": "a", "image": PNG}]
    with pytest.raises(InputError, match=r"row 1: .*reads only text"):
        prompts_of(rows, encoder_for(save_tiny_model(tmp_path)))
    template = "{% for m in messages %}{% for part in m.content %}{{ part.text }}{% endfor %}{% endfor %}"
    blind = Encoder(
        encoder.tokenizer, DataConfig(chat_template_args={"chat_template": template}), None, encoder.processor
    )
    with pytest.raises(InputError, match="row 1: the chat template leaves out an image"):
        prompts_of(rows, blind)
    for_text = Encoder(tiny_tokenizer(), DataConfig(), None, encoder.processor)
    with pytest.raises(InputError, match="row 1: the chat template takes only text"):
        prompts_of(rows, for_text)


def test_processor_args_change_the_tokens_and_a_misspelt_one_is_refused(tmp_path):
    def placeholders(folder, **processor_args):
        return prompts_of([{"prompt": "a", "image": PNG}], encoder_for(folder, **processor_args))[0].ids.count(
            PLACEHOLDER
        )

    smol, qwen = families.smolvlm(tmp_path / "smol"), families.qwen3_vl(tmp_path / "qwen")
    assert [placeholders(smol), placeholders(smol, do_image_splitting=False, image_seq_len=3)] == [20, 3]
    assert [placeholders(qwen), placeholders(qwen, max_pixels=32 * 32)] == [6, 2]
    with pytest.raises(InputError, match=r"processor_args\.do_image_spliting: .*do_image_splitting"):
        placeholders(smol, do_image_spliting=False)


@given(st.integers(20, 140))
def test_truncation_keeps_every_image_whole_or_refuses(encoder, limit):
    image = {"type": "image", "image": PNG}
    rows = [said({"type": "text", "text": "a" * 20}, image, TEXT, image, TEXT)]
    whole = prompts_of(rows, encoder)[0]
    try:
        cut = prompts_of(rows, encoder, limit, overlong="truncate")[0]
    except InputError as error:
        assert "leave no room for its text" in str(error) and limit < sum(image.length for image in whole.images) + 22
        return
    assert len(cut.ids) == min(limit, len(whole.ids))
    spans = [[prompt.ids[image.start - 2 : image.stop + 1] for image in prompt.images] for prompt in (cut, whole)]
    assert spans[0] == spans[1] and cut.ids[-13:] == whole.ids[-13:]


def test_a_pil_image_is_encoded_once_and_its_chat_is_still_a_copy(encoder, monkeypatch):
    saved, save = [], PIL.Image.Image.save
    monkeypatch.setattr(PIL.Image.Image, "save", lambda *args, **options: saved.append(1) or save(*args, **options))
    prompts = prompts_of([{"prompt": said({"type": "image", "image": PICTURE}, TEXT)}], encoder)
    first = prompts[0]
    first.content[0]["content"].clear()
    assert prompts[0].tokens == first.tokens and len(saved) == 1


def test_a_plan_measures_prompts_with_the_processors_template(image_project, tmp_path):
    config = tandem.load_config(image_project)
    before = read_shape(config).prompt_tokens
    template = (tmp_path / "tiny/chat_template.jinja").read_text()
    (tmp_path / "tiny/chat_template.json").write_text(json.dumps({"chat_template": "<pad>" * 7 + template}))
    assert read_shape(config).prompt_tokens == before + 7
