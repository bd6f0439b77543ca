import random

import pytest
import tiny
import torch
import transformers

import fastppo
from fastppo import InputError, MultiAdapterModel, RewardConfig, SFTConfig
from fastppo.text.examples import Encoder
from fastppo.train.supervised.pairs import wilson_interval


def test_a_reward_adapter_learns_and_is_centred(llama):
    model, draw = MultiAdapterModel.from_pretrained(llama), random.Random(0)
    model.add_adapter("reward", head="score", seed=0)
    pairs = tiny.pairs(300, draw)
    trainer = fastppo.RewardTrainer(model, RewardConfig(learning_rate=3e-3, epochs=2))
    trainer.train(pairs[:250])
    results = trainer.evaluate(pairs[250:])
    assert (
        results["eval/accuracy_low"]
        < results["eval/accuracy"]
        <= results["eval/accuracy_high"] + 1e-9
    )
    assert results["eval/accuracy"] >= 0.9
    assert abs(results["eval/score_mean"]) < 0.3
    assert not model.adapters["reward"].trainable

    cut_off = model(torch.tensor([[1, 9, 10, 3], [1, 9, 10, 4]]), adapters="reward")[
        "reward"
    ].scores
    assert cut_off[0] > cut_off[1] + 1


def test_length_baselines(model):
    model.adapters["reward"].requires_grad_()
    longer = {"chosen": "good good", "rejected": "bad"}
    rows = [longer] * 3 + [{"chosen": "good", "rejected": "bad bad"}]
    results = fastppo.RewardTrainer(model).evaluate(rows)
    assert (results["eval/longer_baseline"], results["eval/shorter_baseline"]) == (0.75, 0.25)
    assert wilson_interval(0.9, 100) == pytest.approx((0.8256, 0.9448), abs=1e-4)


def test_pairs_that_truncation_makes_identical_are_counted(model, caplog):
    alike = {"chosen": "w1 " * 9 + "good", "rejected": "w1 " * 9 + "bad"}
    encoder = Encoder(model.text, 8)
    assert len(encoder.pairs([alike, {"chosen": "good", "rejected": "bad " * 9}])) == 1
    assert "1 pairs are identical once cut, and are left out; 1 pairs are cut" in caplog.text
    with pytest.raises(InputError, match=r"no pairs to train on.*identical"):
        encoder.pairs([alike])


def test_sft_learns_replies_only(model):
    roles = ["user", "assistant"] * 2
    chat = [{"role": role, "content": f"w{i}"} for i, role in enumerate(roles)]
    rows = [{"messages": chat}, {"prompt": "bad", "reply": "good good"}]
    model.add_adapter("sft", seed=0)
    trainer = fastppo.SFTTrainer(model, SFTConfig(epochs=40, learning_rate=5e-3))
    learned = [
        [tiny.WORDS[token] for token, kept in zip(*example, strict=True) if kept]
        for example in trainer.encoder.examples(rows)
    ]
    assert learned == [["w1", "</s>", "w3", "</s>"], ["good", "good", "</s>"]]
    before = trainer.evaluate(rows)["eval/loss"]
    trainer.train(rows)
    assert trainer.evaluate(rows)["eval/loss"] < before / 2
    assert model.generate(["bad", chat[:1]], "sft", 9, top_k=1).replies == [" good good", " w1"]


def test_a_classifier_gets_text_and_needs_its_label(tmp_path):
    config = tiny.config(id2label={0: "NEGATIVE", 1: "POSITIVE"})
    classifier = transformers.AutoModelForSequenceClassification.from_config(config).eval()
    classifier.save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    scores = fastppo.ClassifierReward(str(tmp_path), "positive")(["good w1", "bad"], [" w2", ""])
    expected = [
        classifier(torch.tensor([ids])).logits[0, 1].item() for ids in ([1, 3, 8, 9], [1, 4])
    ]
    assert scores.tolist() == pytest.approx(expected, abs=1e-5)
    with pytest.raises(InputError, match="NEGATIVE, POSITIVE"):
        fastppo.ClassifierReward(str(tmp_path))
