"""Batches travel through slots under the libraries that build their own DataLoader."""

import multiprocessing
import os

import pytest
import torch

from shmtensor.data import DataLoader, SlotCollator
from tests.harness import mapped_file

FEATURES = torch.arange(32.0)[:, None].repeat(1, 64)


def check(features):
    """Returns the numbers of the samples."""
    assert "shmtensor" in mapped_file(features)
    assert (features == features[:, :1]).all()
    return features[:, 0].int().tolist()


def doubled(samples):
    return torch.utils.data.default_collate(samples) * 2


def test_a_collator_serves_any_loader_and_its_memory_returns(daemon, client):
    collator = SlotCollator(client=client)
    loader = torch.utils.data.DataLoader(FEATURES, 4, num_workers=2, collate_fn=collator)
    for _ in range(2):
        assert [n for batch in loader for n in check(batch)] == [*range(32)]
    assert collator([1, 2]).tolist() == [1, 2]
    daemon.wait_until_empty()


@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_accelerate_needs_no_added_line(client, method):
    from accelerate import Accelerator

    ours = DataLoader(FEATURES, 4, num_workers=1, multiprocessing_context=method, client=client)
    accelerator = Accelerator(cpu=True)
    loader = accelerator.skip_first_batches(accelerator.prepare(ours), 1)
    assert [n for batch in loader for n in check(batch)] == [*range(4, 32)]


@pytest.mark.parametrize("method", [None, "fork"])
def test_a_loader_rebuilt_from_our_attributes_may_add_to_the_collate_fn(client, method):
    ours = DataLoader(FEATURES, 4, num_workers=1, multiprocessing_context=method, client=client)
    context = ours.multiprocessing_context
    assert context.get_start_method() == (method or multiprocessing.get_start_method())
    assert (ours.collate_fn, ours.worker_init_fn) == (torch.utils.data.default_collate, None)
    rebuilt = torch.utils.data.DataLoader(
        FEATURES, 4, num_workers=1, multiprocessing_context=context, collate_fn=doubled
    )
    assert [n for batch in rebuilt for n in check(batch)] == [*range(0, 64, 2)]


def test_our_context_starts_other_processes_unchanged(client):
    ours = DataLoader(FEATURES, num_workers=1, multiprocessing_context="fork", client=client)
    process = ours.multiprocessing_context.Process(target=os._exit, args=(7,))
    process.start()
    process.join()
    assert process.exitcode == 7


@pytest.mark.slow
def test_the_trainer_of_transformers_needs_one(client, tmp_path):
    from transformers import Trainer, TrainingArguments

    seen = []

    class Model(torch.nn.Linear):
        def forward(self, features):
            seen.extend(check(features))
            return {"loss": super().forward(features).square().mean()}

    arguments = TrainingArguments(
        tmp_path, num_train_epochs=2, dataloader_num_workers=1, use_cpu=True, report_to="none"
    )
    samples = [{"features": row, "unused": "text"} for row in FEATURES]
    trainer = Trainer(Model(64, 1), arguments, train_dataset=samples)
    trainer.data_collator = SlotCollator(trainer.data_collator, client=client)
    trainer.train()
    assert sorted(seen) == sorted([*range(32)] * 2)


@pytest.mark.slow
def test_lightning_keeps_our_loader_when_it_adds_its_sampler(daemon, run, tmp_path):
    code = f"""
        import lightning, torch
        from shmtensor.data import DataLoader
        from tests.library.data.test_trainers import FEATURES, check

        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer, self.seen = torch.nn.Linear(64, 1), []
            def training_step(self, batch):
                self.seen += check(batch)
                return self.layer(batch).mean()
            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), lr=0.01)
            def on_train_end(self):
                say(*self.seen)

        lightning.Trainer(
            accelerator="cpu", devices=2, strategy="ddp_fork", max_epochs=1, barebones=True,
            default_root_dir={str(tmp_path)!r},
        ).fit(Model(), DataLoader(FEATURES, 4, num_workers=1))
    """
    assert sorted(map(int, run(daemon, code).finish().split())) == [*range(32)]
