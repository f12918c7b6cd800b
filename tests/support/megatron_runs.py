"""Settings and readers for tests of the Megatron backend."""

import functools
import re
from collections import Counter

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.oracle import load_model, plain_name
from tests.support.runs import ACTOR, RANKS

MEGATRON = f"{ACTOR}.megatron"
TRANSFORMER, OPTIMIZER = f"{MEGATRON}.override_transformer_config", f"{ACTOR}.optim.override_optimizer_config"
_KEYS = {
    "tp": "tensor_model_parallel_size",
    "pp": "pipeline_model_parallel_size",
    "cp": "context_parallel_size",
    "ep": "expert_model_parallel_size",
    "etp": "expert_tensor_parallel_size",
}
needs_megatron = pytest.mark.backend("megatron")


def layout(ranks, **sizes):
    """The number of ranks is always set, so that Megatron and its shim stay out of pytest's own process."""
    return {"strategy": "megatron", RANKS: ranks, **{f"{MEGATRON}.{_KEYS[name]}": size for name, size in sizes.items()}}


def write_uneven_adapter(folder, base):
    """A PEFT adapter with B not zero, on nearly all linear layers. Layers that Megatron fuses differ in rank and scale.

    In the first decoder layer, some of those have none.
    """
    import peft

    model = load_model(base, torch.float32)
    left_out = r"lm_head|.*\.layers\.0\..*(k_proj|gate_proj|in_proj_z)"
    linear = [name for name, layer in model.named_modules() if isinstance(layer, torch.nn.Linear)]
    settings = peft.LoraConfig(
        r=2,
        lora_alpha=1,
        target_modules="|".join(re.escape(name) for name in linear if not re.fullmatch(left_out, name)),
        rank_pattern={"q_proj": 3},
        alpha_pattern={"v_proj": 2},
        init_lora_weights=False,
    )
    torch.manual_seed(0)
    peft.get_peft_model(model, settings).save_pretrained(folder)
    return folder


def stored(folder, prefix, suffix=""):
    """A role's tensors in a checkpoint, read with PyTorch alone."""
    known = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
    tensors = {
        name: torch.empty(known[name].size) for name in known if name.startswith(prefix) and name.endswith(suffix)
    }
    dcp.load(tensors, checkpoint_id=folder, no_dist=True)
    return {name.removeprefix(prefix).removesuffix(suffix): tensor for name, tensor in tensors.items()}


def with_gradients(run):
    """From AdamW's first moments, for a run that saved after each step of one update."""
    for role, found in (("actor", run.gradients), ("critic", run.critic_gradients)):
        found.clear()
        before = {}
        for folder in sorted(run.folder.glob(f"global_step_*/{role}")):
            moments = stored(folder, "optimizer.", ".exp_avg")
            gradients = {name: (moment - 0.9 * before.get(name, 0)) / 0.1 for name, moment in moments.items()}
            found.append({plain_name(name.replace("value_head", "lm_head")): own for name, own in gradients.items()})
            before = moments
    return run


class Gauge:
    """A worker beside the actor, which looks at what that holds and does."""

    def __init__(self, host):
        self.backend, self.forwards = host.workers["actor"].backend, []
        for index, layer in self.backend.stage.layers.items():
            layer.register_forward_pre_hook(lambda *_, index=index: self.forwards.append(int(index)))

    def read(self):
        """The kinds of tensor that have memory, and the layers that ran."""
        held = {
            "param": list(self.backend.stage.parameters()),
            "grad": [buffer.grad_data for buffer in self.backend.wrapped.buffers],
            "optimizer": list(self.backend.optimizer.tensors()),
        }
        return {kind for kind, own in held.items() if any(one.untyped_storage().nbytes() for one in own)}, self.forwards

    def count(self):
        """The numbers of elements that the rank holds, and the types of its weights."""
        weights, wrapped = list(self.backend.stage.parameters()), self.backend.wrapped
        return {
            "dtypes": {weight.dtype for weight in weights},
            "weights": sum(weight.numel() for weight in weights),
            "gradients": sum(len(buffer.grad_data) for buffer in (*wrapped.buffers, *wrapped.expert_parallel_buffers)),
            "masters": sum(shard.master.numel() for shard in self.backend.shards),
        }


class Traffic:
    """A worker beside the actor, which notes its gradient sums and what its weight sync sends."""

    def __init__(self, host):
        self.backend, self.in_backward = host.workers["actor"].backend, []
        for group in self.backend.wrapped.bucket_groups:
            group.start_grad_sync = functools.partial(self._start_sum, group.start_grad_sync)

    def _start_sum(self, start, **options):
        self.in_backward.append(torch._C._current_graph_task_id() >= 0)
        start(**options)

    def sums(self):
        """For each sum since the last call, whether a backward pass started it."""
        noted, self.in_backward = self.in_backward, []
        return noted

    def gather(self):
        """The elements that each kind of collective carries while all weights are gathered."""
        elements = Counter()

        class Counting(TorchDispatchMode):
            def __torch_dispatch__(self, operator, types, arguments=(), options=None):
                if operator.namespace == "c10d":
                    elements[operator.__name__] += sum(tensor.numel() for tensor in arguments[0])
                return operator(*arguments, **options or {})

        with Counting():
            self.backend.gather(list(self.backend.stage.shapes))
        return elements
