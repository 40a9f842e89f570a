"""What a step on fake tensors shows, against what real steps in two batch sizes compute."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from accelerator_connector.sizing.pooling import Pooling
from accelerator_connector.sizing.step_traits import StepTraits, traits_of


class Stepping(nn.Module):
    def __init__(self, step):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.step, self.calls, self.seen = nn.Linear(6, 5), step, 0, []
        self.register_buffer("average", torch.zeros(5, 6))

    def training_step(self, batch, batch_idx):
        return self.step(self, self.layer(batch["inputs"]), batch["labels"], batch_idx)


def batch():
    generator = torch.Generator().manual_seed(1)
    labels = torch.randint(5, (8, 3), generator=generator)
    labels[:3, 0], labels[:3, 1:] = 0, -100
    return {"inputs": torch.randn(8, 3, 6, generator=generator), "labels": labels}


def traits(step):
    return traits_of(Stepping(step), batch(), None, [])


def by_token(scores, labels, **options):
    return F.cross_entropy(scores.flatten(0, 1), labels.flatten(), **options)


LOSSES = {
    "squared error": lambda scores, labels: F.mse_loss(scores, torch.ones_like(scores)),
    "a class for each sample": lambda scores, labels: F.cross_entropy(scores[:, 0], labels[:, 0]),
    "two means": lambda scores, labels: scores.abs().mean() - 0.1 * scores.square().sum(-1).mean() + 1,
    "a sum over the length": lambda scores, labels: scores.square().sum() / len(scores),
    "softmax over classes": lambda scores, labels: scores.softmax(-1).square().mean(),
    "a sum": lambda scores, labels: scores.square().sum(),
    "a mean over the length": lambda scores, labels: scores.square().mean() / len(scores),
    "a mean times the length": lambda scores, labels: scores.square().mean() * len(scores) / 32,
    "the length as a tensor": lambda scores, labels: scores.square().mean() / torch.tensor(len(scores)),
    "a constant over the length": lambda scores, labels: scores.mean() + torch.ones(()) / len(scores),
    "a constant in the sum": lambda scores, labels: (scores.sum() + torch.ones(())) / len(scores),
    "by position": lambda scores, labels: (scores[:, 0, 0] * torch.arange(len(scores))).mean(),
    "picked by position": lambda scores, labels: scores[torch.arange(len(scores)), 0, labels[:, 0]].mean(),
    "group norm": lambda scores, labels: F.group_norm(scores, 3).pow(3).mean(),
    "a branch": lambda scores, labels: scores.mean() + (1 if (labels < 0).any() else 0),
    "scaled by an item": lambda scores, labels: scores.mean() / scores.max().item(),
    "scaled by a list": lambda scores, labels: scores.mean() / max(scores[:, 0, 0].tolist()),
    "tokens and samples": lambda scores, labels: by_token(scores, labels) + scores.mean(),
    "two counts": lambda scores, labels: by_token(scores, labels) + by_token(scores[:, :2], labels[:, :2]),
    "root of a mean": lambda scores, labels: scores.square().mean().sqrt(),
    "product of means": lambda scores, labels: (scores.mean((0, 1)) * scores.square().mean((0, 1))).sum(),
    "the largest": lambda scores, labels: scores.max(),
    "class weights": lambda scores, labels: F.cross_entropy(scores[:, 0], labels[:, 0], 3 ** torch.arange(5.0)),
    "tokens": by_token,
    "masked tokens": lambda scores, labels: by_token(scores, labels, reduction="sum") / (labels >= 0).sum(),
    "contrastive": lambda scores, labels: F.cross_entropy(scores[:, 0] @ scores[:, 1].T, torch.arange(len(scores))),
    "centred": lambda scores, labels: (scores - scores.mean(0)).square().mean(),
    "softmax over samples": lambda scores, labels: scores.softmax(0).square().mean(),
    "neighbours": lambda scores, labels: (scores * scores.roll(1, 0)).mean(),
    "batch norm": lambda scores, labels: F.batch_norm(scores, None, None, training=True).pow(3).mean(),
}


@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_counts_as_a_plain_mean_only_if_its_halves_average_to_it(name):
    def step(model, scores, labels, index):
        return LOSSES[name](scores, labels)

    model, whole, found = Stepping(step), batch(), traits(step)
    halves = [{key: value[part] for key, value in whole.items()} for part in (slice(4), slice(4, None))]
    averages = torch.isclose(model.training_step(whole, 0), sum(model.training_step(half, 0) for half in halves) / 2)
    assert not found.fails
    is_held = found.mixes_samples or found.uses_batch_size or found.reads_values
    assert (found.loss_averages and not is_held) == averages.item()
    assert (found.loss is Pooling.RATIO) == (name in ("class weights", "tokens", "masked tokens"))


def counts(model, scores, labels, index):
    model.calls += 1
    return scores.mean()


def averages(model, scores, labels, index):
    model.average.lerp_(model.layer.weight.detach(), 0.1)
    return scores.mean()


def penalises(model, scores, labels, index):
    (gradient,) = torch.autograd.grad(scores.tanh(), scores, torch.ones_like(scores), create_graph=True)
    return gradient.square().mean()


def attends(scores, dropout):
    return F.scaled_dot_product_attention(*[scores[:, None]] * 3, dropout_p=dropout).mean()


STEPS = {
    "nothing": (lambda model, scores, labels, index: attends(scores, 0.0), None),
    "a counter": (counts, "keeps_state"),
    "a moving average": (averages, "keeps_state"),
    "a schedule": (lambda model, scores, labels, index: scores.mean() * min(1, index / 10), "reads_index"),
    "every other batch": (lambda model, scores, labels, index: scores.mean() * (1 + index % 2), "reads_index"),
    "dropout": (lambda model, scores, labels, index: F.dropout(scores).mean(), "draws"),
    "dropout in attention": (lambda model, scores, labels, index: attends(scores, 0.1), "draws"),
    "a gradient penalty": (penalises, "differentiates"),
    "a fixed weight": (lambda model, scores, labels, index: {"loss": scores.mean(), "weight": 3}, "uses_batch_size"),
    "a list": (lambda model, scores, labels, index: model.seen.append(0) or scores.mean(), "keeps_state"),
}


@pytest.mark.parametrize("name", STEPS)
def test_each_trait_shows_alone_and_the_model_stays_as_it_was(name):
    step, trait = STEPS[name]
    model = Stepping(step)
    assert traits_of(model, batch(), None, []) == StepTraits(
        loss=Pooling.MEAN, loss_averages=True, **({trait: True} if trait else {})
    )
    assert model.calls == 0
    assert not model.average.any()


@pytest.mark.parametrize("by_tokens", [False, True])
@pytest.mark.parametrize("counts_tokens", [False, True])
def test_a_weight_must_be_the_kind_of_count_that_the_loss_has(by_tokens, counts_tokens):
    def step(model, scores, labels, index):
        loss = by_token(scores, labels) if by_tokens else scores.mean()
        weight = (labels >= 0).sum() if counts_tokens else len(labels)
        model.log("loss", loss, batch_size=weight)
        return {"loss": loss, "weight": weight}

    found = traits(step)
    assert found.loss_averages == (found.uneven_log is None) == (by_tokens == counts_tokens)
    assert not found.uses_batch_size


#: Whether the logged result is the same in any batches.
LOGS = {
    "a mean": (True, lambda model, scores: model.log("x", (scores > 0).float().mean(), on_epoch=True)),
    "constants": (True, lambda model, scores: model.log_dict({"x": 0.1, "y": model.layer.weight.norm()})),
    "a sum": (False, lambda model, scores: model.log("x", scores.mean(), reduce_fx="sum")),
    "the worst": (False, lambda model, scores: model.log("x", scores.mean(), False, None, False, True, "max")),
    "a perplexity": (False, lambda model, scores: model.log_dict({"x": scores.mean().exp()})),
    "a count": (False, lambda model, scores: model.log("x", (scores > 0).sum())),
    "the length": (False, lambda model, scores: model.log("x", len(scores))),
    # A torchmetrics object.
    "of samples": (True, lambda model, scores: (model.metric(scores), model.log("x", model.metric, on_step=False))),
    "of a mean": (False, lambda model, scores: model.metric.update(scores.mean())),
    "for each step": (False, lambda model, scores: (model.metric(scores), model.log("x", model.metric))),
    "a metric's result": (False, lambda model, scores: model.log("x", model.metric(scores))),
}  # fmt: skip


@pytest.mark.parametrize("name", LOGS)
def test_only_means_and_constants_are_logged_alike_in_any_batches(name):
    is_even, log = LOGS[name]
    model = Stepping(lambda model, scores, labels, index: (log(model, scores), scores.mean())[1])
    model.metric = pytest.importorskip("torchmetrics").MeanMetric()
    found = traits_of(model, batch(), None, [model.metric])
    assert not (found.fails or found.keeps_state)
    assert (found.uneven_log is None and not found.uses_batch_size) == is_even
    assert model.metric.update_count == 0


def test_a_step_that_has_its_batch_size_written_in_fails():
    assert traits(lambda model, scores, labels, index: scores.view(8, 15).mean()).fails


def test_a_hugging_face_model_only_has_a_mean_over_tokens():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = Stepping(None)
    model.net = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=32, **sizes))
    model.training_step = lambda batch: model.net(**batch).loss
    ids = torch.zeros(2, 8, dtype=torch.int64)
    example = {"input_ids": ids, "labels": ids, "attention_mask": ids + 1}
    assert traits_of(model, example, "bf16-mixed", []) == StepTraits(loss=Pooling.RATIO)
