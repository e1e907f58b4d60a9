"""Loaders and batches inside the real Lightning and Accelerate."""

import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import lightning
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from torch.utils.data import DataLoader

from diskreplay import ReplayBuffer
from tests.helpers import PATIENCE, run_warm
from tests.loader.rows import checked_ids, flat

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


class Learner(lightning.LightningModule):
    def __init__(self, make_loader=None):
        super().__init__()
        self.layer, self.make_loader, self.batches, self.seen = (
            torch.nn.Linear(3, 1),
            make_loader,
            [],
            [],
        )

    def train_dataloader(self):
        return self.make_loader()

    def training_step(self, batch):
        self.batches.append(batch)
        self.seen.append([self.current_epoch, batch.ids.tolist()])
        return self.layer(batch["obs"]).mean()

    def validation_step(self, batch):
        assert batch.ids is not None

    def predict_step(self, batch):
        return batch.ids

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0)


def trainer(*callbacks, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    options = {"max_epochs": 3, "enable_checkpointing": bool(callbacks)} | quiet | options
    return lightning.Trainer(accelerator="cpu", callbacks=list(callbacks), **options)


@pytest.mark.parametrize("steps", [None, 3])
@pytest.mark.parametrize(
    ("saving", "options"),
    [
        ({"every_n_train_steps": 1}, {"limit_val_batches": 0}),
        ({"every_n_train_steps": 1}, {"limit_val_batches": 0, "limit_train_batches": 2}),
        (
            {"every_n_train_steps": 1},
            {"limit_val_batches": 0, "reload_dataloaders_every_n_epochs": 1},
        ),
        ({"every_n_train_steps": 1}, {}),
        ({"save_on_train_epoch_end": True}, {"limit_val_batches": 0}),
        ({"save_on_train_epoch_end": True}, {}),
        ({"save_on_train_epoch_end": False}, {}),
    ],
    ids=str,
)
def test_lightning_resumes_from_any_checkpoint_as_the_unbroken_run(
    buffer, tmp_path, steps, saving, options
):
    def fit(*callbacks, path=None):
        learner = Learner(lambda: buffer.loader(40, steps=steps, seed=1))
        trainer(*callbacks, **options).fit(learner, None, buffer.loader(100), ckpt_path=path)
        return learner.seen

    whole = fit(ModelCheckpoint(tmp_path / "saved", "{step}", save_top_k=-1, **saving))
    assert len({tuple(ids) for _, ids in whole}) == 3 * options.get("limit_train_batches", 3)
    paths = sorted((tmp_path / "saved").iterdir())
    assert len(paths) >= 3
    for path in paths:
        assert fit(path=path) == whole[int(path.stem.removeprefix("step=")) :], path.name


def test_a_loader_goes_on_to_new_orders_in_a_second_trainer_and_resumes_there(buffer, tmp_path):
    loader, learner, resumed = buffer.loader(50), Learner(), Learner()
    trainer(max_epochs=2).fit(learner, loader)
    saving = ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1, every_n_train_steps=2)
    trainer(saving, max_epochs=2).fit(learner, loader)
    assert len({tuple(ids) for _, ids in learner.seen}) == 8
    trainer(max_epochs=2).fit(resumed, buffer.loader(50), ckpt_path=tmp_path / "epoch=0.ckpt")
    assert resumed.seen == learner.seen[-2:]


def test_attributes_arrive_through_lightnings_precision_plugin(buffer):
    view, learner = buffer.sequences(3, partial=True).prioritized(), Learner()
    view.update(range(100), range(1, 101))
    trainer(max_epochs=1, precision="bf16-true").fit(learner, view.loader(8, steps=3, seed=0))
    for got, sent in zip(learner.batches, view.loader(8, steps=3, seed=0), strict=True):
        assert got["obs"].dtype == torch.bfloat16
        assert got.ids.equal(sent.ids) and got.mask.equal(sent.mask)
        assert got.weights.equal(sent.weights) and got.discount is None


def test_lightning_raises_where_it_would_rebuild_a_loader(buffer):
    with pytest.raises(MisconfigurationException, match="Loader"):
        trainer().predict(Learner(), buffer.loader(50))
    with pytest.raises(MisconfigurationException, match="Loader"):
        trainer(overfit_batches=1).fit(Learner(), buffer.loader(50))


def run_rank(folder, rank):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    os.environ.update(LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    meeting, limit = f"file://{folder}/meeting", timedelta(seconds=PATIENCE)
    dist.init_process_group("gloo", meeting, limit, world_size=2, rank=rank)
    learner = Learner()
    ddp = trainer(strategy="ddp", devices=2, max_epochs=2, plugins=[LightningEnvironment()])
    ddp.fit(learner, ReplayBuffer(folder / "store", mode="r").loader(20))
    print(json.dumps(learner.seen))


def test_lightnings_ddp_shares_each_epoch_with_no_option_set(buffer, tmp_path):
    with ThreadPoolExecutor(2) as pool:
        module = "tests.loader.test_trainers"
        outputs = pool.map(lambda rank: run_warm("-m", module, tmp_path, rank), range(2))
        seen = flat(json.loads(output.splitlines()[-1]) for output in outputs)
    first, second = (flat(ids for epoch, ids in seen if epoch == wanted) for wanted in (0, 1))
    assert first != second and sorted(first) == sorted(second) == list(range(100))


def test_accelerate_refuses_to_rebuild_a_loader_and_resumes_one_left_whole(buffer, tmp_path):
    from accelerate import Accelerator

    accelerator, loader = Accelerator(cpu=True), buffer.loader(16, device="cpu")
    for rebuild in (accelerator.prepare, lambda one: accelerator.skip_first_batches(one, 1)):
        with pytest.raises(TypeError, match="leave it out of prepare"):
            rebuild(loader)
    accelerator.register_for_checkpointing(loader)
    batches = iter(loader)
    next(batches)
    accelerator.save_state(tmp_path / "saved")
    rest = checked_ids(batches)
    accelerator.load_state(tmp_path / "saved")
    assert checked_ids(loader) == rest and len(rest) == 6


def test_a_collate_fn_and_any_other_rebuilding_are_refused(buffer):
    loader = buffer.loader(16)
    with pytest.raises(TypeError, match=r"view\.map"):
        loader.collate_fn = list
    with pytest.raises(TypeError, match="rebuild"):
        list(DataLoader(loader.dataset, batch_sampler=loader.batch_sampler))


if __name__ == "__main__":
    run_rank(Path(sys.argv[1]), int(sys.argv[2]))
