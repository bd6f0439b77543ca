"""Full fine-tuning: an adapter that owns a float32 copy of every weight of the decoder."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from fastppo.model.adapter import Adapter, HeadKind
from fastppo.model.decoder import Decoder
from fastppo.model.layers import Layer, Linear, Norm
from fastppo.weights import Weight, dense


class FullAdapter(Adapter):
    """Runs on the same kernels as the base, which stays frozen and is the reference."""

    def __init__(
        self, source: Decoder, kind: HeadKind, head_weight: Tensor, head_bias: Tensor
    ) -> None:
        super().__init__({}, kind, head_weight, head_bias)
        copier = _Copier(source)
        self.network: Decoder = copier.decoder()
        self._named, self._places = copier.parameters, copier.places
        self.factors = nn.ParameterList(self._named.values())

    def tensors(self) -> dict[str, Tensor]:
        return self._named | super().tensors()

    def copy(self, kind: HeadKind | None = None) -> "FullAdapter":
        return FullAdapter(self.network, kind or self.kind, self.head_weight, self.head_bias)

    def stored(self) -> dict[str, tuple[Tensor, float]]:
        """By transformers' names: (a view in its layout, what we add to the stored numbers)."""
        views = {}
        for name, (parameter, rows, flipped, offset) in self._places.items():
            view = parameter.detach()[rows]
            views[name] = view.T if flipped else view, offset
        return views


class _Copier:
    def __init__(self, source: Decoder) -> None:
        self.source, self.architecture = source, source.architecture
        self.parameters: dict[str, Tensor] = {}
        self.places: dict[str, tuple[Tensor, slice, bool, float]] = {}

    def own(
        self,
        value: Weight | None,
        field: str,
        parts: dict[str, Any],
        flipped: bool = False,
        offset: float = 0.0,
    ) -> Any:
        """`parts` gives each of transformers' modules its rows, or None for all."""
        if value is None:
            return None
        copy = dense(value, torch.float32).detach().clone(memory_format=torch.contiguous_format)
        parameter = self.parameters[f"{next(iter(parts))}.{field}"] = nn.Parameter(copy)
        for name, rows in parts.items():
            place = slice(None) if rows is None else slice(rows.start, rows.stop)
            self.places[f"{name}.{field}"] = parameter, place, flipped, offset
        return parameter

    def linear(self, x: Linear) -> Linear:
        weight = self.own(x.weight, "weight", x.parts, self.architecture.transposed)
        return Linear(weight, self.own(x.bias, "bias", x.parts), x.parts, False)

    def norm(self, x: Norm | None) -> Any:
        if x is None or x.name is None:
            return x
        weight = self.own(x.weight, "weight", {x.name: None}, False, self.architecture.norm_offset)
        return replace(x, weight=weight, bias=self.own(x.bias, "bias", {x.name: None}))

    def layer(self, x: Layer) -> Layer:
        return replace(
            x,
            attention_norm=self.norm(x.attention_norm),
            qkv=self.linear(x.qkv),
            qk_norms=list(map(self.norm, x.qk_norms)),
            attention_out=self.linear(x.attention_out),
            mlp_norm=self.norm(x.mlp_norm),
            mlp_in=self.linear(x.mlp_in),
            mlp_out=self.linear(x.mlp_out),
            output_norms=list(map(self.norm, x.output_norms)),
        )

    def decoder(self) -> Decoder:
        x, names = self.source, self.architecture
        embedding = self.own(x.embedding, "weight", {names.embedding: None})
        head = embedding if x.tied else self.own(x.head.weight, "weight", {names.head: None})
        return replace(
            x,
            embedding=embedding,
            position_embedding=self.own(
                x.position_embedding, "weight", {f"{names.positions}": None}
            ),
            projections=list(map(self.linear, x.projections)),
            layers=list(map(self.layer, x.layers)),
            final_norm=self.norm(x.final_norm),
            head=Linear(head, self.own(x.head.bias, "bias", {names.head: None}), {}, False),
        )
