"""Provides models of the published sizes with random weights, and small ones to replace them in a rehearsal."""

import os
from dataclasses import replace
from pathlib import Path

import torch

from conf.architectures import ARCHITECTURES, Architecture
from conf.paths import create_once
from scripts.benchmarks.stock import write_architecture
from scripts.gpu_check.machine import Machine


def architecture(machine: Machine, model: str) -> Architecture:
    """Returns the model's published architecture, or a shrunken one in a rehearsal."""
    published = ARCHITECTURES[model]
    vision = {"depth": 2, "hidden_size": 64, "intermediate_size": 64, "deepstack_visual_indexes": [0]}
    small = replace(published, layers=2, hidden=64, heads=2, kv_heads=2, width=32, vocabulary=384, vision=vision)
    return machine.pick(published, replace(small, experts=min(published.experts, 16)))


def prepare_2b_model(machine: Machine, needed_gib: float) -> Path:
    """Prepares this process for timing Qwen3-VL-2B, and returns the model's folder. The first caller writes it."""
    machine.require_memory(needed_gib)
    torch.set_num_threads(machine.pick(min(8, len(os.sched_getaffinity(0))), 1))  # They preprocess the images.
    folder = machine.scratch / "qwen3vl_2b"
    create_once(
        folder, lambda staging: write_architecture(staging, architecture(machine, "qwen3vl_2b"), machine.device)
    )
    machine.device.select(None)
    machine.device.release_memory()
    machine.take_peak_gib()
    return folder
