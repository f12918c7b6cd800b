"""Checks that one model's token ids mean the same to another."""

from typing import Any

from conf.errors import ConfigError
from workers.models.families.any_model import load_tokenizer
from workers.models.loading.pretrained import PretrainedCheckpoint

_VOCABULARY_FILES = ("tokenizer.json", "vocab.json", "tokenizer.model")


def vocabulary_mismatch(reader: PretrainedCheckpoint, actor: PretrainedCheckpoint) -> str | None:
    """Returns why `reader` would misread the actor's token ids, or None if it would not.

    The actor may have added tokens at ids that the reader's tokenizer leaves free, as Qwen3 has over Qwen2.5.
    """
    if not any((reader.folder / name).exists() for name in _VOCABULARY_FILES):
        # A vision-language model has the actor's family and image token, which leaves little doubt.
        return None if reader.family.reads_images else "its folder has no tokenizer to compare with the actor's"
    tokenizer = _tokenizer(actor)
    known = {token_id: token for token, token_id in _tokenizer(reader).get_vocab().items()}
    added, embeddings = tokenizer.get_added_vocab(), reader.family.decoder.vocab_size
    for token, token_id in sorted(tokenizer.get_vocab().items(), key=lambda entry: entry[1]):
        if embeddings <= token_id < actor.family.decoder.vocab_size:
            return f"it embeds {embeddings} tokens, and the actor's {token!r} has the id {token_id}"
        if known.get(token_id, token if token in added else None) != token:
            meaning = repr(known[token_id]) if token_id in known else "unknown"
            return f"the id {token_id} is {token!r} to the actor's tokenizer, and {meaning} to its own"
    return None


def vocabulary_difference(teacher: PretrainedCheckpoint, student: PretrainedCheckpoint) -> str | None:
    """Returns the first id that the two tokenizers do not give the same token, in words, or None if there is none."""
    if not any((teacher.folder / name).exists() for name in _VOCABULARY_FILES):
        return "its folder has no tokenizer to compare with the student's"
    own, students = (
        {id_: token for token, id_ in _tokenizer(model).get_vocab().items()} for model in (teacher, student)
    )
    for token_id in sorted(own.keys() | students.keys()):
        if own.get(token_id) != students.get(token_id):
            first, second = (repr(known[token_id]) if token_id in known else "unknown" for known in (students, own))
            return f"the id {token_id} is {first} to the student's tokenizer, and {second} to its own"
    return None


def _tokenizer(model: PretrainedCheckpoint) -> Any:
    try:
        return load_tokenizer(str(model.folder))
    except Exception as error:  # The `tokenizers` library raises plain exceptions.
        raise ConfigError(f"Cannot load the tokenizer of {model.path}: {error}") from None
