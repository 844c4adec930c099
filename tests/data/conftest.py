import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from tandem.config.data import DataConfig
from tandem.data import open_rows

CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages if m.role in ['system', 'user', 'assistant'] %}"
    "<turn>{{ m.role }}\n{{ m.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n{{ opening }}{% endif %}"
)


@pytest.fixture(scope="session")
def make_tokenizer():
    """Tokenizers without merges, which give a token for every byte."""
    from transformers import PreTrainedTokenizerFast

    def make(template=CHAT_TEMPLATE):
        pieces = ["<s>", "</s>", "<turn>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
        backend = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
        backend.add_special_tokens(["<s>", "</s>", "<turn>"])
        backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
        return PreTrainedTokenizerFast(
            tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template
        )

    return make


@pytest.fixture(scope="session")
def tokenizer(make_tokenizer):
    return make_tokenizer()


@pytest.fixture(scope="session")
def read():
    """Every row of a source, as a list."""

    def read(source, split="train", **config):
        rows = open_rows(source, DataConfig(**config), split)
        return [rows[index] for index in range(len(rows))]

    return read


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write
