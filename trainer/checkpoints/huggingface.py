"""Writes a checkpoint's actor as a Hugging Face folder, on CPU, holding one output file's tensors at a time."""

import json
import math
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from conf.errors import ConfigError
from trainer.checkpoints.store import Checkpoint, rename_durably, staging_path
from workers.buckets import buckets
from workers.device import dtype_named
from workers.liveness import progress
from workers.models.loading.pretrained import PretrainedCheckpoint
from workers.models.loading.safetensors_reader import ADAPTER_FILE, ADAPTER_PREFIX, adapter_names, merge_adapter
from workers.training import dcp

HF_CONFIG_FOLDER = "huggingface"  # The folder, in a checkpoint, of the config and the processor.
FILE_BYTES = 2**30

Reader = Callable[[Sequence[str]], dict[str, Tensor]]


def export(saved: Checkpoint, out: Path, dtype_name: str, base: str | None = None) -> None:
    """Writes the checkpoint's actor to `out` as a Hugging Face model. `out` appears only once it is complete.

    A LoRA adapter is merged into the weights, and is also saved in `adapter/`. `base` is the path of that run's
    pretrained model, if it has moved.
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
        _set_config_dtype(staging / "config.json", dtype)
        if actor["lora_scales"]:
            pretrained, adapter = _open_base(actor, base), read_saved(list(shapes), torch.float32)
            _save(
                {ADAPTER_PREFIX + name: tensor for name, tensor in adapter.items()}, staging / "adapter" / ADAPTER_FILE
            )
            merged = _merged_reader(pretrained, adapter, actor["lora_scales"], dtype)
            _write_weights(merged, pretrained.weights.shapes, saved.description["export"], dtype, staging)
        else:
            _write_weights(read_saved, shapes, saved.description["export"], dtype, staging)
        for file in staging.rglob("*.safetensors"):  # The library makes them readable by their owner only.
            shutil.copymode(staging / "config.json", file)
        rename_durably(staging, out)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _open_base(actor: dict[str, Any], path: str | None) -> PretrainedCheckpoint:
    """Opens the pretrained model of a LoRA run, and checks that it is the one that the adapter was trained on."""
    base = PretrainedCheckpoint(path or actor["path"], key="--base")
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
    read: Reader, shapes: dict[str, tuple[int, ...]], export_info: dict[str, Any], dtype: torch.dtype, folder: Path
) -> None:
    """Writes the weights as safetensors files of about `FILE_BYTES`, with an index if there are several.

    `export_info` gives each weight's name in the files, and says which weights are stored transposed.
    """
    stored_as, transposed = export_info["stored_as"], export_info["transposed"]
    sizes = {name: math.prod(shapes[name]) * dtype.itemsize for name in stored_as}
    files = list(buckets(sizes, FILE_BYTES))
    weight_map: dict[str, str] = {}
    for number, names in enumerate(files, 1):
        file = f"model-{number:05}-of-{len(files):05}.safetensors" if len(files) > 1 else "model.safetensors"
        _save(
            {stored_as[name]: tensor.mT if name in transposed else tensor for name, tensor in read(names).items()},
            folder / file,
        )
        progress.tick()
        weight_map |= {stored_as[name]: file for name in names}
    if len(files) > 1:
        index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": weight_map}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n", encoding="utf-8")


def _save(tensors: dict[str, Tensor], file: Path) -> None:
    try:
        save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, file, metadata={"format": "pt"})
    except SafetensorError as error:  # The library raises this for a full disk, among other causes.
        raise OSError(str(error)) from None


def _set_config_dtype(file: Path, dtype: torch.dtype) -> None:
    """Sets the dtype in `config.json`, since Transformers loads in that dtype whatever the files hold."""
    config = json.loads(file.read_bytes())
    config.setdefault("dtype", None)
    for section in (config, *(value for value in config.values() if isinstance(value, dict))):
        section.update({key: str(dtype).removeprefix("torch.") for key in ("dtype", "torch_dtype") if key in section})
    file.write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
