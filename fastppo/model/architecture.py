"""What the decoder needs to know about a model. `families` fills this in from a config."""

from dataclasses import dataclass

from torch import Tensor

from fastppo.reference.attention import AttentionShape


@dataclass(frozen=True)
class LayerNames:
    """Modules of one layer, as transformers names them. Several names make one fused product."""

    attention_norm: str
    qkv: tuple[str, ...]
    attention_out: str
    mlp_norm: str | None
    """None if the MLP reads the attention's normed input."""
    mlp_in: tuple[str, ...]
    """(gate, up) for a gated MLP."""
    mlp_out: str
    qk_norms: tuple[str, str] | None = None
    output_norms: tuple[str, str] | None = None
    """Applied to the attention's and the MLP's outputs, before they join the residual stream."""


@dataclass(frozen=True)
class Architecture:
    embedding: str
    layers: str
    final_norm: str | None
    layer: LayerNames
    attention: tuple[AttentionShape, ...]
    """One for each layer."""
    activation: str
    norm_eps: float
    rms_norm: bool = False
    affine_norms: bool = True
    norm_offset: float = 0.0
    """Added to each norm's stored weight."""
    parallel: bool = False
    """Attention and MLP both read the layer's input."""
    post_norm: bool = False
    """Norms follow each residual sum."""
    frequencies: Tensor | None = None
    """Rotary angles for each step of position, [rotary_dim / 2]."""
    rotary_scale: float = 1.0
    positions: str | None = None
    position_offset: int = 0
    projections: tuple[str, str] | None = None
    """Linears after the embedding and before the head, where their width is not the layers'."""
    head: str = "lm_head"
    embedding_scale: float = 1.0
    logit_softcap: float | None = None
    has_encoder: bool = False
    transposed: bool = False
    """Linears are stored [in, out], as GPT-2's Conv1D does."""
