"""Describes the sizes that a plan assumed for a model whose config is out of reach."""

from collections.abc import Iterator

from workers.models.families import Family


def describe_sizes(family: Family) -> Iterator[str]:
    """Yields a line for each part of the model, with every size that the rules and the estimate use."""
    decoder, vision = family.decoder, family.vision
    yield (
        f"Decoder: {decoder.layers} layers of width {decoder.hidden_size}, a vocabulary of {decoder.vocab_size} with "
        f"{'a tied' if family.ties_embeddings else 'an untied'} head, a context of {decoder.context_length}."
    )
    yield (
        f"Attention: {len(decoder.attention_layers)} layers, {decoder.heads} heads and {decoder.kv_heads} key heads "
        f"of {decoder.head_dim}."
    )
    if net := decoder.delta_net:
        yield (
            f"Delta nets: {len(net.layers)} layers, {net.key_heads} key heads of {net.key_dim}, {net.value_heads} "
            f"value heads of {net.value_dim}, a convolution over {net.kernel_size} tokens."
        )
    if experts := decoder.experts:
        shared = f", and a shared one of width {experts.shared_size}" * bool(experts.shared_size)
        yield f"Experts: {experts.count} of width {experts.intermediate_size}, {experts.per_token} a token{shared}."
    else:
        yield f"MLP: width {decoder.intermediate_size}."
    if family.reads_images:
        yield (
            f"Tower: {vision.layers} blocks of width {vision.hidden_size}, {vision.heads} heads, MLP width "
            f"{vision.intermediate_size}, patches of {vision.patch_size} pixels, {family.merge_size**2} to a token."
        )
