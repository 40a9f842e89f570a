"""What a step on fake tensors shows, against what real steps in two batch sizes compute."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from accelerator_connector.sizing.step_traits import Pooling, StepTraits, traits_of


class Stepping(nn.Module):
    def __init__(self, step):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.step, self.calls = nn.Linear(6, 5), step, 0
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
    assert (found.loss is Pooling.MEAN and not found.mixes_samples) == averages.item()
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
    "a weight": (lambda model, scores, labels, index: {"loss": scores.mean(), "weight": 3}, "returns_weight"),
}


@pytest.mark.parametrize("name", STEPS)
def test_each_trait_shows_alone_and_the_model_stays_as_it_was(name):
    step, trait = STEPS[name]
    model = Stepping(step)
    assert traits_of(model, batch(), None, []) == StepTraits(loss=Pooling.MEAN, **({trait: True} if trait else {}))
    assert model.calls == 0
    assert not model.average.any()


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
