"""Every causal architecture of the installed transformers, on the generic network.

Choose some with `-m slow -k NAME`, and run the failures again with `--lf`.
"""

import architectures
import pytest
import tiny

from fastppo import InputError, MultiAdapterModel

NOT_BUILT = {
    "gemma3n": "its vision tower needs timm; gemma3n_text is its text model",
    "gemma4_assistant": "a draft model, which reads another model's states and not tokens",
    "gemma4_unified_assistant": "a draft model, which reads another model's states and not tokens",
    "musicgen": "its config is that of an audio model with a text encoder",
    "musicgen_melody": "its config is that of an audio model with a text encoder",
}
"""transformers itself cannot make, save, load and run these small. No refusal may hide here."""
REFUSED = {
    "cpmant": "not causal",
    "dory": "head is not one linear",
    "prophetnet": "one state for each token",
    "reformer": "no gradient",
    "xlnet": "not causal",
}


@pytest.mark.slow
@pytest.mark.parametrize("model_type", architectures.CAUSAL)
def test_it_matches_transformers_or_is_refused_by_name(model_type, tmp_path):
    if model_type in NOT_BUILT:
        pytest.skip(NOT_BUILT[model_type])
    theirs = architectures.theirs(architectures.save(tmp_path, model_type)).requires_grad_(False)
    architectures.logprobs(theirs, [3, 4, 5])
    if model_type in REFUSED:
        with pytest.raises(InputError, match=f"{model_type}.*{REFUSED[model_type]}"):
            MultiAdapterModel.from_pretrained(tmp_path, "float32", network="generic")
        return
    model = MultiAdapterModel.from_pretrained(tmp_path, "float32", network="generic")
    tiny.randomise(model.add_adapter("policy", rank=2))
    architectures.check_scores(model, theirs)
    architectures.check_generation(model, theirs)
    architectures.check_a_step(model)


def test_nine_in_ten_are_not_refused():
    built = set(architectures.CAUSAL) - set(NOT_BUILT)
    assert len(built & set(REFUSED)) <= len(built) / 10
