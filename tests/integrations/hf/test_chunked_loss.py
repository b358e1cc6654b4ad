"""The loss over chunks of tokens, against the model's own over all of them."""

import pytest
import torch
import transformers

import runner.tasks

pytestmark = pytest.mark.needs("language", "tables")

SIZES = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.5}


@pytest.fixture
def small_chunks(monkeypatch):
    def set_up():
        monkeypatch.setattr("runner.domains.language.token_losses._CHUNK_TOKENS", 7)
        monkeypatch.setattr("runner.domains.language.token_losses._CHUNK_LOGITS", 1)

    return set_up


@pytest.mark.parametrize("frozen_head", [False, True])
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", {}),
        ("gemma2", {"head_dim": 8, "final_logit_softcapping": 2.0}),
        ("granite", {"logits_scaling": 4.0}),
    ],
)
def test_the_loss_and_gradients_are_the_models_own(small_chunks, kind, settings, frozen_head):
    small_chunks()
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES, **settings)
    model, sizes = transformers.AutoModelForCausalLM.from_config(config), []
    model.lm_head.requires_grad_(not frozen_head)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    ids = torch.randint(3, 50, (3, 12))
    batch = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    batch["labels"] = ids.masked_fill(torch.arange(12) < 4, -100)
    plain = model(**batch).loss
    model.lm_head.register_forward_hook(lambda *call: sizes.append(call[2].shape[:-1].numel()))
    result = runner.tasks.CausalLM().fit_batch(model, batch)
    assert (result.count, sizes) == (24, [7, 7, 7, 3])
    torch.testing.assert_close(result.loss, plain)
    ours, theirs = (torch.autograd.grad(loss, weights) for loss in (result.loss, plain))
    torch.testing.assert_close(ours, theirs)
    if frozen_head and kind == "llama":
        assert len(sizes) == 4  # The backward pass computed no logits again.


@pytest.mark.slow
def test_a_run_has_the_same_metrics(project, tiny, pairs, train, small_chunks):
    import json

    rows = [row | {"share": 1 + number % 3} for number, row in enumerate(pairs)]
    project.write("qa.jsonl", "\n".join(map(json.dumps, rows)))
    words = (*tiny("llama"), "data=table", "data.path=qa.jsonl", "data.target=answer")
    words += ("task=causal_lm", "data.prompt=question", "data.weight=share", "trainer.epochs=1")
    words += ("task.loss.label_smoothing=0.1", "optimizer=sgd", "split.val=0.4")
    words += ("evaluators=[perplexity,classification_error,text_match]",)
    whole = train(*words, run="whole").metrics
    small_chunks()
    assert train(*words).metrics == pytest.approx(whole, rel=1e-5)
