"""A fit under the layout that `auto` chooses has the steps, and ends with the weights, of a plain loop."""

import copy
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, default_collate

from accelerator_connector import ConfigurationError, Machine
from accelerator_connector.selection.catalog import STRATEGIES
from accelerator_connector.selection.degrees import Degrees
from accelerator_connector.selection.speed import choice
from accelerator_connector.selection.speed.layouts import Layout
from accelerator_connector.sizing.check import chosen_batch_size
from accelerator_connector.training.callbacks import Callback, ModelCheckpoint
from tests.helpers import Regression, assert_same_weights, dataset, loader, quiet_trainer, train_plainly
from tests.processes import python
from tests.ranks import rank_tests
from tests.strategies.model_parallel.models import PLAIN_PLAN, Plain, Task, pretrained, samples

pytestmark = pytest.mark.timeout(300)

H100 = Machine(device_name="H100", device_memory="80GB")


def auto_trainer(**arguments):
    return quiet_trainer(**{"machine": H100, "global_batch_size": 8, **arguments})


def with_example(model, batch):
    model.example_batch = batch
    return model


def regression(kind=Regression, **options):
    return with_example(kind(**options), next(iter(loader(3))))


def real_batch_sizes(layer):
    """A list that fills as `layer` trains."""
    sizes, forward = [], layer.forward

    def noting(*args, **kwargs):
        inputs = [*args, *kwargs.values()][0]
        if torch.is_grad_enabled() and type(inputs) is torch.Tensor:
            sizes.append(len(inputs))
        return forward(*args, **kwargs)

    layer.forward = noting
    return sizes


# One process.


def test_auto_takes_larger_batches_and_leaves_the_loader_alone(capsys):
    def shuffled(size):
        return loader(size, samples=29, shuffle=True, generator=torch.Generator().manual_seed(3))

    model, trainer, given = regression(), auto_trainer(max_epochs=2), shuffled(2)
    sizes = real_batch_sizes(model.layers)
    trainer.fit(model, given)
    assert sizes == [8, 8, 8, 5] * 2
    # A schedule may compute with these at any time.
    assert (trainer.num_training_batches, trainer.accumulate_grad_batches, trainer.is_last_batch) == (15, 4, True)
    assert trainer.estimated_stepping_batches == trainer.global_step == 8
    assert (given.batch_size, len(given)) == (2, 15)
    assert "batch_size=8" in capsys.readouterr().err
    assert_same_weights(model, train_plainly(Regression(), shuffled(8), epochs=2))


def test_without_a_global_batch_size_it_only_advises(capsys):
    trainer = auto_trainer(global_batch_size=None, accumulate_grad_batches=4)
    trainer.fit(regression(), loader(2))
    assert (trainer.plan.memory.layout.batch_size, trainer.num_training_batches) == (2, 12)
    assert "batch_size=8" in capsys.readouterr().err


class NotesValidations(Regression):
    def on_validation_start(self):
        self.steps.append(self.global_step)


@pytest.mark.parametrize(
    "settings",
    [
        {"limit_train_batches": 7, "val_check_interval": 3},
        {"limit_train_batches": 0.7, "val_check_interval": 0.5},
        {"val_check_interval": 8},
        {"val_check_interval": 5},
        {"val_check_interval": 17, "check_val_every_n_epoch": None},
    ],
)
def test_settings_still_count_the_users_batches(settings):
    models = []
    for strategy in ("auto", "single_device"):
        model, trainer = regression(NotesValidations), auto_trainer(strategy=strategy, max_epochs=3, **settings)
        model.steps = []
        trainer.fit(model, loader(2, samples=29), loader())
        assert chosen_batch_size(trainer.plan) == (8 if strategy == "auto" else None)
        assert (trainer.plan.memory.ranking is None) == (strategy != "auto")  # Its options may not be picklable.
        models.append(model)
    assert models[0].steps == models[1].steps != []
    assert_same_weights(*models)


def test_a_layouts_flags_in_a_script_train_on_the_same_samples():
    def fit(batch_size=2, limit_train_batches=8, val_check_interval=4, **flags):
        model = regression(NotesValidations)
        model.steps = []
        counts = {"limit_train_batches": limit_train_batches, "val_check_interval": val_check_interval}
        trainer = auto_trainer(max_epochs=2, **counts, **flags)
        trainer.fit(model, loader(batch_size, samples=29), loader())
        return model, trainer.plan.memory.ranking

    flags = next(row.flags for row in fit()[1].rows if row.allowed and row.layout.batch_size == 8)
    model, _ = fit(**eval(f"dict({flags})"))
    assert model.steps == [1, 2, 3, 4]
    assert_same_weights(model, train_plainly(Regression(), list(loader(8, samples=29))[:2], epochs=2))


@pytest.mark.parametrize(
    ("settings", "drop_last", "expected"),
    [
        ({"limit_train_batches": 8}, False, "limit_train_batches=2, batch_size=8"),
        ({"limit_train_batches": 7}, False, "what limit_train_batches covers may differ"),
        ({"limit_train_batches": 0.5}, True, "what limit_train_batches or drop_last covers may differ"),
    ],
)
def test_advice_of_other_batches_says_what_else_changes(settings, drop_last, expected, capsys):
    trainer = auto_trainer(global_batch_size=None, accumulate_grad_batches=4, **settings)
    trainer.fit(regression(), loader(2, drop_last=drop_last))
    text = " ".join(capsys.readouterr().err.split())
    assert expected in text
    assert ("may differ" in text) == ("may differ" in expected)


@pytest.mark.parametrize("strategies", [("auto", "auto"), ("auto", "single_device"), ("single_device", "auto")])
def test_a_fit_resumes_within_an_epoch_under_either_layout(strategies):
    def fit(strategy, ckpt_path=None, **settings):
        model = regression(NotesValidations)
        model.steps = []
        given = loader(2, samples=29, shuffle=True, drop_last=True, generator=torch.Generator().manual_seed(3))
        trainer = auto_trainer(strategy=strategy, max_epochs=2, val_check_interval=12, **settings)
        trainer.fit(model, given, loader(), ckpt_path=ckpt_path)
        return trainer, model

    fit(strategies[0], max_steps=2)[0].save_checkpoint("early.ckpt")
    _, model = fit(strategies[1], "early.ckpt")
    generator = torch.Generator().manual_seed(3)
    plain = loader(2, samples=29, shuffle=True, drop_last=True, generator=generator)
    epochs = [default_collate([row for batch in plain for row in zip(*batch, strict=True)]) for _ in range(2)]
    steps = [batch for epoch in epochs for batch in zip(*(one.split(8) for one in epoch), strict=True)]
    assert_same_weights(model, train_plainly(Regression(), steps))
    assert model.steps == [3, 7]


@pytest.mark.parametrize("global_batch_size", [None, 12])
def test_a_forced_layout_runs_as_a_loader_with_its_batch_size(global_batch_size):
    model, trainer = Regression(), quiet_trainer(global_batch_size=global_batch_size)
    trainer._state.forced_layout = Layout(STRATEGIES["ddp"], Degrees(), 6, 2)
    trainer.fit(model, loader(4, samples=29, drop_last=True))
    assert trainer._state.batching[:3] == (6, 2, global_batch_size)
    assert trainer.num_training_batches == 4
    assert_same_weights(model, train_plainly(Regression(), loader(12, samples=29, drop_last=True)))
    with pytest.raises(ConfigurationError, match="list cannot be read in batches of 6"):
        trainer.fit(model, list(loader()))


def changed(**methods):
    return regression(type("Changed", (Regression,), methods))


class Stream(IterableDataset):
    def __iter__(self):
        return iter(dataset())


class Doubling(DataLoader):
    def __iter__(self):
        return ([2 * inputs, targets] for inputs, targets in super().__iter__())


def with_generator():
    data = dataset()
    data.noise = np.random.default_rng()
    return DataLoader(data, 2)


def with_forward_hook():
    model = regression()
    model.layers[0].register_forward_hook(lambda *_: None)
    return model


def optimizing_by_hand():
    def training_step(self, batch):
        self.manual_backward(self.loss(batch))
        self.optimizers().step()

    return changed(automatic_optimization=False, training_step=training_step)


def stepping(step):
    return {"model": lambda: changed(training_step=step)}


def weighing(self, batch):
    return {"loss": self.loss(batch), "weight": len(batch[0])}


def counting(self, batch):
    self.calls = getattr(self, "calls", 0) + 1
    return self.loss(batch)


def penalised(self, batch):
    outputs = self(inputs := batch[0].requires_grad_())
    return torch.autograd.grad(outputs, inputs, torch.ones_like(outputs), create_graph=True)[0].square().mean()


def own_collate():
    return loader(2, collate_fn=lambda items: default_collate(items))


def with_longer(keys, samples=24, size=2):
    """The samples at `keys` have one more dimension."""
    rows = [[one.expand(1, -1) if key in keys else one for one in row] for key, row in enumerate(dataset(samples))]
    return DataLoader(rows, size)


def with_transfer_hook():
    return changed(on_after_batch_transfer=lambda self, batch, index: batch)


def weighing_by_values(self, batch):
    return {"loss": self.loss(batch), "weight": batch[0].ne(0).sum()}


def logging(values, **options):
    def training_step(self, batch, index):
        self.log_dict(values(self, loss := self.loss(batch), index), **options)
        return loss

    return stepping(training_step)


BOTH, BATCH, DEGREES, NEITHER = (False, False), (True, False), (False, True), (True, True)
#: What is held, some words of the reason, and what differs from a fit in which nothing is.
HELD = {
    "nothing": (NEITHER, "", {"callbacks": lambda: ModelCheckpoint(), "enable_checkpointing": True}),
    "an accumulation": (BOTH, "accumulate_grad_batches was given", {"accumulate_grad_batches": 4}),
    "manual": (BOTH, "by hand", {"model": optimizing_by_hand, "global_batch_size": 2}),
    "a stream": (BOTH, "plain DataLoader", {"train": lambda: DataLoader(Stream(), 2)}),
    "a subclass": (BOTH, "plain DataLoader", {"train": lambda: Doubling(dataset(), 2)}),
    "batch norm": (BOTH, "BatchNorm1d", {"model": lambda: regression(middle=lambda: nn.BatchNorm1d(8))}),
    "a batch hook": (BOTH, "runs for each batch", {"model": lambda: changed(on_after_backward=lambda self: None)}),
    "a degree of 1": (DEGREES, "tensor_parallel was given", {"tensor_parallel": 1}),
    "a hook": (DEGREES, "whole weights", {"model": lambda: changed(on_train_epoch_end=lambda self: None)}),
    "a forward hook": (DEGREES, "layers.0", {"model": with_forward_hook}),
    "a limit": (DEGREES, "limit_val_batches", {"limit_val_batches": 1}),
    "validation": (DEGREES, "validation loader", {"val": lambda: list(loader())}),
    "a generator": (DEGREES, "random generator", {"train": with_generator}),
    "a fixed size": (BOTH, "another number", stepping(lambda self, batch: [self.loss(batch)][len(batch[0]) // 9])),
    "the index": (BOTH, "batch_idx", stepping(lambda self, batch, index: self.loss(batch) / (index + 1))),
    "a counter": (BOTH, "attributes", stepping(counting)),
    "mixing": (BATCH, "on its own", {"model": lambda: regression(middle=lambda: nn.Softmax(0))}),
    "a root": (BATCH, "a mean", stepping(lambda self, batch: self.loss(batch).sqrt())),
    "a collate_fn": (BATCH, "collate_fn", {"train": own_collate, **stepping(weighing)}),
    "a transfer hook": (BATCH, "makes each batch", {"model": with_transfer_hook}),
    "sorted sizes": (BATCH, "shapes of example_batch", {"train": lambda: with_longer(range(22, 24))}),
    "a weight": (NEITHER, "", stepping(weighing)),
    "another count": (BATCH, "`weight`", stepping(weighing_by_values)),
    "a branch": (BATCH, "into Python", stepping(lambda self, batch: self.loss(batch) * bool(batch[0].any()))),
    "the length": (BATCH, "other numbers", stepping(lambda self, batch: self.loss(batch) * len(batch[0]))),
    "a logged sum": (BATCH, "logged as 'total'", logging(lambda self, loss, index: {"total": loss}, reduce_fx="sum")),
    "a logged index": (BOTH, "batch_idx", logging(lambda self, loss, index: {"index": index})),
    "a logged step": (NEITHER, "", logging(lambda self, loss, index: {"at": self.global_step, "loss": loss})),
    "the last batch": (BOTH, "is_last_batch", logging(lambda self, loss, index: {"last": self.trainer.is_last_batch})),
    "dropout": (DEGREES, "dropout", {"model": lambda: regression(middle=nn.Dropout)}),
    "a penalty": (DEGREES, "on a gradient", stepping(penalised)),
}  # fmt: skip


@pytest.mark.parametrize("name", HELD)
def test_what_could_change_the_result_is_only_advised(name, capsys):
    (varies_degrees, varies_batch), words, differences = HELD[name]
    given = {"model": regression, "train": lambda: loader(2), "val": loader, **differences}
    given = {key: value() if callable(value) else value for key, value in given.items()}
    model, train, val = (given.pop(key) for key in ("model", "train", "val"))
    trainer = auto_trainer(max_steps=1, **given)
    trainer.fit(model, train, val)
    batching = trainer._state.batching
    assert (batching.varies_degrees, batching.varies_batch) == (varies_degrees, varies_batch)
    assert words in batching.reason
    assert chosen_batch_size(trainer.plan) == (8 if varies_batch else None)
    assert varies_batch or name == "manual" or words in capsys.readouterr().err


def test_an_odd_sample_that_was_not_tried_fails_with_the_cause_and_the_fix():
    given = with_longer([1], samples=400, size=1)
    with pytest.raises(RuntimeError, match=r"auto changed the loader's batch_size.*give accumulate_grad_batches"):
        auto_trainer(max_steps=1).fit(regression(), given)
    auto_trainer(max_steps=1, accumulate_grad_batches=8).fit(regression(), given)


@pytest.mark.parametrize("size", [3, 16])
def test_a_batch_size_that_does_not_divide_the_step_is_refused_only_if_auto_keeps_it(size):
    model, trainer = regression(), auto_trainer(max_epochs=2)
    make = model.configure_optimizers
    model.configure_optimizers = lambda: (steps.append(trainer.estimated_stepping_batches), make())[1]
    steps = []
    trainer.fit(model, loader(size, samples=29))
    assert steps == [trainer.global_step] == [8]
    assert_same_weights(model, train_plainly(Regression(), loader(8, samples=29), epochs=2))
    with pytest.raises(ConfigurationError, match=f"=8 is not a multiple of the loader's batch_size {size} x 1 rank"):
        auto_trainer().fit(regression(middle=lambda: nn.Softmax(0)), loader(size))


def test_a_lightning_module_is_read_in_other_batches_too():
    lightning = pytest.importorskip("lightning")
    methods = {name: getattr(Regression, name) for name in ("forward", "loss", "training_step", "configure_optimizers")}
    model = type("Module", (lightning.LightningModule,), {**methods, "train_dataloader": lambda self: loader(2)})()
    model.layers, model.example_batch = Regression().layers, next(iter(loader()))
    sizes = real_batch_sizes(model.layers)
    auto_trainer().fit(model)
    assert sizes == [8, 8, 8]
    assert_same_weights(model, train_plainly(Regression(), loader(8)))


def test_a_batch_hook_that_comes_after_the_choice_is_refused():
    class Late(Callback):
        def on_train_batch_end(self, trainer, model, outputs, batch, batch_idx):
            pass

    model = changed(on_train_start=lambda self: self.trainer.callbacks.append(Late()))
    with pytest.raises(ConfigurationError, match=r"Late.on_train_batch_end was added after"):
        auto_trainer().fit(model, loader(2))


# Two ranks. The estimate is not under test here, so each case says which of the allowed layouts counts as the fastest.


@contextmanager
def choosing(family, degrees, batch_size, **options):
    def pick(rows):
        wanted = (family, options, degrees, batch_size)
        found = (
            row for row in rows if (row.layout.strategy.family, row.layout.strategy.options, *row.layout[1:3]) == wanted
        )
        return next(found, rows[0])

    with mock.patch.object(choice, "simplest_of_the_fastest", pick):
        yield


class Validated(Task):
    def validation_step(self, batch):
        self.log("samples", float(len(batch["labels"])), reduce_fx="sum")
        self.seen.update(batch["labels"][:, 0].float())
        self.log("seen", self.seen)


def language_model(make=Plain):
    net = make()
    if make is Plain:
        net.tp_plan = PLAIN_PLAN
    model = Validated(net)
    model.seen = pytest.importorskip("torchmetrics").SumMetric()
    return with_example(model, default_collate(ROWS[:3]))


ROWS = samples(length=12, count=23)


def shuffled(size, **options):
    return DataLoader(ROWS, size, shuffle=True, generator=torch.Generator().manual_seed(3), **options)


def plainly(model, kept=23, epochs=1):
    model, order = copy.deepcopy(model), shuffled(23)
    optimizer = model.configure_optimizers()
    for batch in (batch for _ in range(epochs) for batch in order):
        for start in range(0, kept, 8):
            optimizer.zero_grad()
            model.training_step({name: one[:kept][start : start + 8] for name, one in batch.items()}, 0)[
                "loss"
            ].backward()
            optimizer.step()
    return model


def runs(family, degrees, batch_size, make=Plain, drop_last=False, **options):
    def case():
        model, trainer = language_model(make), auto_trainer(max_epochs=2)
        wanted = plainly(model, 22 if drop_last else 23, epochs=2)
        sizes = real_batch_sizes(model.net)
        with choosing(family, degrees, batch_size, **options):
            trainer.fit(model, shuffled(1, drop_last=drop_last), DataLoader(ROWS, 2))
        plan = trainer.plan
        assert (plan.family, plan.options, plan.degrees) == (family, options, degrees)
        assert sizes[0] == batch_size
        assert_same_weights(model, wanted)
        logged = {"samples": 23, "seen": sum(row["labels"][0].item() for row in ROWS)}
        assert {name: trainer.callback_metrics[name].item() for name in logged} == logged
        assert trainer.validate(model, DataLoader(ROWS, 2), verbose=False) == [logged]
        assert trainer.plan.degrees == degrees

    return case


def llama():
    return pretrained("llama")


def the_users_flags_come_back_for_another_model_and_another_fit():
    model, trainer = language_model(), auto_trainer()
    for call in (trainer.validate, trainer.fit):
        with choosing("ddp", Degrees(tensor=2), 8):
            trainer.fit(model, shuffled(1))
        assert trainer.plan.tensor_parallel == 2
        call(other := Regression(), loader(2))
        assert (trainer.plan.strategy, trainer.plan.degrees) == ("ddp", Degrees())
    assert trainer.accumulate_grad_batches == 2
    assert_same_weights(other, train_plainly(Regression(), loader(8)))


def a_fit_resumes_under_other_degrees():
    layouts = [("ddp", Degrees(tensor=2), 8), ("ddp_sharded", Degrees(), 1)]
    for first, second in (layouts, layouts[::-1]):
        model, trainer = language_model(), auto_trainer(max_steps=1)
        wanted = plainly(model, 22)
        with choosing(*first):
            trainer.fit(model, shuffled(1, drop_last=True))
        trainer.save_checkpoint("early.ckpt")
        model, trainer = language_model(), auto_trainer()
        with choosing(*second):
            trainer.fit(model, shuffled(1, drop_last=True), ckpt_path="early.ckpt")
        assert trainer.plan.degrees == second[1]
        assert_same_weights(model, wanted)


def a_model_that_stays_split_keeps_its_degrees_and_its_steps():
    with torch.device("meta"):
        net = Plain()
    model, trainer = language_model(lambda: net), auto_trainer()
    net.tp_plan = PLAIN_PLAN
    with choosing("ddp", Degrees(tensor=2), 8):
        trainer.fit(model, shuffled(1))
    wanted = language_model()
    wanted.load_state_dict(trainer.strategy.broadcast(trainer.full_state_dict()))
    trainer.fit(model, shuffled(1, drop_last=True))
    assert trainer.plan.tensor_parallel == 2
    assert_same_weights(trainer.strategy.broadcast(trainer.full_state_dict()), plainly(wanted, 22))
    with pytest.raises(ConfigurationError, match="left the model split by tensor_parallel=2"):
        trainer.fit(model, DataLoader(ROWS, 1, sampler=type("Own", (list,), {"shards_itself": True})(range(23))))


def a_refusal_under_degrees_says_who_chose_them():
    model = language_model(llama)
    model.validation_step = lambda batch: model.net(**batch, output_attentions=True)
    with choosing("ddp", Degrees(tensor=2), 8), pytest.raises(ConfigurationError, match="auto chose tensor_parallel=2"):
        auto_trainer(max_steps=1).fit(model, shuffled(1), DataLoader(ROWS, 2))


def data_that_shards_itself_stays_as_it_is():
    model, trainer = language_model(), auto_trainer(use_distributed_sampler=False)
    with choosing("ddp", Degrees(tensor=2), 8):
        trainer.fit(model, DataLoader(ROWS[trainer.global_rank :: 2], 1))
    assert (trainer.plan.degrees, chosen_batch_size(trainer.plan)) == (Degrees(), None)


def a_step_of_fewer_samples_than_ranks_takes_a_degree():
    model, trainer = language_model(), auto_trainer(global_batch_size=1, max_steps=3)
    wanted = copy.deepcopy(model)
    optimizer = wanted.configure_optimizers()
    for batch in DataLoader(ROWS[:3], 1):
        optimizer.zero_grad()
        wanted.training_step(batch, 0)["loss"].backward()
        optimizer.step()
    trainer.fit(model, DataLoader(ROWS, 1))
    assert (trainer.plan.degrees.ranks, trainer.num_training_batches) == (2, 23)
    assert_same_weights(model, wanted)


FSDP = "ddp_fully_sharded"
CASES = {
    "larger batches, a short last step": runs("ddp", Degrees(), 4),
    "options": runs(FSDP, Degrees(), 4, drop_last=True, activation_checkpointing=True, reshard_after_forward=False),
    "tensor": runs("ddp", Degrees(tensor=2), 1, drop_last=True),
    "context and larger batches": runs(FSDP, Degrees(context=2), 8, llama),
    **{
        case.__name__: case
        for case in (
            the_users_flags_come_back_for_another_model_and_another_fit,
            a_fit_resumes_under_other_degrees,
            a_model_that_stays_split_keeps_its_degrees_and_its_steps,
            data_that_shards_itself_stays_as_it_is,
            a_step_of_fewer_samples_than_ranks_takes_a_degree,
            a_refusal_under_degrees_says_who_chose_them,
        )
    },
}  # fmt: skip
test_on_two_ranks = pytest.mark.slow(rank_tests(CASES))


class ChoosesTensorParallel(Callback):
    def setup(self, trainer, model, stage):
        self.choice = choosing("ddp", Degrees(tensor=2), 8)
        self.choice.__enter__()


@pytest.mark.slow
def test_the_script_that_spawned_the_ranks_learns_the_layout(tmp_path):
    (script := tmp_path / "train.py").write_text("""
from dataclasses import replace
from tests.training.trainer.test_layouts import *

if __name__ == "__main__":
    trainer = auto_trainer(devices=2, machine=replace(H100, interactive=True), callbacks=ChoosesTensorParallel())
    model = language_model()
    wanted = plainly(model)
    trainer.fit(model, shuffled(1))
    assert_same_weights(model, wanted)
    print(trainer.plan.launcher, trainer.plan.degrees, trainer.num_training_batches)
""")
    result = python(script, timeout=240)
    assert result.stdout == "spawn tensor_parallel=2 12\n"
