"""A role's model without its weights: what the driver needs in order to check, synchronise and save it."""

from collections import defaultdict

import torch

from conf.errors import Refusal
from workers.models.source import VALUE_HEAD, ModelSource, named_weights


class ModelOutline:
    def __init__(self, source: ModelSource) -> None:
        self.source = source
        with torch.device("meta"):  # Or a laptop would have to reserve each tensor of a 235B model for a moment.
            self.model = source.empty_model()
        weights = named_weights(self.model)
        self.shapes = {name: tuple(weight.shape) for name, weight in weights.items()}
        self.trained = [name for name, weight in weights.items() if weight.requires_grad]

    def check_weights(self) -> None:
        """Downloads the weights, and reads little of them. Transformers would fill a missing one with noise."""
        source, path = self.source, self.source.config.path
        stored = source.checkpoint.weights.shapes
        wanted = {name: shape for name, shape in self.shapes.items() if not name.startswith(VALUE_HEAD)}
        if source.adapters and source.adapters.stored:
            path, stored = f"{path} with {source.config.lora_adapter_path}", stored | source.adapters.stored.shapes
        else:
            wanted = {name: shape for name, shape in wanted.items() if ".lora_" not in name}
        if absent := [name for name, shape in wanted.items() if stored.get(name) != shape]:
            raise Refusal(
                f"{path} lacks {len(absent)} of the tensors that its config.json describes, such as {absent[0]} of "
                f"shape {list(wanted[absent[0]])}. Point {source.key}.path at a whole checkpoint."
            )
        self._check_ties()

    def _check_ties(self) -> None:
        stored, names_of = self.source.checkpoint.weights, defaultdict(list)
        for name, weight in self.model.named_parameters(remove_duplicate=False):
            if name in stored.shapes:
                names_of[id(weight)].append(name)
        for first, second in (names for names in names_of.values() if len(names) == 2):
            if not torch.equal(stored.read(first, slice(64)), stored.read(second, slice(64))):
                raise Refusal(
                    f"{self.source.config.path} ties {first} to {second}, but stores different values for them. "
                    "Set tie_word_embeddings to false in its config.json."
                )
