"""A GPT and the way in which it is trained, in full, with the sizes that follow."""

from dataclasses import dataclass

from fleet_kernels.variants import ELEMENT_BYTES
from tasks.shared import training


@dataclass(frozen=True, kw_only=True)
class Training:
    """The family's settings explain the fields."""

    vocabulary: int
    width: int
    layers: int
    heads: int
    kv_heads: int
    mlp_width: int
    positions: str
    norm: str
    norm_position: str
    activation: str
    bias: bool
    tied_embeddings: bool
    dtype: str
    param_dtype: str
    attention: str  # cudnn, splash or xla
    optimizer: str
    learning_rate: float
    weight_decay: float
    clip_norm: float
    schedule: str
    schedule_warmup_steps: int
    schedule_steps: int
    sequence: int
    micro_batch: int
    accumulation: int
    is_fused: bool = False  # our kernels compute the loss and the MLP, where these fit their tiles

    @property
    def head_size(self) -> int:
        return self.width // self.heads

    @property
    def tokens_per_device(self) -> int:
        """In one step."""
        return self.accumulation * self.micro_batch * self.sequence

    @property
    def layer_matrices(self) -> list[tuple[int, int]]:
        """The inputs and outputs of each."""
        up = [(self.width, self.mlp_width)] * (2 if self.activation == "swiglu" else 1)
        qkv = (self.width, self.width + 2 * self.kv_heads * self.head_size)
        return [qkv, (self.width, self.width), *up, (self.mlp_width, self.width)]

    @property
    def parameters(self) -> int:
        norm = self.width * (2 if self.bias and self.norm == "layer" else 1)
        layer = sum(inputs * outputs for inputs, outputs in self.layer_matrices) + 2 * norm
        if self.bias:
            layer += sum(outputs for _, outputs in self.layer_matrices)
        rows = self.vocabulary * (1 if self.tied_embeddings else 2)
        if self.positions == "learned":
            rows += self.sequence
        final_norm = norm if self.norm_position == "before" else 0
        return self.layers * layer + rows * self.width + final_norm

    @property
    def flops_per_device(self) -> float:
        """In one step."""
        weights = self.layers * sum(a * b for a, b in self.layer_matrices) + self.vocabulary * self.width
        return self.tokens_per_device * training.flops_per_token(weights, self.layers * self.width, self.sequence)

    @property
    def memory_bytes(self) -> int:
        """An upper estimate, for one device."""
        activations = 3 * sum(outputs for _, outputs in self.layer_matrices)
        scores = 3 * self.heads * self.sequence if self.attention == "xla" else 0
        per_token = ELEMENT_BYTES[self.dtype] * (self.layers * (activations + scores) + 3 * self.vocabulary)
        per_parameter = 24 if self.accumulation > 1 else 20
        return training.FRAMEWORK_BYTES + per_parameter * self.parameters + self.micro_batch * self.sequence * per_token
