"""The parts of Qwen3.5's decoder layers that Megatron lacks: its own gated delta net takes no initial state."""

from typing import Any

import torch
from megatron.core.transformer.attention import SelfAttention
from megatron.core.transformer.moe.shared_experts import SharedExpertMLP
from torch import Tensor, nn
from torch.nn.functional import softplus

from workers.models.delta_net.inputs import DeltaInputs
from workers.models.families.dims import DeltaNetDims


class DeltaNet(nn.Module):
    """A gated delta net in the place of a layer's attention, which tensor parallelism splits by heads.

    The layout runs the convolution and the rule, and so starts each response from its prompt's state.
    """

    def __init__(
        self, config: Any, layer_number: int, dims: DeltaNetDims, norm: nn.Module, provider: Any, **_: Any
    ) -> None:
        """`norm` is Transformers' gated norm, which all heads share. `provider` supplies Megatron's linear layers."""
        super().__init__()
        self.index, self.dims, self.norm = layer_number - 1, dims, norm
        values = dims.value_heads * dims.value_dim
        widths = [dims.channels, values, dims.value_heads, dims.value_heads]  # Transformers' qkv, z, b and a.
        self.widths = [width // config.tensor_model_parallel_size for width in widths]
        common = {"config": config, "init_method": config.init_method, "bias": False}
        common |= {"skip_bias_add": False, "is_expert": False}
        self.linear_in = provider.column_parallel_linear()(
            config.hidden_size, sum(widths), gather_output=False, **common
        )
        self.linear_out = provider.row_parallel_linear()(values, config.hidden_size, input_is_parallel=True, **common)
        channels, _values, heads, _heads = self.widths
        self.filters = nn.Parameter(torch.empty(channels, dims.kernel_size))
        self.A_log = nn.Parameter(torch.empty(heads))
        self.dt_bias = nn.Parameter(torch.empty(heads))

    def forward(self, hidden_states: Tensor, packed_seq_params: Any, **_: Any) -> tuple[Tensor, None]:
        """Maps [local tokens, 1, hidden] to the same shape."""
        projected, _bias = self.linear_in(hidden_states)
        mixed, gate, beta, step = projected.squeeze(1).split(self.widths, dim=1)
        log_decay = -self.A_log.float().exp() * softplus(step.float() + self.dt_bias)
        inputs = DeltaInputs(mixed, self.filters, log_decay, beta.sigmoid(), self.dims.key_dim, self.dims.value_dim)
        output = packed_seq_params.layout.recurrence(self.index, inputs)  # [tokens, local heads, value dim]
        return self.linear_out(self.norm(output, gate.view_as(output)).flatten(1)[:, None])


class GatedAttention(SelfAttention):
    """Megatron's attention with an output gate, for any number of key heads."""

    def get_query_key_value_tensors(self, *arguments: Any, **options: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Returns the queries, keys, values and gates, each [tokens, 1, its local heads, head dim].

        Where several ranks share a key head, Megatron 0.16 gives each its part of the queries, but all of the gates.
        """
        query, key, value, gate = super().get_query_key_value_tensors(*arguments, **options)
        parts = gate.split(query.shape[2], dim=2)
        return query, key, value, parts[self.tp_group.rank() % len(parts)]


class GatedSharedExpert(SharedExpertMLP):
    """The expert that every token passes. Its gate is Transformers' own layer, which may have a LoRA adapter."""

    def __init__(self, output_gate: nn.Module, **options: Any) -> None:
        super().__init__(**options)
        self.output_gate = output_gate

    def forward(self, hidden_states: Tensor) -> Tensor:
        """Maps [local tokens, 1, hidden] to the same shape."""
        return super().forward(hidden_states) * self.output_gate(hidden_states).sigmoid()
