"""A per-class classifier: linear, or a mixture of logistic experts."""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array, lax

_LOG_EPSILON = 1e-30


class ClassHead(nn.Module):
    """An independent binary classifier for each class. Classes are each parameter's last axis.

    The gate of a mixture has `expert_count + 1` states. The extra state always predicts that the
    class is absent.

    Attributes:
        class_count: The number of classes.
        expert_count: The number of experts per class, or 0 for a linear classifier.
        use_absent_gate_kernel: Whether the extra state has a kernel, as in the starter code.
            The paper fixes its logit at 0, which is equally expressive.
    """

    class_count: int
    expert_count: int = 0
    use_absent_gate_kernel: bool = False

    @nn.compact
    def __call__(self, x: Array) -> Array:
        """Returns float32 logits of shape [B, class_count].

        Args:
            x: Features of shape [B, D].
        """

        def create_kernels(prefix: str, count: int) -> list[Array]:
            shape = x.shape[-1], self.class_count
            initializer = nn.initializers.glorot_uniform()
            return [
                self.param(f"{prefix}{index + 1}", initializer, shape) for index in range(count)
            ]

        def apply_kernel(kernel: Array) -> Array:
            return jnp.matmul(x, kernel.astype(x.dtype), preferred_element_type="float32")

        expert_logits = [
            apply_kernel(kernel)
            + self.param(f"bias{index + 1}", nn.initializers.zeros, (self.class_count,))
            for index, kernel in enumerate(create_kernels("expert", max(self.expert_count, 1)))
        ]
        if not self.expert_count:
            return expert_logits[0]

        if self.use_absent_gate_kernel:
            # The softmax is shift-invariant, so subtracting the last kernel saves a matmul.
            *gate_kernels, absent_kernel = create_kernels("gate", self.expert_count + 1)
            gate_kernels = [kernel - absent_kernel for kernel in gate_kernels]
        else:
            gate_kernels = create_kernels("gate", self.expert_count)
        gate_logits = [*map(apply_kernel, gate_kernels), jnp.zeros_like(expert_logits[0])]
        max_logit = lax.stop_gradient(jnp.stack(gate_logits).max(0))
        *expert_weights, absent_weight = (jnp.exp(logits - max_logit) for logits in gate_logits)
        # In the mixture's odds, the softmax denominator cancels and no 1 - p is needed.
        experts = list(zip(expert_weights, expert_logits, strict=True))
        positive_mass = sum(weight * nn.sigmoid(logits) for weight, logits in experts)
        negative_mass = sum(weight * nn.sigmoid(-logits) for weight, logits in experts)
        return jnp.log(positive_mass + _LOG_EPSILON) - jnp.log(
            negative_mass + absent_weight + _LOG_EPSILON
        )
