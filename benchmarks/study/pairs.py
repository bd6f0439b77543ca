"""Model-labelled preference pairs: a model's own replies, ranked by the classifier."""

import fastppo
from benchmarks.results import JUDGE, LABEL

PAIRS, REPLIES, NEW_TOKENS = 1024, 4, 20


def sample_pairs(name, prompts):
    """For each of the last prompts: its best reply over its worst, its second over its third."""
    model = fastppo.MultiAdapterModel.from_pretrained(name)
    prompts = prompts[-2 * PAIRS // REPLIES :]  # each reply is in one pair
    repeated = [prompt for prompt in prompts for _ in range(REPLIES)]
    replies = model.generate(repeated, None, NEW_TOKENS, seed=0).replies
    scores = fastppo.ClassifierReward(JUDGE, LABEL)(repeated, replies).tolist()
    judged = list(zip(scores, replies, strict=True))
    for index, prompt in enumerate(prompts):
        ranked = [reply for _, reply in sorted(judged[index * REPLIES :][:REPLIES])]
        for place in range(REPLIES // 2):
            yield {"prompt": prompt, "chosen": ranked[-1 - place], "rejected": ranked[place]}
