"""Models of the published sizes with random weights, and the small ones that stand for them in a rehearsal."""

import os
from dataclasses import replace
from pathlib import Path

import torch

from conf.architectures import ARCHITECTURES, Architecture
from conf.paths import create_once
from scripts.benchmarks.stock import write_architecture
from scripts.gpu_check.machine import Machine


def architecture(machine: Machine, model: str) -> Architecture:
    published = ARCHITECTURES[model]
    vision = {"depth": 2, "hidden_size": 64, "intermediate_size": 64, "deepstack_visual_indexes": [0]}
    small = replace(published, layers=2, hidden=64, heads=2, key_heads=2, width=32, vocabulary=384, vision=vision)
    return machine.pick(published, replace(small, experts=min(published.experts, 16)))


def checkpoint_2b(machine: Machine, needed_gib: float) -> Path:
    """Readies this process for timing on Qwen3-VL-2B, and returns its folder. The first stage to ask writes it."""
    machine.require_memory(needed_gib)
    torch.set_num_threads(machine.pick(min(8, len(os.sched_getaffinity(0))), 1))  # For preparing pictures.
    folder = machine.scratch / "qwen3vl_2b"
    create_once(folder, lambda draft: write_architecture(draft, architecture(machine, "qwen3vl_2b"), machine.device))
    machine.device.select(None)
    machine.device.release_memory()
    machine.take_peak_gib()
    return folder
