"""Writes a checkpoint's actor as a Hugging Face folder, on CPU, holding one output file's tensors at a time."""

import json
import math
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from conf.errors import ConfigError
from conf.text_files import read_json
from trainer.checkpoints.integrity import CHECKSUMS, check_files, read_checksums, write_checksums
from trainer.checkpoints.store import HF_CONFIG_FOLDER, UNUSED_WEIGHTS, Checkpoint, rename_durably, staging_path
from workers.buckets import buckets
from workers.checksums import checksum
from workers.device import dtype_named
from workers.models.families.own import load_own_family
from workers.models.loading.pretrained import PretrainedCheckpoint
from workers.models.loading.safetensors_reader import ADAPTER_FILE, ADAPTER_PREFIX, adapter_names, merge_adapter
from workers.models.loading.settings_files import read_settings, write_settings
from workers.models.split_experts import split_experts
from workers.training import dcp

FILE_BYTES = 2**30

Reader = Callable[[Sequence[str]], dict[str, Tensor]]


def export(saved: Checkpoint, out: Path, dtype_name: str, base: str | None = None, family: str | None = None) -> None:
    """Writes the checkpoint's actor to `out` as a Hugging Face model. `out` appears only once it is complete.

    A LoRA adapter is merged into the weights, and is also saved in `adapter/`. `base` is the path of that run's
    pretrained model, and `family` the import path of its own family, if they have moved.
    """
    dtype, actor = dtype_named(dtype_name), saved.description["models"]["actor"]
    shapes = dcp.weight_shapes(saved.folder / "actor")

    def read_saved(names: Sequence[str], dtype: torch.dtype = dtype) -> dict[str, Tensor]:
        tensors = {name: torch.empty(shapes[name], dtype=dtype) for name in names}
        dcp.load({dcp.WEIGHTS + name: tensor for name, tensor in tensors.items()}, saved.folder / "actor")
        return tensors

    staging = staging_path(out.parent)
    try:
        shutil.copytree(saved.folder / HF_CONFIG_FOLDER, staging)
        write_settings(read_settings(saved.folder / HF_CONFIG_FOLDER), staging)
        _set_config_dtype(staging / "config.json", dtype)
        _suit_transformers_4(staging / "tokenizer_config.json")
        if actor["lora_scales"]:
            pretrained, adapter = _open_base(actor, base, family), read_saved(list(shapes), torch.float32)
            save_tensors(
                {ADAPTER_PREFIX + name: tensor for name, tensor in adapter.items()}, staging / "adapter" / ADAPTER_FILE
            )
            read = _merged_reader(pretrained, adapter, actor["lora_scales"], dtype)
            whole_shapes, unused = pretrained.weights.shapes, pretrained.weights.read_unused()
        else:
            read, whole_shapes = read_saved, shapes
            unused = load_file(saved.folder / UNUSED_WEIGHTS) if (saved.folder / UNUSED_WEIGHTS).exists() else {}
        written = _write_weights(read, whole_shapes, unused, saved.description["export"], dtype, staging)
        for file in staging.rglob("*.safetensors"):  # The library makes them readable by their owner only.
            shutil.copymode(staging / "config.json", file)
        write_checksums(staging, written)
        rename_durably(staging, out)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def check_export(folder: Path, family: str | None = None) -> None:
    """Raises ConfigError if an exported model is damaged. Without checksums, it finds missing and cut files only."""
    if (folder / CHECKSUMS).exists():
        check_files(read_checksums(folder))
    else:
        model = PretrainedCheckpoint(str(folder), family=family)
        model.load_processor(None, None)
        model.weights  # noqa: B018 (opening the files checks their sizes)


def _open_base(actor: dict[str, Any], path: str | None, family: str | None) -> PretrainedCheckpoint:
    """Opens the pretrained model of a LoRA run, and checks that it is the one that the adapter was trained on."""
    if family := family or actor.get("family"):  # Earlier releases did not write the entry.
        load_own_family(family, key="--family")
    base = PretrainedCheckpoint(path or actor["path"], "--base", family)
    if not base.has_files(actor["fingerprints"]):
        raise ConfigError(f"{base.path} is not the model that the adapter was trained on. Point --base at that one.")
    return base


def _merged_reader(
    base: PretrainedCheckpoint, adapter: dict[str, Tensor], scales: dict[str, float], dtype: torch.dtype
) -> Reader:
    """Returns a reader of the pretrained weights with the LoRA adapter merged in."""

    def merged(name: str) -> Tensor:
        layer, weight = name.removesuffix(".weight"), base.weights.read(name)
        if layer in scales:
            down, up = (adapter[half] for half in adapter_names(layer))
            weight = merge_adapter(weight, down, up, scales[layer])
        return weight.to(dtype)

    return lambda names: {name: merged(name) for name in names}


def _write_weights(
    read: Reader,
    shapes: dict[str, tuple[int, ...]],
    unused: dict[str, Tensor],
    export_info: dict[str, Any],
    dtype: torch.dtype,
    folder: Path,
) -> dict[Path, str]:
    """Writes the weights as safetensors files of about `FILE_BYTES`, with an index if there are several.

    `export_info` gives each weight's name in the files, and says which weights are stored transposed, and which
    expert by expert. The `unused` tensors follow as they are. It returns the checksums of the weights' files.
    """
    stored_as, transposed = export_info["stored_as"], export_info["transposed"]
    sizes = {name: math.prod(shapes[name]) * dtype.itemsize for name in stored_as}
    sizes |= {name: tensor.nbytes for name, tensor in unused.items()}
    files = list(buckets(sizes, FILE_BYTES))
    weight_map: dict[str, str] = {}
    written = {}
    for number, names in enumerate(files, 1):
        file = f"model-{number:05}-of-{len(files):05}.safetensors" if len(files) > 1 else "model.safetensors"
        tensors, trained = {name: unused[name] for name in names if name in unused}, [*filter(stored_as.get, names)]
        for name, tensor in read(trained).items() if trained else ():
            if name in export_info.get("split", ()):  # Earlier releases did not write the entry.
                tensors |= split_experts(stored_as[name], tensor)
            else:
                tensors[stored_as[name]] = tensor.mT if name in transposed else tensor
        save_tensors(tensors, folder / file)
        written[folder / file] = checksum(folder / file)  # It is still in the page cache.
        weight_map |= dict.fromkeys(tensors, file)
    if len(files) > 1:
        index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": weight_map}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n", encoding="utf-8")
    return written


def save_tensors(tensors: dict[str, Tensor], file: Path) -> None:
    """Writes a safetensors file, or raises OSError."""
    try:
        save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, file, metadata={"format": "pt"})
    except SafetensorError as error:  # The library raises this for a full disk, among other causes.
        raise OSError(str(error)) from None


def _set_config_dtype(file: Path, dtype: torch.dtype) -> None:
    """Sets the dtype in `config.json`, since Transformers loads in that dtype whatever the files hold."""
    config = read_json(file)
    config.setdefault("dtype", None)
    for section in (config, *(value for value in config.values() if isinstance(value, dict))):
        section.update({key: str(dtype).removeprefix("torch.") for key in ("dtype", "torch_dtype") if key in section})
    file.write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")


def _suit_transformers_4(file: Path) -> None:
    """Rewrites `tokenizer_config.json` with the names that both Transformers 4.57 and 5 read."""
    config = read_json(file)
    if isinstance(config.get("extra_special_tokens"), list):  # Transformers 4 takes only a mapping under this name.
        config["additional_special_tokens"] = config.pop("extra_special_tokens")
    if config.get("tokenizer_class") == "TokenizersBackend":
        config["tokenizer_class"] = "PreTrainedTokenizerFast"
    file.write_text(json.dumps(config, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
