"""A replacement for Transformers' gated delta net, which would run a packed sequence as if it were one."""

from typing import Any

from torch import Tensor
from torch.nn.functional import softplus

from workers.models.attention.packed import AttentionLayout
from workers.models.delta_net.inputs import DeltaInputs
from workers.models.replacement import Replacement


class GatedDeltaNet(Replacement):
    """Computes what concerns one token at a time, and leaves the convolution and the rule to the layout."""

    def forward(self: Any, hidden_states: Tensor, layout: AttentionLayout, **_: Any) -> Tensor:
        """Maps [1, tokens, hidden] to the same shape."""
        assert layout.recurrence is not None, "The layout was made for a model without delta nets."
        states = hidden_states.squeeze(0)
        log_decay = -self.A_log.float().exp() * softplus(self.in_proj_a(states).float() + self.dt_bias)
        beta, filters = self.in_proj_b(states).sigmoid(), self.conv1d.weight.squeeze(1)
        inputs = DeltaInputs(self.in_proj_qkv(states), filters, log_decay, beta, self.head_k_dim, self.head_v_dim)
        output = layout.recurrence(self.layer_idx, inputs)
        return self.out_proj(self.norm(output, self.in_proj_z(states).view_as(output)).flatten(1))[None]
