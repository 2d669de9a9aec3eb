"""Counts, clusters, the audit's settings and slips, through the callback."""

import pytest
import torch
from pytorch_lightning.loggers import TensorBoardLogger
from torch.utils.data import DataLoader, StackDataset

import torchmc
from tests.callback.toys import NAMES, Model, class_rows, events, loader, rows, trainer_for
from torchmc import CalibrationCallback

pytestmark = pytest.mark.usefixtures("device")


class Returning(Model):
    def validation_step(self, batch):
        return {"logits": self(batch["x"]), "target": batch["y"], "groups": batch["groups"]}

    test_step = validation_step


@pytest.mark.parametrize("kind", [Model, Returning])
def test_count_and_cluster_are_keys_of_a_batch(kind):
    x, y, groups = (column.repeat_interleave(3, 0) for column in rows(400))
    count, people = torch.arange(1200) % 4 + 1, [f"person {row // 3}" for row in range(1200)]
    data = DataLoader(StackDataset(x=x, y=y, groups=groups, count=count, cluster=people), 100)
    settings = {"alpha": 0.1, "tolerance": 0.02, "simulations": 200, "seed": 3}
    callback, model = CalibrationCallback(group_names=NAMES, **settings), kind()
    trainer = trainer_for(callback)
    (scalars,) = trainer.validate(model, data, verbose=False)
    head = callback.calibrate(trainer, model, data)
    trainer.test(model, data, verbose=False)

    logits, keywords = 2 * x[:, 0], {"count": count, "cluster": people}
    expected = torchmc.GroupSplines().fit(logits, y, groups, **keywords)
    torch.testing.assert_close(head(logits, groups), expected(logits, groups))
    audit = torchmc.audit(logits.sigmoid(), y, groups, group_names=NAMES, **keywords, **settings)
    assert str(callback.audits["raw"]) == str(audit)
    assert scalars["val/ece/overall"] == pytest.approx(audit.overall.ece.item(), abs=1e-6)
    assert callback.audits["calibrated"].gain.log_loss_after < 0.7


def test_bad_settings_are_refused_before_training():
    with pytest.raises(ValueError, match="tolerance"):
        CalibrationCallback(group_names=NAMES, tolerance=-1)


class EndsInSigmoid(Model):
    def forward(self, x):
        return x.sigmoid() if x.shape[1] == 1 else x.softmax(1)


def test_a_module_that_returns_probabilities_is_caught():
    callback, model = CalibrationCallback(group_names=NAMES), EndsInSigmoid()
    trainer, data = trainer_for(callback), loader(rows(2000))
    with pytest.warns(UserWarning, match="before its sigmoid"):
        trainer.validate(model, data)
    for call in (
        lambda: callback.calibrate(trainer, model, data),
        lambda: trainer.test(model, data),
        lambda: trainer.validate(model, loader(class_rows())),
    ):
        with pytest.raises(ValueError, match="before its sigmoid or softmax"):
            call()


def test_a_class_that_top_label_hides_is_found_and_drawn(tmp_path):
    x, y, groups = class_rows(6000, classes=3)
    data = loader(((x + torch.tensor([1.5, 0, 0])) / 2, y, groups))
    callback, logger = CalibrationCallback(group_names=NAMES), TensorBoardLogger(tmp_path)
    trainer, model = trainer_for(callback, logger=logger), Model()
    callback.calibrate(trainer, model, data)
    trainer.test(model, data, verbose=False)
    after = callback.audits["calibrated"]
    assert (after.verdict, after.names, len(after.smece)) == ("multicalibrate", NAMES, 3)
    assert "test/reliability/predicted class 1" in events(logger).Tags()["images"]
