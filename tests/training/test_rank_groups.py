"""Under tensor parallel on four ranks, data, metrics and random numbers count data shards."""

import copy
import random
from collections import OrderedDict
from contextlib import nullcontext
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from accelerator_connector import ConfigurationError, Runtime, Trainer, TrainModule, seed_everything
from accelerator_connector.strategies import DDPStrategy
from accelerator_connector.training.checkpoints import values
from tests.ranks import Cases, rank_tests
from tests.strategies.test_generation import PROMPTS, llama

torchmetrics = pytest.importorskip("torchmetrics")
pytestmark = [pytest.mark.slow, pytest.mark.preload("transformers")]
CASES = Cases()
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
ROWS = torch.arange(13.0)[:, None]


def flags(size=2):
    strategy = DDPStrategy(tensor_plan={"layer": "colwise_gather_output"} if size > 1 else None)
    return {"strategy": strategy, "tensor_parallel": size, "accelerator": "cpu"}


def of_each_rank(value):
    found = [None] * 4
    dist.all_gather_object(found, value)
    return found


class Steps:
    def __init__(self, weighs=False):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.total, self.weighs, self.noise = nn.Linear(1, 4), torchmetrics.SumMetric(), weighs, []

    def loss(self, batch):
        return self.layer(batch / 10).square().mean()

    def validation_step(self, batch, batch_idx):
        self.total.update(batch)
        self.log("total", self.total, on_step=False, on_epoch=True)
        self.log("rows", float(len(batch)), reduce_fx="sum", on_step=False, on_epoch=True, sync_dist=True)

    def training_step(self, batch, batch_idx):
        self.validation_step(batch, batch_idx)
        self.noise.append((torch.rand(()).item(), np.random.rand(), random.random()))
        return {"loss": self.loss(batch), "weight": len(batch)} if self.weighs else self.loss(batch)

    def predict_step(self, batch, batch_idx):
        return batch

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


class Model(Steps, TrainModule):
    def on_train_epoch_end(self):
        self.log("highest rank", self.global_rank, reduce_fx="max")
        if self.global_rank == 3:
            self.log("from one rank", 5, reduce_fx="sum")


def assert_trained_on(model, steps):
    plain = Model()
    optimizer = plain.configure_optimizers()
    for batch in steps:
        optimizer.zero_grad()
        plain.loss(batch).backward()
        nn.utils.clip_grad_norm_(plain.parameters(), 1.5)
        optimizer.step()
    torch.testing.assert_close(model.layer.state_dict(), plain.layer.state_dict(), atol=1e-6, rtol=0)


def trainer_for(size=2, **options):
    return Trainer(**flags(size), **{"max_epochs": 1, "gradient_clip_val": 1.5, **QUIET, **options})


def assert_counted_once(logged):
    assert (logged["rows"], logged["total"]) == (len(ROWS), ROWS.sum())


class Stream(IterableDataset):
    def __init__(self, rows, shards_itself=False):
        self.rows, self.shards_itself = rows, shards_itself

    def __iter__(self):
        return iter(self.rows)


def own_part(trainer):
    """The same batches as a loader over all rows gives this shard."""
    index, count = trainer.strategy.shard(trainer.plan)
    return Stream(torch.cat(ROWS.split(3)[index::count]), shards_itself=True)


@CASES.add
def steps_metrics_and_predictions_count_each_sample_once():
    for size, weighs, data in [(2, False, ROWS), (2, True, Stream(ROWS)), (2, False, None), (4, True, None)]:
        model, trainer = Model(weighs), trainer_for(size, global_batch_size=12)
        loader = DataLoader(own_part(trainer) if data is None else data, batch_size=3)
        trainer.fit(model, loader)
        assert_trained_on(model, ROWS.split(12))
        assert_counted_once(trainer.callback_metrics)
        assert (trainer.callback_metrics["highest rank"], trainer.callback_metrics["from one rank"]) == (3, 5)
        assert_counted_once(trainer.validate(model, loader, verbose=False)[0])
        assert torch.equal(torch.cat(trainer.predict(model, loader)), ROWS)


@CASES.add
def synchronised_batch_norm_counts_each_sample_once():
    def work(runtime):
        plain, layers = nn.BatchNorm1d(1), OrderedDict(norm=nn.BatchNorm1d(1), layer=nn.Linear(1, 4))
        model = runtime.setup(nn.Sequential(layers))
        plain(ROWS[:4])
        model(ROWS[:4].split(2)[runtime.global_rank // 2])
        torch.testing.assert_close(model.norm.running_var, plain.running_var)

    Runtime(**flags(), sync_batchnorm=True).launch(work)


class Augmented:
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return torch.tensor([index + torch.rand(()).item() + np.random.rand() + random.random()])


class Recording(Model):
    def on_train_epoch_start(self):
        if self.reseeds:
            seed_everything(10 * self.current_epoch + self.global_rank)

    def training_step(self, batch, batch_idx):
        self.noise.append(batch.tolist())
        return super().training_step(batch, batch_idx)


@CASES.add
def a_group_draws_the_same_numbers_and_other_groups_do_not():
    for seeded_alike, options in [(True, {}), (False, {}), (False, {"num_workers": 1})]:
        model, trainer = Recording(), trainer_for(max_epochs=2, use_distributed_sampler=seeded_alike or bool(options))
        model.reseeds = not seeded_alike
        seed_everything(0 if seeded_alike else trainer.global_rank)
        trainer.fit(model, DataLoader(Augmented(), batch_size=2, shuffle=True, **options))
        first, second, third, fourth = of_each_rank(model.noise)
        assert (first, third) == (second, fourth)
        assert all(one != other for one, other in zip(first, third, strict=True))


@CASES.add
def a_rank_that_draws_alone_is_refused_only_if_the_steps_use_that_generator():
    class DrawsForALog(Model):
        def on_train_batch_end(self, *_):
            if self.global_rank == 0:
                random.random()

    with pytest.raises(ConfigurationError, match=r"Ranks 0 and 1 .* python generator"):
        trainer_for().fit(DrawsForALog(), DataLoader(ROWS, batch_size=3))
    model = DrawsForALog()
    model.training_step = lambda batch, _: model.loss(batch)
    trainer_for().fit(model, DataLoader(ROWS, batch_size=3))
    assert_trained_on(model, ROWS.split(6))


@CASES.add
def data_that_is_split_by_rank_is_refused():
    class ByRank:
        def __init__(self, rank):
            self.rank, self.num_replicas = rank, 4

        def __iter__(self):
            return iter(range(self.rank, 12, 4))

    for size in (2, 4):
        rank = trainer_for(size).global_rank
        loaders = [DataLoader(Stream(ROWS[rank::4], shards_itself=True)), DataLoader(ROWS, sampler=ByRank(rank))]
        for loader in loaders:
            with pytest.raises(ConfigurationError, match=r"(?s)Ranks 0 and 1 .* first batch.*strategy\.shard"):
                trainer_for(size).fit(Model(), loader)


@CASES.add
def an_epoch_is_resumed_in_other_groups():
    for before, after, shards_itself in [(2, 2, True), (2, 1, False), (1, 4, False)]:
        loader = DataLoader(own_part(trainer_for(before)) if shards_itself else ROWS, 3 if shards_itself else before)
        first, step_rows = trainer_for(before, max_steps=1), 6 if shards_itself else 4
        with mock.patch.object(values, "_MOST_RANKS_UNPACKED", 0):
            first.fit(Model(), loader)
            first.save_checkpoint("groups.ckpt")
        model, second = Model(), trainer_for(after)
        second.fit(model, loader if shards_itself else DataLoader(ROWS, after), ckpt_path="groups.ckpt")
        assert_trained_on(model, ROWS.split(step_rows))
        assert_counted_once(second.callback_metrics)
        assert len({noise[0] for noise in of_each_rank(model.noise)}) == 4 // after


def _own_loop(size, runtime):
    model, index, count = Model(), *runtime.strategy.shard(runtime.plan)
    model, optimizer = runtime.setup(model, model.configure_optimizers())
    torch.manual_seed(runtime.global_rank)
    loader = runtime.setup_dataloaders(DataLoader(ROWS, batch_size=3))
    metric, seen = torchmetrics.SumMetric(), []
    for batch in loader:
        optimizer.zero_grad()
        runtime.backward(model.loss(batch), weight=len(batch))
        runtime.clip_gradients(model, optimizer, max_norm=1.5)
        optimizer.step()
        seen.append(runtime.gather_for_metrics(batch))
        metric.update(batch * (not loader.is_filler))
        assert len(set(of_each_rank(torch.rand(()).item()))) == count
    assert_trained_on(copy.deepcopy(model), ROWS.split(3 * count))
    assert torch.equal(torch.cat(seen), ROWS)
    assert metric.compute() == ROWS.sum()
    assert runtime.all_reduce(index + 1, "sum") == sum(range(count + 1))
    assert runtime.all_reduce(runtime.global_rank, "max") == 3
    own = torch.tensor(index + 1.0, requires_grad=True)
    (gathered := runtime.all_gather(own, sync_grads=True)).sum().backward()
    assert (gathered.tolist(), own.grad) == ([1, 2][:count], count)
    with pytest.raises(ConfigurationError, match=r"torch\.distributed\.all_gather"):
        runtime.all_gather(runtime.global_rank)


@CASES.add
def a_loop_of_ones_own_counts_data_shards():
    for size in (2, 4):
        Runtime(**flags(size)).launch(partial(_own_loop, size))


@CASES.add
def a_loop_that_splits_its_batches_by_rank_is_refused():
    def work(runtime):
        model = Model()
        model, _ = runtime.setup(model, model.configure_optimizers())
        with pytest.raises(ConfigurationError, match="the model's first input differs"):
            runtime.backward(model.loss(ROWS[runtime.global_rank :: 4]))

    Runtime(**flags()).launch(work)


@CASES.add
def groups_sample_answers_of_different_lengths():
    def work(runtime):
        index, _ = runtime.strategy.shard(runtime.plan)
        options = {"do_sample": True, "max_new_tokens": 2 + 3 * index}
        plain, model = llama().eval(), runtime.setup(llama().eval())
        torch.manual_seed(runtime.global_rank)
        with torch.no_grad():
            for prompt in runtime.setup_dataloaders(DataLoader(PROMPTS)):
                with torch.random.fork_rng():
                    expected = plain.generate(prompt, **options)
                assert torch.equal(model.generate(prompt, **options), expected)

    for strategy, degree in (("ddp", "tensor_parallel"), ("fsdp", "context_parallel"), ("ddp", "context_parallel")):
        Runtime(strategy=strategy, accelerator="cpu", **{degree: 2}).launch(work)


@CASES.add
def lightnings_sampler_and_reductions_count_data_shards():
    from accelerator_connector.integrations.lightning import connect

    lightning = pytest.importorskip("lightning")
    kind, rows = type("Model", (Steps, lightning.LightningModule), {}), ROWS[:12]
    model, trainer = kind(), lightning.Trainer(**connect(**flags()), max_epochs=1, gradient_clip_val=1.5, **QUIET)
    seed_everything(trainer.global_rank)
    trainer.fit(model, DataLoader(rows, batch_size=6))
    assert_trained_on(model, [rows])
    assert (trainer.callback_metrics["rows"], trainer.callback_metrics["total"]) == (12, rows.sum())
    assert trainer.strategy.reduce_boolean_decision(True)
    assert not trainer.strategy.reduce_boolean_decision(trainer.global_rank < 3)
    assert len({noise[0] for noise in of_each_rank(model.noise)}) == 2
    trainer = lightning.Trainer(**connect(**flags()), max_epochs=1, use_distributed_sampler=False, **QUIET)
    with pytest.raises(ConfigurationError, match="first batch differs"):
        trainer.fit(kind(), DataLoader(rows[trainer.global_rank :: 4]))
    for hook, outcome in (
        ("on_train_epoch_end", nullcontext()),
        ("on_train_batch_end", pytest.raises(ConfigurationError, match="drawn different numbers")),
    ):
        drawing = type("Drawing", (kind,), {hook: lambda self, *_: None if self.global_rank else torch.rand(1)})
        with outcome:
            lightning.Trainer(**connect(**flags()), max_epochs=1, **QUIET).fit(drawing(), DataLoader(rows, 3))


test_on_four_ranks = rank_tests(CASES, devices=4)
