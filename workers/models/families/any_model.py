"""Describes and loads a model of any architecture that Transformers has, as a reward model may be."""

import copy
import functools
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.initialization import no_init_weights

from conf.errors import ConfigError
from workers.models.families.dims import DecoderDims
from workers.models.loading.settings_files import readable_folder

SCORE_HEAD = "score"  # Transformers' name for the head of a decoder's sequence classifier.


def load_tokenizer(path: str) -> Any:
    """Loads the tokenizer of a folder or a hub id."""
    source = readable_folder(Path(path)) if Path(path).is_dir() else path
    return transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False)


class AnyModel:
    """A pretrained model that need not be of a supported family."""

    def __init__(self, folder: Path, path: str, key: str) -> None:
        """Reads the config. Error messages name `path`, which is what the user set the config key `key` to."""
        self.folder, self.path = folder, path
        try:
            self.config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:  # Each config class validates its values with errors of its own.
            cause = str(error).strip().partition("\n")[0]
            raise ConfigError(
                f"Cannot read the config of {path}: {cause} Set {key} to a checkpoint of a model that Transformers has."
            ) from None
        self.architecture: str = (self.config.architectures or [self.config.model_type])[0]
        self.is_classifier = self.architecture.endswith("ForSequenceClassification")
        self.labels: int = self.config.num_labels
        self.has_vision = hasattr(self.config, "vision_config")
        self.has_own_code = any(name.startswith("AutoModel") for name in getattr(self.config, "auto_map", None) or ())
        quantization = getattr(self.config, "quantization_config", None)
        self.quantized_bits: int | None = quantization.get("bits", 8) if quantization else None

    @functools.cached_property
    def decoder(self) -> DecoderDims:
        """The dimensions that the memory estimate needs. One that the config lacks gets a usual value."""
        text = self.config.get_text_config()
        heads = getattr(text, "num_attention_heads", 1)
        return DecoderDims(
            layers=text.num_hidden_layers,
            hidden_size=text.hidden_size,
            heads=heads,
            kv_heads=getattr(text, "num_key_value_heads", None) or heads,
            head_dim=getattr(text, "head_dim", None) or text.hidden_size // heads,
            intermediate_size=getattr(text, "intermediate_size", None) or 4 * text.hidden_size,
            vocab_size=text.vocab_size,
            context_length=getattr(text, "max_position_embeddings", None) or 2**31,
            norm_eps=0,
            has_qk_norm=False,
            experts=None,
        )

    @functools.cached_property
    def body_parameters(self) -> int:
        """The number of parameters without any head."""
        with torch.device("meta"), no_init_weights():
            return transformers.AutoModel.from_config(copy.deepcopy(self.config)).num_parameters()

    @property
    def lm_head_parameters(self) -> int:
        is_tied = getattr(self.config, "tie_word_embeddings", False)
        return 0 if is_tied else self.decoder.vocab_size * self.decoder.hidden_size

    def head_shapes(self) -> dict[str, tuple[int, ...]]:
        """Returns the tensors that a head of one number must have, by name."""
        if not self._has_classifier_class:
            return {f"{SCORE_HEAD}.weight": (1, self.decoder.hidden_size)}
        with torch.device("meta"), no_init_weights():
            model = transformers.AutoModelForSequenceClassification.from_config(self._one_label_config())
        body = f"{model.base_model_prefix}."
        return {name: tuple(weight.shape) for name, weight in model.named_parameters() if not name.startswith(body)}

    def load_chat_tokenizer(self) -> Any:
        """Loads the tokenizer, and gives it the processor's chat template if it has none of its own."""
        try:
            tokenizer = load_tokenizer(str(self.folder))
            if self.has_vision and not tokenizer.chat_template:
                tokenizer.chat_template = transformers.AutoProcessor.from_pretrained(self.folder).chat_template
        except Exception as error:  # The `tokenizers` library raises plain exceptions.
            raise ConfigError(f"Cannot load the tokenizer of {self.path}: {error}") from None
        if not tokenizer.chat_template:
            raise ConfigError(
                f"{self.path} has no chat template, so it cannot be shown a chat. Save its tokenizer with the template "
                "that it was trained with into that folder."
            )
        return tokenizer

    def load_classifier(self, folder: Path, dtype: torch.dtype, head: dict[str, Tensor]) -> "Classifier":
        """Loads the weights in `folder` on the host. `head` has the stored tensors of the head, by name."""
        transformers.logging.disable_progress_bar()
        is_whole = self._has_classifier_class and f"{SCORE_HEAD}.bias" not in head  # Its classes would drop a bias.
        loader = transformers.AutoModelForSequenceClassification if is_whole else transformers.AutoModel
        model, report = loader.from_pretrained(
            folder,
            config=self._one_label_config(),
            dtype=dtype,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
        )
        if absent := sorted({*report["missing_keys"], *(entry[0] for entry in report["mismatched_keys"])}):
            raise ConfigError(
                f"{self.path} lacks {len(absent)} of the tensors that its config.json describes, such as {absent[0]}. "
                "Name a whole checkpoint."
            )
        score = None
        if not is_whole:
            score = nn.Linear(self.decoder.hidden_size, 1, bias=f"{SCORE_HEAD}.bias" in head, dtype=dtype)
            score.load_state_dict({name.removeprefix(f"{SCORE_HEAD}."): tensor for name, tensor in head.items()})
        return Classifier(model, score).eval()

    @property
    def _has_classifier_class(self) -> bool:
        return type(self.config) in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING

    def _one_label_config(self) -> Any:
        config = copy.deepcopy(self.config)
        config.num_labels = 1
        config.get_text_config().use_cache = False
        return config


class Classifier(nn.Module):
    """A Transformers sequence classifier, or a model without a head together with its `score` layer."""

    def __init__(self, model: Any, score: nn.Linear | None) -> None:
        super().__init__()
        self.model, self.score = model, score
        # A classifier finds a sequence's end by this token. Without one, it takes only one sequence at a time.
        self.padding_id: int | None = 0 if score else model.config.get_text_config().pad_token_id

    def forward(self, token_ids: Tensor, mask: Tensor) -> Tensor:
        """Maps token ids and their mask, both [sequences, longest] and padded on the right, to logits, [sequences]."""
        output = self.model(input_ids=token_ids, attention_mask=mask)
        if not self.score:
            return output.logits[:, 0]
        return self.score(output.last_hidden_state[torch.arange(len(mask)), mask.sum(dim=1) - 1])[:, 0]
