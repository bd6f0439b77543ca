"""What `compile_kernels.py` compiles: whole steps, and the ops at large and odd shapes.

The tensors are on the meta device. They have real shapes and strides, so each kernel is
specialised as on a card, and no values, so an op that would wait for the device raises.
"""

from functools import partial

import torch
import triton
from gpu.counted_card import CountedCard, short_step
from gpu.reference_step import JOBS

from fastppo import ops
from fastppo.backends import TRITON
from fastppo.backends.candidates import HeadsShape, LinearShape, Question, candidates
from fastppo.backends.invariant import INVARIANT
from fastppo.ops.activation import activation
from fastppo.ops.attention import attention
from fastppo.ops.grouped_linear import grouped_linear
from fastppo.ops.multi_lora_linear import describe, lora_linear
from fastppo.ops.norm import norm, norm_of_stream
from fastppo.ops.paged_attention import new_pages, paged_attention
from fastppo.ops.router import choose_experts, mix_experts
from fastppo.reference.attention import AttentionShape, Forest
from fastppo.reference.grouped_linear import ExpertGroups
from fastppo.reference.multi_lora_linear import LowRank
from fastppo.reference.paged_attention import Places
from fastppo.weights import HalfWeight, Int8Weight, StackedWeight
from fastppo_kernels.launch import architecture

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
VOCAB, WIDTH, QKV = 128256, 4096, (4096, 1024, 1024)
ON = {"backend": "triton"}


def new(*shape, dtype=FP32, grad=False):
    return torch.empty(shape, dtype=dtype, device="meta", requires_grad=grad)


def backward(*outputs):
    torch.autograd.backward(outputs, [torch.empty_like(y) for y in outputs])


def from_logits(dtype, vocab=VOCAB, **options):
    logits, ref_logits = (new(8, 513, vocab, dtype=dtype, grad=True)[:, :-1] for _ in range(2))
    options |= ON | {"mask": new(8, 512, dtype=torch.bool)}
    backward(*ops.logprobs_and_entropy(logits, new(8, 512, dtype=torch.int64), **options))
    backward(ops.kl_exact(logits, ref_logits, **options))


def from_hidden(dtype, trained=False):
    hidden, ref = new(8, 512, WIDTH, dtype=dtype, grad=True), new(8, 512, WIDTH, dtype=dtype)
    head = new(VOCAB, WIDTH, dtype=dtype, grad=trained)
    options = ON | {"mask": new(8, 512, dtype=torch.bool)}
    backward(ops.linear_logprobs(hidden, head, new(8, 512, dtype=torch.int64), **options))
    backward(ops.linear_kl_exact(hidden, ref, head, **options))


def sampling(dtype, vocab=VOCAB, ban=False, **options):
    banned = new(3, dtype=torch.int64) if ban else None
    ops.sample(new(32, vocab, dtype=dtype), banned=banned, **ON, **options)


def per_token(dtype, length, kind):
    x, mask = new(512, length + 1, dtype=dtype, grad=True)[:, 1:], new(512, length).bool()
    backward(ops.kl_estimate(x, x, kind=kind, mask=mask, **ON), ops.whiten(x, mask, **ON))
    ops.gae(x, x, mask, **ON)
    ops.advantages(new(512), x, x, x, mask, kl_coef=0.05, kind=kind, **ON)
    backward(ops.value_loss(x, x, x, mask, weights=x, **ON)[0])
    form = {"k1": ("gspo", "reply"), "k3": ("cispo", "reply")}.get(kind, ("clip", "token"))
    backward(ops.policy_loss(x, x, x, mask, kind=form[0], aggregation=form[1], weights=x, **ON)[0])


def layer(dtype, rows, parts=QKV, adapters=1, train=False, residual=False, width=WIDTH, on=None):
    weight = Int8Weight(new(sum(parts), width, dtype=torch.int8), new(sum(parts)))
    bounds = [rows * i // max(adapters, 1) for i in range(adapters + 1)]
    updates = [
        LowRank(*bounds[i : i + 2], sum(parts[:j]), new(16, width, grad=train), up, 2.0)
        for i in range(adapters)
        for j, up in enumerate(new(16, columns, grad=train) for columns in parts)
    ]
    x = new(rows, width, dtype=dtype, grad=train)
    extras = (new(sum(parts)), new(rows, sum(parts))) if residual else (None, None)
    with torch.set_grad_enabled(train):
        y = lora_linear(on or TRITON.kernels, x, weight, updates, *extras, False)
    if train:
        backward(y)


def mixture(dtype, tokens, experts=128, top_k=8, out=1536, width=2048, train=False):
    """As Qwen3-30B-A3B calls them, with LoRA on the experts."""
    kernels = TRITON.kernels
    matrix = Int8Weight(new(out, width, dtype=torch.int8), new(out))
    down, up = new(experts, 16, width, grad=train), new(experts, 16, out, grad=train)
    x = new(tokens, width, dtype=dtype, grad=train)
    groups = ExpertGroups(new(tokens * top_k).long(), new(experts + 1).long())
    with torch.set_grad_enabled(train):
        _, shares = choose_experts(kernels, new(tokens, experts, grad=train), top_k, True)
        y = grouped_linear(kernels, x, StackedWeight(experts, [matrix] * experts), groups)
        y = y + grouped_linear(kernels, grouped_linear(kernels, x, down, groups), up.mT, groups)
        y = mix_experts(kernels, y, shares, new(tokens, out))
    if train:
        backward(y)


def between_linears(dtype, kind="silu", center=False, width=WIDTH):
    x, weight = new(4099, width, grad=True), new(width)
    backward(norm(TRITON.kernels, x, weight, weight if center else None, 1e-5, center, dtype))
    backward(*norm_of_stream(TRITON.kernels, x, weight, None, 1e-5, center, dtype))
    backward(activation(TRITON.kernels, new(4099, 28672, dtype=dtype, grad=True), kind, not center))


def attending(dtype, dim=128, group=4, rotary_dim=128, interleaved=False, window=0, softcap=0.0):
    """A forest that follows a past, then a chunk of prompts and a decode step."""
    columns = group * dim, 8 * group * dim, 8 * (group + 1) * dim, dim
    shape = AttentionShape(8, group, dim, *columns, rotary_dim, interleaved, window, 0.1, softcap)
    qkv = new(4099, 8 * (group + 2) * dim, dtype=dtype, grad=True)
    past = new(901, 8, 2, dim, dtype=dtype, grad=True)
    keys, angles = new(5000).long(), new(5000, rotary_dim // 2)
    forest = Forest(keys, keys, keys, keys, 2000, None)
    backward(attention(TRITON.kernels, qkv, forest, (angles, angles), shape, past))

    pages = new_pages(TRITON.kernels, shape, 1000, dtype, qkv.device)
    for tokens in (4099, 32):
        places = Places(new(32, 77).long(), keys[:tokens], keys[:tokens])
        paged_attention(TRITON.kernels, qkv[:tokens], places, (angles[:tokens],) * 2, shape, pages)


def model_head(dtype):
    hidden, head = new(4096, WIDTH, grad=True), HalfWeight(new(VOCAB, WIDTH, dtype=dtype))
    backward(*ops.linear_logprobs_and_entropy(hidden, head, new(4096).long(), **ON))
    with torch.no_grad():
        lora_linear(
            TRITON.kernels, new(32, WIDTH, dtype=dtype), head, [], None, new(32, VOCAB), False
        )


def tried(op, phase, shape, rows=0):
    """The kernels of Triton's that a card would time for this."""
    offered = candidates(Question(op, phase, shape, rows), torch.device("meta"), ["triton"])
    return [kernels for name, kernels in offered.items() if name.startswith("triton")]


def tried_layers(phase, rows, *linears):
    """Each linear is (its parts, its width, whether it takes the residual)."""
    for parts, width, residual in linears:
        shape = LinearShape(sum(parts), width, torch.int8, BF16, BF16)
        for kernels in tried("multi_lora_linear", phase, shape, rows * (phase == "decoding")):
            train = phase == "pass" and not residual
            layer(BF16, rows, parts, train=train, residual=residual, width=width, on=kernels)


def tried_head(width, vocab, most=None):
    shape = LinearShape(vocab, width, BF16, BF16, FP32, head=True)
    head = describe(HalfWeight(new(vocab, width, dtype=BF16)))
    for phase, rows in (("pass", 1024), ("decoding", 128), ("backward", 1024)):
        back = phase == "backward"
        x, y = new(rows, vocab if back else width, dtype=BF16), new(rows, width if back else vocab)
        for kernels in tried("multi_lora_linear", phase, shape, rows * (phase == "decoding"))[
            :most
        ]:
            kernels.linear(x, head, back, False, None, None, [], y)


def tried_products():
    tried_layers("pass", 4099, (QKV, WIDTH, False), ((WIDTH,), WIDTH, True))
    tried_layers("decoding", 128, ((WIDTH,), WIDTH, True))
    tried_head(WIDTH, VOCAB, most=1)


def products_of_qwen3():
    tried_layers("decoding", 128, ((2048, 1024, 1024), 2048, False), ((6144, 6144), 2048, False))
    tried_head(2048, 151936)


def invariant_products():
    layer(BF16, 4099, train=True, on=INVARIANT.kernels)
    layer(BF16, 32, (WIDTH,), residual=True, on=INVARIANT.kernels)


def tried_attention():
    shape = AttentionShape(8, 4, 128, 512, 4096, 5120, 128, 128, False, 0, 0.1, 0.0)
    qkv, keys = new(4099, 6144, dtype=BF16, grad=True), new(4099).long()
    for kernels in tried("attention", "forest", HeadsShape(shape, BF16)):
        backward(attention(kernels, qkv, Forest(keys, keys, keys, keys, 2000, None), None, shape))
    pages = new_pages(TRITON.kernels, shape, 1000, BF16, qkv.device)
    for phase in ("pass", "decoding"):
        for kernels in tried("paged_attention", phase, HeadsShape(shape, BF16)):
            paged_attention(
                kernels, qkv, Places(new(32, 77).long(), keys, keys), None, shape, pages
            )


def reference_step(name, gigabytes):
    short_step(JOBS[name], CountedCard(gigabytes, architecture(), triton.JITFunction.run))


WORKLOADS = {
    "logits bf16": partial(from_logits, BF16),
    "logits fp16, soft-capped": partial(from_logits, FP16, softcap=30.0),
    "logits fp32, odd vocabulary": partial(from_logits, FP32, 50257),
    "frozen head bf16": partial(from_hidden, BF16),
    "trained head bf16": partial(from_hidden, BF16, trained=True),
    "frozen head fp16": partial(from_hidden, FP16),
    "frozen head fp32": partial(from_hidden, FP32),
    "sampling fp32": partial(sampling, FP32),
    "sampling bf16, every limit": partial(
        sampling, BF16, 50257, ban=True, top_k=50, top_p=0.9, softcap=30.0
    ),
    "short replies fp32": partial(per_token, FP32, 64, "k1"),
    "long replies bf16": partial(per_token, BF16, 4096, "k3"),
    "training bf16": partial(layer, BF16, 4099, train=True),
    "training fp16": partial(layer, FP16, 4099, train=True),
    "training fp32": partial(layer, FP32, 4099, train=True),
    "small training bf16": partial(layer, BF16, 127, train=True),
    "scoring bf16, three adapters": partial(layer, BF16, 6001, adapters=3),
    "scoring bf16, residual": partial(layer, BF16, 6001, (WIDTH,), adapters=2, residual=True),
    "decoding bf16": partial(layer, BF16, 32),
    "decoding fp16, residual": partial(layer, FP16, 32, (WIDTH,), residual=True, width=14336),
    "decoding fp32": partial(layer, FP32, 8),
    "experts training bf16": partial(mixture, BF16, 4099, train=True),
    "experts small training fp16": partial(mixture, FP16, 801, train=True),
    "experts training fp32": partial(mixture, FP32, 4099, train=True),
    "experts decoding bf16": partial(mixture, BF16, 32),
    "norm and activation bf16": partial(between_linears, BF16),
    "wide layer norm, gelu fp32": partial(between_linears, FP32, "gelu", True, 14848),
    "products that a card tries": tried_products,
    "invariant products": invariant_products,
    "attention that a card tries": tried_attention,
    "norm and activation fp16": partial(between_linears, FP16),
    "model's head fp16": partial(model_head, FP16),
    "attention bf16": partial(attending, BF16),
    "attention bf16, wide, capped": partial(attending, BF16, 256, 2, 256, False, 4096, 50.0),
    "attention bf16, capped": partial(attending, BF16, window=4096, softcap=50.0),
    "attention fp16, narrow": partial(attending, FP16, 64, 7, 64),
    "attention bf16, odd": partial(attending, BF16, 100, 1, 100),
    "attention fp32, interleaved": partial(attending, FP32, 64, 1, 32, interleaved=True),
    "attention fp32, wide": partial(attending, FP32, 256, 2, 256),
}
REAL_MODELS = {
    "Qwen3-1.7B's step": partial(reference_step, "1.7b", 80),
    "Qwen3-8B's step": partial(reference_step, "8b", 24),
    "products tried for Qwen3-1.7B": products_of_qwen3,
}
