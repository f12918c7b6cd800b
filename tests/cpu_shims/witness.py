"""Logs an engine's settings and work for tests to read, to the file that LOOKONCE_TEST_WITNESS names."""

import json
import os

from torch.nn.modules.module import register_module_forward_pre_hook


def note(**facts):
    if file := os.environ.get("LOOKONCE_TEST_WITNESS"):
        with open(file, "a") as stream:
            print(json.dumps(facts, default=str), file=stream)


def counting(name, function):
    """Returns the function, which now logs each call."""

    def counted(*arguments, **keywords):
        note(**{name: 1})
        return function(*arguments, **keywords)

    return counted


def count_work():
    """Logs how many image patches and tokens each forward pass embeds."""

    def before_forward(module, inputs):
        if type(module).__name__.startswith("Conv3d"):
            note(patches=len(inputs[0]))
        elif type(module).__name__ == "VocabParallelEmbedding":
            note(tokens=len(inputs[0]))

    register_module_forward_pre_hook(before_forward)
