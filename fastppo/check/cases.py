"""The table. Sizes are odd on purpose: they leave a tail after every vector, block and tile."""

from collections.abc import Callable, Sequence
from functools import partial

import torch

from fastppo.check import attention_calls as heads
from fastppo.check import expert_calls as mixture
from fastppo.check import layer_calls as layer
from fastppo.check import token_calls as token
from fastppo.check import vocab_calls as vocab
from fastppo.check.runner import Case, Outputs

ALL = (torch.float32, torch.bfloat16, torch.float16)
CASES: list[Case] = []
_OP_OF: dict[Callable[..., Outputs], str] = {
    layer.decoder_linear: "multi_lora_linear",
    layer.gradients_in_place: "multi_lora_linear",
    layer.norm_of_stream: "norm",
}


def add(
    call: Callable[..., Outputs],
    name: str,
    dtypes: Sequence[torch.dtype] = (torch.float32,),
    tolerance: float = 0.0,
    **options: object,
) -> None:
    run = partial(call, **options)
    cpu_only = "int8 activations are for the CPU" if options.get("activations") == "int8" else ""
    if options.get("half_kv"):
        cpu_only = "a GPU's keys and values have 16 bits already"
    op = _OP_OF.get(call, call.__name__)
    CASES.extend(Case(op, name, run, dtype, tolerance, cpu_only) for dtype in dtypes)


for call in (vocab.logprobs, vocab.kl_exact):
    add(call, "sliced", ALL, shape=(2, 3, 1031), layout="sliced", masked=True, temperature=0.7)
    add(call, "strided", ALL, shape=(3, 77), layout="strided")
    add(call, "low", shape=(4, 257), offset=-30)
    add(call, "low-softcap", shape=(4, 257), offset=-30, softcap=30.0)
    add(call, "leading-inf", shape=(3, 5003), leading_inf=4200)
    add(call, "large-vocabulary", shape=(3, 50257), offset=-100)
    add(call, "one-row", shape=(5,))
    add(call, "empty", shape=(0, 9))
add(vocab.logprobs, "no-entropy", shape=(5, 333), entropy=False, masked=True)
add(vocab.logprobs, "long-rows", ALL, shape=(3, 9001), softcap=20.0, temperature=1.3)

for head in (vocab.linear_logprobs, vocab.linear_kl_exact):
    add(head, "frozen", ALL, shape=(2, 7, 45), vocab=259, masked=True, temperature=0.7)
    add(head, "trained", ALL, shape=(9, 33), vocab=131, trained=True, softcap=3.0)
    add(head, "strided", shape=(5, 19), vocab=70, layout="strided")
    add(head, "deep", shape=(7, 801), vocab=803)
    add(head, "narrow", shape=(7, 19), vocab=531)
    add(head, "int8-head", shape=(7, 45), vocab=131, stored="int8")
    add(head, "empty", shape=(0, 8), vocab=9)
    # Activations and gradients are rounded to 14 bits too.
    add(head, "int16-head", tolerance=5e-4, shape=(13, 77), vocab=1631, stored="int16")
    # A GPU rounds the float32 hidden states to such a head's dtype.
    add(head, "float16-head", tolerance=2e-3, shape=(7, 45), vocab=131, stored="float16")
for stored, limit in (("float16", 2e-3), ("bfloat16", 1.6e-2)):
    rounded = partial(add, vocab.linear_logprobs, tolerance=limit, stored=stored, entropy=False)
    rounded(f"two-products-{stored}-head", shape=(7, 45), vocab=131)
# Backward is in int8. Under a soft cap the logits' gradient does not add up to 0.
coarse = partial(add, vocab.linear_logprobs, tolerance=2e-2, stored="int16-and-int8", entropy=False)
coarse("int8-backward", shape=(13, 77), vocab=1631)
coarse("int8-backward-softcap", shape=(13, 77), vocab=1631, softcap=6.0)
add(vocab.linear_logprobs, "two-products", ALL, shape=(13, 45), vocab=259, entropy=False)

add(vocab.sample, "plain", ALL, shape=(2, 9, 1031), layout="sliced", temperature=0.7)
add(vocab.sample, "top-k", shape=(17, 517), top_k=11)
add(vocab.sample, "top-p", shape=(17, 517), top_p=0.8, softcap=5.0)
add(vocab.sample, "min-p", shape=(17, 517), min_p=0.1, top_p=0.95, temperature=1.3)
add(vocab.sample, "greedy", shape=(5, 301), temperature=0, vocab_size=277, ban=True)
add(vocab.sample, "all-limits", shape=(17, 300), top_k=40, top_p=0.9, vocab_size=277, ban=True)
add(vocab.sample, "leading-inf", shape=(5, 2111), leading_inf=1500)
add(vocab.sample, "several-blocks", shape=(7, 9001), vocab_size=8999, ban=True)
add(vocab.sample, "last-block", shape=(9, 4201), leading_inf=4100, ban=True)
add(vocab.sample, "greedy", shape=(5, 4201), top_k=1, softcap=30.0, ban=True)
add(vocab.sample, "empty", shape=(0, 9))

for kind in ("k1", "k2", "k3", "abs"):
    add(token.kl_estimate, kind, ALL, shape=(3, 37), kind=kind, layout="sliced")
    add(token.advantages, kind, shape=(5, 37), kind=kind)
losses = token.value_loss, token.policy_loss
for per_token in (token.kl_estimate, token.gae, token.whiten, token.advantages, *losses):
    add(per_token, "gaps", ALL, shape=(2, 3, 45), layout="sliced")
    add(per_token, "strided", shape=(3, 21), layout="strided", mask_dtype=torch.float32)
    add(per_token, "long", shape=(9, 2311), mask_dtype=torch.int64)
    add(per_token, "no-mask", shape=(19,), live=None)
    add(per_token, "one-token", shape=(2, 5), live=1)
    add(per_token, "no-token", shape=(2, 5), live=0)
    add(per_token, "empty", shape=(0, 5))
for per_token in (token.kl_estimate, token.gae, token.whiten, token.advantages):
    add(per_token, "aligned", ALL, shape=(3, 268))
add(token.whiten, "keep-mean-biased", shape=(4, 33), keep_mean=True, unbiased=False)
add(token.whiten, "high-mean", shape=(5, 1201), offset=1e5)
add(token.value_loss, "options", shape=(4, 33), weighted=True, token_count=500)
add(token.value_loss, "unclipped", shape=(4, 33), clip=None)
add(token.value_loss, "no-gradient", shape=(4, 33), grad=False)
for kind, high in (("clip", 0.28), ("gspo", 0.03), ("cispo", 1.2)):
    policy = partial(add, token.policy_loss, kind=kind, clip=0.04, clip_high=high)
    policy(f"{kind}-token", shape=(7, 33), weights="token", token_count=500)
    policy(f"{kind}-reply", shape=(7, 33), weights="reply", aggregation="reply", layout="strided")
    policy(f"{kind}-constant", shape=(7, 33), gains="reply", aggregation="constant", max_tokens=40)
    policy(f"{kind}-long-replies", shape=(3, 2311), aggregation="reply", reply_count=11)
    policy(f"{kind}-empty-replies", shape=(5, 9), live=11, aggregation="reply")
add(token.policy_loss, "gspo-gaps", ALL, shape=(2, 3, 45), kind="gspo", layout="sliced")
add(
    token.policy_loss,
    "gspo-equal-terms",
    shape=(9, 7),
    kind="gspo",
    clip=0.04,
    gains="reply",
    weights="reply",
    live=45,
)
add(token.policy_loss, "gspo-no-mask", shape=(19,), kind="gspo", live=None)
add(token.policy_loss, "no-gradient", shape=(4, 33), kind="gspo", grad=False)
add(token.policy_loss, "no-column", shape=(3, 0))

linear = layer.multi_lora_linear
for mode in ("int8", "float"):
    add(linear, f"{mode}-activations", ALL, shape=(3, 7, 75), out=101, activations=mode)
    add(linear, f"{mode}-one-token", shape=(1, 64), out=96, activations=mode)
    add(linear, f"{mode}-deep", shape=(7, 3207), out=35, activations=mode)
    add(linear, f"{mode}-wide", shape=(27, 45), out=3171, activations=mode)
    add(linear, f"{mode}-tall", shape=(611, 37), out=35, activations=mode, layout="sliced")
    add(linear, f"{mode}-no-adapter", shape=(5, 40), out=33, ranks=(), activations=mode)
    add(linear, f"{mode}-empty", shape=(0, 40), out=33, activations=mode)
add(linear, "decode", ALL, shape=(35, 528), out=36, ranks=(19,), activations="float")
add(linear, "float-weight", ALL, shape=(11, 75), out=45, stored="tensor", layout="strided")
add(linear, "tiled-weight", ALL, shape=(11, 75), out=45, stored="tiled")
add(linear, "many-adapters", shape=(67, 40), out=33, ranks=(1, 2, 5) * 5, activations="float")
add(layer.decoder_linear, "joined", ALL, rows=45, width=75, parts=(70, 19, 33))
add(layer.decoder_linear, "joined-tall", ALL[2:], rows=301, width=21, parts=(139,))
add(layer.decoder_linear, "joined-decoding", ALL, rows=7, width=1171, parts=(21, 35), grad=False)
add(layer.decoder_linear, "aligned", ALL[1:2], rows=71, width=96, parts=(48, 16))
add(layer.decoder_linear, "aligned-decoding", ALL[1:2], rows=7, width=96, parts=(48,), grad=False)
# A GPU may round the factors to x's dtype here.
alone = partial(add, layer.decoder_linear, rows=7, width=301, grad=False, one_adapter=True)
alone("one-adapter-decoding", ALL[1:2], 8e-3, parts=(64, 35))
alone("one-adapter-decoding", ALL[2:], 1e-3, parts=(21,))
add(layer.gradients_in_place, "in-place", ALL[1:2], rows=67, linears=2)
add(layer.gradients_in_place, "in-place-many", rows=3, linears=8)

grouped = mixture.grouped_linear
for mode in ("float", "int8"):
    add(grouped, f"{mode}-activations", ALL, tokens=37, stack=(5, 45, 75), activations=mode)
    add(grouped, f"{mode}-one-token", tokens=1, stack=(9, 33, 801), top_k=7, activations=mode)
    add(grouped, f"{mode}-tall", tokens=211, stack=(3, 35, 37), by_pair=True, activations=mode)
    add(grouped, f"{mode}-many", tokens=23, stack=(31, 64, 96), top_k=9, activations=mode)
add(grouped, "tiled-weight", ALL[1:2], tokens=11, stack=(3, 45, 37), stored="tiled")
add(grouped, "lora-down", ALL, tokens=41, stack=(3, 5, 139), stored="tensor")
add(grouped, "lora-up", ALL, tokens=9, stack=(5, 75, 19), stored="transposed", by_pair=True)
add(grouped, "empty", tokens=0, stack=(3, 9, 8), stored="tensor")
add(mixture.router, "normalised", ALL, tokens=5, experts=11, top_k=3, normalise=True)
add(mixture.router, "many", tokens=3, experts=131, top_k=19, normalise=False, width=1031)
add(mixture.router, "all", tokens=3, experts=2, top_k=2, normalise=False, residual=False)
add(mixture.router, "empty", tokens=0, experts=5, top_k=1, normalise=True)

add(layer.norm, "rms", width=77, center=False)
add(layer.norm, "layer", width=1031, center=True)
add(layer.norm, "heads", ALL[1:], width=40, center=True)
add(layer.norm, "stream", ALL[1:2], width=2051, center=False, stream=True)
add(layer.norm_of_stream, "branch", ALL, width=77, center=False)
add(layer.activation, "wide", ALL[1:], kind="silu", gated=True, width=2062)
for kind in ("silu", "gelu_tanh", "gelu", "relu"):
    add(layer.activation, kind, kind=kind, gated=False)
    add(layer.activation, f"gated-{kind}", kind=kind, gated=True)

forest, paged = heads.attention, heads.paged_attention
add(forest, "grouped", lengths=(1, 37, 0, 70), group=3, head_dim=64, rotary_dim=64)
add(forest, "no-rotary", lengths=(33, 5), group=1, head_dim=20, rotary_dim=0)
add(forest, "window-softcap", lengths=(75, 9), window=11, softcap=2.0)
add(forest, "interleaved", lengths=(19,), rotary_dim=6, interleaved=True, by_head=True)
add(forest, "empty", lengths=(0,))
add(forest, "forest", lengths=(150, 170, 141, 141, 60, 9), shared=(133, 140, 141, 7), group=3)
add(forest, "forest-window", lengths=(45, 50, 38), shared=(33, 5), window=11, softcap=2.0)
add(forest, "past", lengths=(20, 25, 3), shared=(9,), past=37, copies=2, by_head=True)
add(forest, "past-window", lengths=(140, 5), past=19, window=23, rotary_dim=0)
add(paged, "window", lengths=(40, 3, 33), window=35)
add(paged, "shared", lengths=(70, 65, 99, 66), shared_pages=2, group=3, softcap=2.0)
add(paged, "shared-window", lengths=(37, 75), shared_pages=1, window=9, interleaved=True)
add(forest, "normed", lengths=(9, 12), shared=(5,), past=3, normed=True)
add(paged, "normed", lengths=(7, 3), normed=True, interleaved=True)
# A key that is within an error of float32 from a tie rounds the other way.
add(forest, "half-kv", tolerance=1e-3, lengths=(40, 45), shared=(33,), past=5, half_kv=True)
add(paged, "half-kv", tolerance=1e-3, lengths=(40, 35), shared_pages=1, half_kv=True)
# In half precision, the rotated heads and the softmax are rounded on the way, as is the result.
half = partial(add, dtypes=ALL[1:2], tolerance=2e-2)
half(forest, "packed", lengths=(1, 37, 0, 20), head_dim=64, rotary_dim=64)
half(forest, "packed-window", lengths=(29, 5), window=11, by_head=True)
half(forest, "forest", lengths=(30, 41, 9), shared=(17, 3), past=21, head_dim=64, rotary_dim=64)
half(forest, "normed", lengths=(9, 12), shared=(5,), past=3, normed=True)
half(paged, "wide-group", lengths=(5, 2), group=17, softcap=2.0)
half(paged, "long", lengths=(150, 70), shared_pages=2, head_dim=64, rotary_dim=64, window=100)
add(paged, "shared", ALL[2:], 3e-3, lengths=(37, 34), shared_pages=1, group=3, normed=True)

OPS = list(dict.fromkeys(case.op for case in CASES))
