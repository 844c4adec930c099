"""Checks that another model can be the policy's teacher. It loads no weights."""

from typing import Any

from tandem.config.locations import check_model
from tandem.config.model import ModelConfig
from tandem.errors import InputError
from tandem.model import loading


def check_teacher(teacher: ModelConfig, tokenizer: Any, vocabulary: float) -> None:
    """Raise InputError unless each id that the policy can sample means the same token to the teacher."""
    check_model("teacher.name", teacher.name, teacher.revision)
    theirs = loading.load_tokenizer(teacher).get_vocab()
    size = loading.load_architecture(teacher).get_text_config().vocab_size
    fix = "Choose a teacher with the model's own tokenizer, such as a larger one of its family."
    for token, number in sorted(tokenizer.get_vocab().items(), key=lambda item: item[1]):
        if theirs.get(token) != number:
            found = f"the id {theirs[token]}" if token in theirs else "no id"
            raise InputError(f"teacher.name: the token {token!r} has {found} in {teacher.name}, not {number}. {fix}")
    if size < vocabulary:
        raise InputError(f"teacher.name: {teacher.name} has {size} embeddings, and the model {vocabulary}. {fix}")
