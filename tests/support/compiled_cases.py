"""A forward and a backward pass through each compiled function, at the widths of Qwen3-VL-2B and Qwen3-VL-30B-A3B."""

import torch
from torch import nn

from workers.models.experts import _sum_rows
from workers.models.log_probs import LogProbSettings, chunked_log_probs
from workers.models.rotary import rotate
from workers.models.swiglu import joined_swiglu, swiglu


def compiled_cases(tokens, device="cuda", dtype=torch.bfloat16, vocabulary=151936):
    """Returns functions without arguments, by name. An eighth of the tokens get logits."""

    def new(*shape, dtype=dtype):
        return torch.randn(shape, dtype=dtype, device=device, requires_grad=True)

    def there_and_back(function, *inputs):
        def run():
            outputs = function(*inputs)
            outputs = outputs if isinstance(outputs, tuple) else (outputs,)
            torch.autograd.backward(outputs, [output.detach() for output in outputs])

        return run

    def log_probs(used):
        return lambda *inputs: chunked_log_probs(*inputs, labels, LogProbSettings(0.7, 1024, compiles=True))[:used]

    norms = [nn.RMSNorm(128, 1e-6, device=device, dtype=dtype) for _ in range(2)]
    heads, tables = (new(tokens, 16, 128), new(tokens, 8, 128)), (new(tokens, 128), new(tokens, 128))
    patches, patch_tables = new(tokens, 3, 16, 64), [new(tokens, 64, dtype=torch.float32) for _ in range(2)]
    head, hidden = new(vocabulary, 2048), new(tokens // 8, 2048)
    labels = torch.arange(len(hidden), device=device) % vocabulary
    rows, table = torch.randperm(8 * tokens).view(tokens, 8).to(device), new(8 * tokens, 2048)
    return {
        "rotation": there_and_back(rotate, *heads, *tables, norms),
        "tower_rotation": there_and_back(lambda: rotate(*patches.unbind(1)[:2], *patch_tables)),
        "swiglu": there_and_back(swiglu, new(tokens, 6144), new(tokens, 6144)),
        "megatron_swiglu": there_and_back(joined_swiglu, new(tokens, 2 * 6144)),
        "experts_swiglu": there_and_back(joined_swiglu, new(8 * tokens, 2 * 768), new(8 * tokens)),
        "experts_sum": lambda: _sum_rows(rows, table=table),
        "log_probs": there_and_back(log_probs(1), head, hidden),
        "log_probs_and_entropy": there_and_back(log_probs(2), head, hidden),
    }
