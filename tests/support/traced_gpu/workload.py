"""The job that is traced: a published model without weights, a number of ranks, and made-up prompts."""

import dataclasses
import json
import math
import tempfile
from pathlib import Path

import torch

from conf.architectures import ARCHITECTURES
from conf.errors import ConfigError
from conf.frozen import with_values
from conf.schema import Config
from trainer.cli.compose import compose_runs
from trainer.layout.placement import pool_shapes
from trainer.layout.specs import model_specs
from trainer.plan.layout_check import LayoutCheck
from workers.batch import Prompt, VisionInput
from workers.models.families import Family
from workers.models.families.base import Piece
from workers.models.loading.meta_model import MetaModel
from workers.object_ref import LocalRef


@dataclasses.dataclass(frozen=True)
class Workload:
    """Prompts and responses are as long as the config allows, and the reference runs unless an override says no."""

    model: str = "qwen3vl_2b"
    ranks: int = 8
    overrides: tuple[str, ...] = ()  # As on the trainer's command line.
    groups: int = 8  # For each rank, in a mini-batch.
    mini_batches: int = 1
    pictures: int = 1  # In each prompt, unless the model reads only text.
    text_tokens: int = 32  # In each prompt. The pictures share the rest.
    layers: int | None = None  # Of the decoder. None: as published.
    blocks: int | None = None  # Of the tower, likewise.
    generates: bool = True  # If not, there is no engine, as if vLLM were asleep.

    def config(self, folder: Path) -> Config:
        """Writes the model's `config.json` into the folder. The config has the plan's choices in it."""
        published = ARCHITECTURES[self.model]
        vision = dict(published.vision or {})
        if self.blocks and vision:
            chosen = "deepstack_visual_indexes" if "deepstack_visual_indexes" in vision else "fullatt_block_indexes"
            vision |= {"depth": self.blocks} | ({} if published.linear_heads else {chosen: [0, 1, 2][: self.blocks]})
        architecture = dataclasses.replace(published, layers=self.layers or published.layers, vision=vision)
        (folder / "config.json").write_text(json.dumps(architecture.config_json()))
        per_node = math.gcd(self.ranks, 8)
        settings = {
            "model": self.model,
            "device": "gpu",
            "strategy": "fsdp2",
            "trainer.nnodes": self.ranks // per_node,
            "trainer.n_gpus_per_node": per_node,
            "data.train_batch_size": self.mini_batches * self.groups * self.ranks,
            "actor_rollout_ref.actor.ppo_mini_batch_size": self.groups * self.ranks,
            "actor_rollout_ref.actor.use_kl_loss": True,
            "actor_rollout_ref.model.path": folder,
        }
        if self.generates:
            settings |= {"rollout": "native", "actor_rollout_ref.rollout.tensor_model_parallel_size": 1}
        typed = {word.partition("=")[0] for word in self.overrides}
        untyped = [f"{key}={value}" for key, value in settings.items() if key not in typed]
        (config,) = compose_runs([*untyped, *self.overrides])
        if config.needs_critic or any(spec.megatron for spec in model_specs(config).values()):
            raise ConfigError("A trace covers FSDP2 without a critic. Remove the override that asks for more.")
        if {role: shape.ranks for role, shape in pool_shapes(config).items()} != {"actor": self.ranks}:
            raise ConfigError(f"A trace needs all roles on the same {self.ranks} ranks. Remove the overrides of pools.")
        return with_values(config, _layout(config).choices)

    def prompts(self, family: Family, length: int, step: int) -> list[Prompt]:
        """A step's prompts for all ranks. They have one shape, and no two pictures have the same key."""
        pictures = self.pictures if family.reads_images else 0
        most = max(0, min(self.text_tokens - 1, length - self.text_tokens))  # Text comes before and after each.
        if not 0 <= pictures <= most:
            raise ConfigError(
                f"A prompt of {length} tokens, {self.text_tokens} of them text, takes 0 to {most} pictures."
            )
        tokens = (length - self.text_tokens) // pictures if pictures else 1  # Of each picture.
        height = max(side for side in range(1, math.isqrt(tokens) + 1) if tokens % side == 0)
        grid = (1, height * family.merge_size, tokens // height * family.merge_size)
        one_token = family.blank().pixels  # It has the type and the width of the family's pixels.
        pixels = LocalRef(one_token.repeat(tokens, 1).numpy())
        slots = torch.tensor([False, *[True] * tokens] * pictures, dtype=torch.bool)
        slots = torch.nn.functional.pad(slots, (0, length - len(slots)))
        positions = family.positions(slots, [Piece(one_token, grid)] * pictures)

        def images(row: int) -> tuple[VisionInput, ...]:
            return tuple(VisionInput(f"({step}, {row}, {number})", grid, pixels) for number in range(pictures))

        rows = range(self.mini_batches * self.groups * self.ranks)
        return [Prompt(row, slots.long(), slots, positions, images(row)) for row in rows]

    def planned_peaks(self) -> dict[str, float]:
        """The bytes that `python -m trainer.plan` expects on a device, by the role that works."""
        with tempfile.TemporaryDirectory() as folder:
            phases = _layout(self.config(Path(folder))).memory().pools["actor"].phases
        return {role: use.total for role, use in phases.items()}


def _layout(config: Config) -> LayoutCheck:
    return LayoutCheck(config, {"actor": MetaModel(model_specs(config)["actor"].builder())}, None)
