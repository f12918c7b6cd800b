"""Checks the arguments that a Transformers model passes to our attention functions."""

from typing import Any

# Transformers passes these down from the model's forward, and they do not change what attention computes. The layout
# knows the sequences' bounds, which flash attention would otherwise derive from `position_ids`.
_HARMLESS = {
    "cache_position",
    "num_items_in_batch",
    "output_hidden_states",
    "output_router_logits",
    "position_ids",
    "return_dict",
    "use_cache",
}
# With these values, an argument asks for nothing. None does so for every argument.
_NEUTRAL = {"dropout": 0.0, "output_attentions": False}


def check_arguments(module: Any, is_causal: bool, arguments: dict[str, Any]) -> None:
    """Raises NotImplementedError if the model asks for anything but plain attention, which is causal or not as given.

    An ignored `sliding_window` or `softcap` would give wrong numbers without an error, in the trainer and the native
    engine alike. So an unknown argument is refused too.
    """
    if arguments.get("is_causal") is None:  # As in Transformers' own attention functions, the module then decides.
        arguments = arguments | {"is_causal": getattr(module, "is_causal", None)}
    neutral = _NEUTRAL | {"is_causal": is_causal}
    for name, value in arguments.items():
        is_scalar = isinstance(value, int | float)
        if value is None or name in _HARMLESS or (is_scalar and value == neutral.get(name)):
            continue
        raise NotImplementedError(
            f"{type(module).__name__} asks for attention with {f'{name}={value}' if is_scalar else name}, which "
            "LookOnce's attention does not implement. Ignoring it would give wrong results."
        )
