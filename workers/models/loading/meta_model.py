"""A role's model on the meta device, which the driver uses to check, synchronise and save the real one."""

from collections import defaultdict

import torch

from conf.errors import ConfigError
from workers.models.loading.builder import VALUE_HEAD, ModelBuilder, named_weights


class MetaModel:
    """A model without weights, with the shapes of its tensors and the names of those that train."""

    def __init__(self, builder: ModelBuilder) -> None:
        self.builder = builder
        with torch.device("meta"):  # Otherwise each tensor would be allocated for a moment, even a 235B model's.
            self.model = builder.empty_model()
        weights = named_weights(self.model)
        self.shapes = {name: tuple(weight.shape) for name, weight in weights.items()}
        self.trained = [name for name, weight in weights.items() if weight.requires_grad]

    def check_weights(self) -> None:
        """Raises ConfigError if the files lack a tensor, which Transformers would fill with random values.

        It downloads the weights if need be, but reads only their headers, and a tied weight that is stored twice.
        """
        builder, path = self.builder, self.builder.config.path
        stored = builder.pretrained.weights.shapes
        wanted = {name: shape for name, shape in self.shapes.items() if not name.startswith(VALUE_HEAD)}
        if builder.adapters and builder.adapters.stored:
            path, stored = f"{path} with {builder.config.lora_adapter_path}", stored | builder.adapters.stored.shapes
        else:
            wanted = {name: shape for name, shape in wanted.items() if ".lora_" not in name}
        if absent := [name for name, shape in wanted.items() if stored.get(name) != shape]:
            raise ConfigError(
                f"{path} lacks {len(absent)} of the tensors that its config.json describes, such as {absent[0]} of "
                f"shape {list(wanted[absent[0]])}. Point {builder.key}.path at a whole checkpoint."
            )
        self._check_ties()

    def _check_ties(self) -> None:
        """Raises ConfigError if the config ties two tensors that the files store with different values."""
        stored, names_by_weight = self.builder.pretrained.weights, defaultdict(list)
        for name, weight in self.model.named_parameters(remove_duplicate=False):
            if name in stored.shapes:
                names_by_weight[id(weight)].append(name)
        for first, second in (names for names in names_by_weight.values() if len(names) == 2):
            if not torch.equal(stored.read(first), stored.read(second)):
                raise ConfigError(
                    f"{self.builder.config.path} ties {first} to {second}, but stores different values for them. "
                    "Set tie_word_embeddings to false in its config.json."
                )
