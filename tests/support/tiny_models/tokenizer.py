import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors


def byte_tokenizer(special, **named):
    """A token for each byte, and then the special ones. As Llama's and Gemma's do, it adds a `bos_token` itself."""
    vocabulary = {token: index for index, token in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()) + special)}
    backend = Tokenizer(models.BPE(vocabulary, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(special)
    if start := named.get("bos_token"):
        backend.post_processor = processors.TemplateProcessing(f"{start} $A", None, [(start, vocabulary[start])])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **named)
