"""Helpers that several test files share."""

import tokenizers
import torch
import transformers


def relative_error(actual, expected):
    return float((actual.double() - expected.double()).norm() / expected.double().norm())


CHARACTERS = list("abcdefghijklmnopqrstuvwxyz0123456789 +-=?.,:\n<>/")
CHAT_TEMPLATE = (
    "{% for message in messages %}<s>{{ message.role }}:{{ message.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant:{% endif %}"
)
SMALL = {
    "hidden_size": 48,
    "intermediate_size": 72,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
}


def tiny_tokenizer():
    """A token for each character."""
    vocabulary = {token: index for index, token in enumerate(["<pad>", "<s>", "</s>", "<unk>", *CHARACTERS])}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], unk_token="<unk>"))
    backend.decoder = tokenizers.decoders.Fuse()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        pad_token="<pad>",
        bos_token="<s>",
        eos_token="</s>",
        unk_token="<unk>",
        chat_template=CHAT_TEMPLATE,
    )


def tiny_model(model_type="llama", seed=0, **options):
    """Random weights that are large enough for positions and attention to matter, with no norm or bias trivial."""
    settings = {"vocab_size": 4 + len(CHARACTERS), "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(model_type, **(SMALL | settings | options))
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.1)
    return model.eval()


def save_tiny_model(folder, model_type="llama", **options):
    tiny_model(model_type, **options).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder
