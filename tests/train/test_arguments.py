"""The library takes what people hand it, and refuses the rest in one line."""

import json
from pathlib import Path

import peft
import pytest
import tiny
import torch
import transformers

import fastppo
from fastppo import DPOTrainer, InputError, MultiAdapterModel, PPOConfig, PPOTrainer, SFTTrainer

TURN = [{"role": "user", "content": "w1"}]
SMALL = PPOConfig(steps=1, batch_size=2, max_new_tokens=3)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"target_modules": "all-linear", "r": 3, "lora_alpha": 5, "use_rslora": True},
        {"target_modules": r".*\.1\.mlp\.(up|down)_proj", "init_lora_weights": "gaussian"},
        {"target_modules": ["k_proj", "o_proj", "c_attn"], "layers_to_transform": 0},
        {"target_modules": "all-linear", "exclude_modules": ["gate_proj"]},
        {"rank_pattern": {"1.self_attn.q_proj": 2}, "alpha_pattern": {"v_proj": 3}},
    ],
)
def test_a_lora_config_gives_the_adapter_that_peft_makes(llama, model, options):
    ours = model.add_adapter("new", peft.LoraConfig(**options))
    base = transformers.AutoModelForCausalLM.from_pretrained(llama)
    peft.get_peft_model(base, peft.LoraConfig(**options))
    layers = {x: y for x, y in base.named_modules() if isinstance(y, peft.tuners.lora.LoraLayer)}
    expected = {name: (x.r["default"], x.scaling["default"]) for name, x in layers.items()}
    assert {name: (x.rank, x.scale) for name, x in ours.pairs.items()} == expected
    spreads = (
        torch.cat([x.down.flatten() for x in ours.pairs.values()]).std().item(),
        torch.cat([x.lora_A.default.weight.flatten() for x in layers.values()]).std().item(),
    )
    assert spreads[0] == pytest.approx(spreads[1], rel=0.1)
    assert not any(x.up.any() for x in ours.pairs.values())


def test_all_linear_is_the_default_and_a_classifiers_config_has_a_score_head(model):
    made = [
        model.add_adapter("a", "all-linear"),
        model.add_adapter("b", targets="all-linear"),
        model.add_adapter("c", targets=["all-linear"]),
    ]
    assert [list(x.pairs) for x in made] == [list(model.add_adapter("d").pairs)] * 3
    assert model.add_adapter("e", peft.LoraConfig(task_type="SEQ_CLS")).kind == "score"


def test_experts_get_lora_only_where_they_are_named():
    model = MultiAdapterModel.from_config(tiny.config("qwen3_moe"))
    linears, mixtures = set(model.network.shapes), set(model.network.mixture_shapes)
    named = {x for x in mixtures if x.endswith("experts.down_proj")}
    config = peft.LoraConfig(target_modules="all-linear", target_parameters=["experts.down_proj"])
    assert set(model.add_adapter("a", "all-linear").pairs) == linears
    assert set(model.add_adapter("b", config).pairs) == linears | named != linears
    both = model.add_adapter("c", targets=["all-linear", "experts.down_proj"])
    assert set(both.pairs) == linears | named


def test_one_prompt_is_a_batch_of_one(model):
    expected = model.generate([TURN], max_new_tokens=4, seed=0)
    (ids,) = expected.prompt_ids
    for prompt in (TURN, ids, torch.tensor(ids), torch.tensor([ids]), iter([TURN])):
        assert model.generate(prompt, max_new_tokens=4, seed=0).reply_ids == expected.reply_ids


def test_a_path_is_read_as_the_commands_read_it(model, tmp_path, caplog):
    path = tmp_path / "rows.csv"
    path.write_text("prompt;chosen;rejected\nw1;good;bad\nw2;w3;w3\n")
    pair = {"prompt": TURN, "chosen": "good", "rejected": "bad"}
    dpo, sft = DPOTrainer(model), SFTTrainer(model, adapter="policy")
    ppo = PPOTrainer(model, SMALL)
    assert dpo.evaluate(path) == dpo.evaluate([pair])
    assert "rows left out: 1 (identical pair)" in caplog.text
    other = [{"role": "user", "content": "w2"}]
    examples = [{"prompt": TURN, "reply": "good"}, {"prompt": other, "reply": "w3"}]
    assert sft.evaluate(str(path)) == sft.evaluate(examples)
    assert ppo.evaluate(path) == ppo.evaluate([TURN, other])
    for trainer, record in ((ppo, "config.json"), (dpo, "run.json")):
        out = tmp_path / record.removesuffix(".json")
        assert len(trainer.train(path, out=out, eval_rows=str(path))) == 1
        assert json.loads((out / record).read_text())["settings"]["chat_template"] is True


def lora(**options):
    return lambda m: m.add_adapter("new", peft.LoraConfig(**options))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lora(use_dora=True), "use_dora=True"),
        (lora(bias="all"), "bias='all'"),
        (lora(init_lora_weights=False), "make that adapter with PEFT"),
        (lora(modules_to_save=["lm_head"]), "'lm_head' in modules_to_save"),
        (lora(target_modules=["q_proj", "embed_tokens"]), "LoRA on 'embed_tokens'"),
        (lora(target_modules=".*(q_proj|head)"), "LoRA on 'lm_head'"),
        (lora(target_modules=["query"]), "match no layer; this model has q_proj"),
        (lora(target_parameters=["experts.w1"]), "only the routers and experts"),
        (lambda m: m.add_adapter("new", peft.IA3Config()), "use a plain LoraConfig"),
        (lambda m: m.add_adapter("new", peft.LoraConfig(), alpha=3), "its own alpha"),
        (lambda m: m.add_adapter(peft.LoraConfig()), "name is of the type LoraConfig from peft"),
        (lambda m: m.add_adapter("new", {"r": 8}), "rank is of the type dict"),
        (lambda m: m.add_adapter("new", 8.0), "must be a whole number"),
        (lambda m: m.load_adapter("new", m.adapter("policy")), "the path of a saved adapter"),
        (lambda m: m.from_pretrained(torch.nn.Linear(1, 1)), "a name on the Hub or a folder"),
        (lambda m: m.from_config("gpt2"), "a config of transformers"),
        (lambda m: m([[1, 2]]), "input_ids is of the type list"),
        (lambda m: m.generate(TURN[0]), "prompts is of the type dict"),
        (lambda m: m.generate(m.tokenizer(["w1"])), "of the type BatchEncoding"),
        (lambda m: m.generate([{"prompt": "w1"}]), "needs a role and content"),
        (lambda m: m.generate([["w1", "w2"]]), "must be a text, a list of messages or token ids"),
        (lambda m: m(torch.tensor([[1, 2]]), [[1, 1]]), "attention_mask is of the type list"),
        (lambda m: fastppo.logprobs(torch.ones(1, 2), [0]), "targets is of the type list"),
        (lambda m: fastppo.Rollout.from_tokens(["w1"], ["w2"]), "encode texts first"),
        (lambda m: m.save_adapter("policy", None), "must be a path"),
        (lambda m: m.generate("w1", 5), "adapter is of the type int"),
        (lambda m: m.generate(None), "prompts is of the type NoneType"),
        (lambda m: PPOTrainer("gpt2"), "must be a MultiAdapterModel"),
        (lambda m: PPOTrainer(m, {"steps": 1}), "must be a fastppo.PPOConfig"),
        (lambda m: DPOTrainer(m, fastppo.SFTConfig()), "must be a fastppo.DPOConfig"),
        (lambda m: fastppo.RewardTrainer(torch.nn.Linear(1, 1)), "type Linear from torch"),
        (lambda m: PPOTrainer(m, SMALL).train("The film was"), "no file 'The film was'"),
        (lambda m: PPOTrainer(m, SMALL).rollout("The film was"), "or a list of prompts"),
        (lambda m: PPOTrainer(m, SMALL).train({"train": ["w1"]}), "one split of a data set"),
        (lambda m: PPOTrainer(m, SMALL).train(["w1", None]), "prompt 1: a prompt is None"),
        (lambda m: PPOTrainer(m, SMALL).train(["w1"], "run"), "give a folder as out="),
        (lambda m: PPOTrainer(m, SMALL).step(["w1"]), "must be a Rollout"),
        (lambda m: DPOTrainer(m).train(3), "a list of rows, or a path"),
        (lambda m: DPOTrainer(m).train([("good", "bad")]), "row 0: the row is of the type tuple"),
        (lambda m: DPOTrainer(m).load_state_dict(Path("run")), "what state_dict gave"),
    ],
)
def test_anything_else_gets_one_line(shared, call, message):
    with pytest.raises(InputError, match=message) as caught:
        call(shared)
    assert "\n" not in str(caught.value)


@pytest.fixture(scope="module")
def shared(llama):
    model = MultiAdapterModel.from_pretrained(llama)
    model.add_adapter("policy", 2)
    model.add_adapter("reward", 2, head="score").requires_grad_(False)
    return model
