import copy
from collections import Counter

import pytest
import torch
from sklearn.metrics import accuracy_score, log_loss

import torchmc as mc
from tests.examples import miscalibrated, rows_for
from torchmc.functional import ece, smooth_ece


def test_a_subclass_is_scored_as_it_predicts():
    class Halved(mc.PlattScaling):
        def forward(self, logits, groups=None):
            return super().forward(logits, groups) / 2

    logits, target, _ = rows = miscalibrated()
    result = mc.sweep([Halved()], rows, rows)
    expected = ece(result.heads[0](logits), target).item()
    assert result.scores["ece"].item() == pytest.approx(expected, abs=1e-6)


def test_a_constant_that_wins_on_smece_is_not_chosen():
    logits = torch.randn(4000, generator=torch.manual_seed(0)) * 2
    rows = logits, logits.sigmoid(), None
    result = mc.sweep([mc.HistogramBinning(1), mc.TemperatureScaling(1.1)], rows, rows)
    assert result.best_by("max_smece") is result.heads[0]
    assert result.best is result.best_by("accuracy") is result.heads[1]


def test_the_grid_is_the_papers():
    grid = mc.paper_grid()
    kinds = Counter(type(head).__name__ for head in grid)
    assert list(kinds.values()) == [4, 20, 1, 1, 21]
    assert len({repr(head) for head in grid}) == 47


@pytest.mark.usefixtures("device")
def test_a_batch_equals_single_fits_and_the_best_is_chosen_on_validation():
    grid, calibration = [*mc.paper_grid(), mc.HJZ(n_bins=5), mc.GroupSplines()], miscalibrated()
    logits, target, groups = validation = miscalibrated(seed=1)
    result = mc.sweep(grid, calibration, validation)
    assert not grid[0].is_fitted
    frame = result.to_frame()
    for head, (_, row) in zip(grid, frame.iterrows(), strict=True):
        probs = copy.deepcopy(head).fit(*calibration)(logits.double(), groups)
        assert row.to_dict() == pytest.approx(
            {
                "head": repr(head),
                "ece": ece(probs, target).item(),
                "max_ece": ece(probs, target, groups).max().item(),
                "smece": smooth_ece(probs, target).item(),
                "max_smece": smooth_ece(probs, target, groups).max().item(),
                "accuracy": accuracy_score(target.cpu(), probs.cpu() > 0.5),
                "log_loss": log_loss(target.cpu(), probs.cpu().clamp(1e-7, 1 - 1e-7)),
            },
            abs=1e-5,
        )
    assert repr(result.best) == frame["head"][frame["log_loss"].idxmin()]
    assert repr(result.best_by("max_smece")) == frame["head"][frame["max_smece"].idxmin()]


@pytest.mark.usefixtures("device")
def test_weights_and_no_groups():
    logits, target, _ = miscalibrated()
    weight = torch.arange(2000) % 3
    result = mc.sweep([mc.PlattScaling()], *[(logits, target, None, weight)] * 2)
    probs = mc.PlattScaling().fit(logits, target, weight=weight)(logits.double())
    torch.testing.assert_close(
        result.scores["max_smece"][0], smooth_ece(probs, target, weight=weight), atol=1e-5, rtol=0
    )


@pytest.mark.usefixtures("device")
def test_multiclass_heads_are_scored_on_top_label_confidence():
    heads = [mc.MulticlassTemperatureScaling(), *(mc.TopLabel(mc.HKRR(a)) for a in (0.1, 0.05))]
    logits, target, _ = rows = rows_for(heads[0])
    result, correct = mc.sweep(heads, rows, rows), logits.argmax(1) == target
    assert result.scores["accuracy"].tolist() == pytest.approx([correct.double().mean().item()] * 3)
    expected = ece(result.heads[0](logits).amax(1), correct).item()
    assert result.scores["ece"][0].item() == pytest.approx(expected, abs=1e-6)
    with pytest.raises(ValueError, match="all binary or all multiclass"):
        mc.sweep([*heads, mc.PlattScaling()], rows, rows)
