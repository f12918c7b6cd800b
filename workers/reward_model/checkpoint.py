"""Opens a reward model's folder, and checks that a scalar-head model has a trained head."""

import functools
import hashlib
import os
from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor

from conf.errors import ConfigError
from conf.paths import cache_dir, create_once
from conf.reward_model_schema import KEY
from conf.text_files import read_text
from workers.models.families.any_model import SCORE_HEAD, AnyModel
from workers.models.loading.pretrained import ModelFolder
from workers.models.loading.settings_files import read_settings, readable_folder, write_settings

PATH_KEY = f"{KEY}.model_path"
_AS_JUDGE = "To use a chat model as a judge, set reward.functions=[judge], or give a reward function that calls it."


class RewardCheckpoint(ModelFolder):
    """A reward model's folder. Opening it reads only the config."""

    def __init__(self, path: str) -> None:
        super().__init__(path, PATH_KEY)
        self.model = AnyModel(readable_folder(self.folder), path, PATH_KEY)

    @property
    def is_local(self) -> bool:
        return os.path.isdir(self.path)

    def check_scalar_config(self) -> None:
        """Raises ConfigError if the config alone shows that the model cannot give one number for a chat."""
        model = self.model
        if model.is_classifier and model.labels != 1:
            raise ConfigError(f"{self.path} has {model.labels} labels, and a reward is one number. Change {PATH_KEY}.")
        if model.has_own_code or model.quantized_bits:
            problem = "needs code of its own, which is never run" if model.has_own_code else "is quantised"
            raise ConfigError(f"{self.path} {problem}. Set {PATH_KEY} to a plain ...ForSequenceClassification model.")
        # The tensors decide, but a chat model is not worth downloading only to be refused.
        if not self.is_local and model.architecture.endswith("ForCausalLM") and model.labels != 1:
            raise ConfigError(f"{self.path} is a {model.architecture}, which has no scalar head. {_AS_JUDGE}")

    @functools.cached_property
    def head(self) -> dict[str, Tensor]:
        """The scalar head's tensors, by name. It raises ConfigError where Transformers would make up a random head."""
        shapes = self.model.head_shapes()
        head = self.read_tensors({*shapes, f"{SCORE_HEAD}.bias"})
        for name, shape in shapes.items():
            if name not in head:
                raise ConfigError(
                    f"{self.path} has no trained scalar head: its files lack {name}. Set {PATH_KEY} to a reward model. "
                    + _AS_JUDGE
                )
            if head[name].shape != shape:
                raise ConfigError(
                    f"{self.path} has a {name} of shape {list(head[name].shape)}, and a head of one number has "
                    f"{list(shape)}. Change {PATH_KEY}."
                )
            if not head[name].isfinite().all() or (name.endswith("weight") and not head[name].any()):
                raise ConfigError(
                    f"{self.path} has no trained scalar head: {name} is all zeros or is not finite. Change {PATH_KEY}."
                )
        return head

    def whole_folder(self) -> Path:
        """Downloads the weights if need be, and returns a folder that Transformers and the engines can load.

        If an editor has saved a settings file in another form, that is a cached folder of clean copies and of links.
        """
        files = {file.name: file.resolve() for file in (*self.weight_files, *self.folder.glob("*.model"))}
        settings = read_settings(self.folder)
        if (index := self.folder / "model.safetensors.index.json").exists():
            settings[index.name] = read_text(index).encode()
        if all((self.folder / name).read_bytes() == content for name, content in settings.items()):
            return self.folder

        def fill(folder: Path) -> None:
            write_settings(settings, folder)
            for name, file in files.items():
                (folder / name).symlink_to(file)

        copy = cache_dir() / "reward-models-v1" / hashlib.sha256(repr((settings, files)).encode()).hexdigest()[:32]
        create_once(copy, fill)
        return copy

    def read_tensors(self, names: set[str]) -> dict[str, Tensor]:
        """Opens every weight file, after downloading it if need be, and returns those of the tensors that exist."""
        tensors: dict[str, Tensor] = {}
        try:
            for file in self.weight_files:
                with safe_open(file, "pt") as opened:
                    tensors |= {name: opened.get_tensor(name) for name in names.intersection(opened.offset_keys())}
        except (OSError, SafetensorError) as error:
            raise self.unreadable_weights(error) from None
        return tensors
