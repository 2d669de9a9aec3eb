"""Arguments that cannot be what they were passed as. All rows are simulated."""

import copy
import warnings

import pytest
import torch
from sklearn.calibration import CalibratedClassifierCV
from sklearn.ensemble import RandomForestClassifier
from sklearn.frozen import FrozenEstimator
from torch.nn.functional import binary_cross_entropy

import torchmc as mc
from tests.examples import BINARY_HEADS, HEADS, calibrated, draw, rows_for

each_device = pytest.mark.usefixtures("device")


@each_device
@pytest.mark.parametrize("head", HEADS, ids=repr)
def test_probabilities_are_not_taken_for_logits(head):
    logits, target, groups = rows_for(head)
    if head.task.name == "multilabel":
        forms = [logits.sigmoid()]
        target = draw(forms[0])
    elif head.task.name != "binary":
        forms = [logits.softmax(1)]
    else:
        probs = logits.sigmoid()
        forms = [probs, probs[:, None], torch.stack([1 - probs, probs], 1)]
        target = draw(probs)
    for probs in forms:
        with pytest.raises(ValueError, match=r"look like probabilities.*torch\.log"):
            copy.deepcopy(head).fit(probs, target, groups)


def test_those_of_a_rare_outcome_are_not_either():
    probs = (calibrated(5000)[0] / 2 - 6).sigmoid()
    with pytest.raises(ValueError, match="look like probabilities"):
        mc.GroupSplines().fit(probs, draw(probs))


def test_logits_that_happen_to_lie_between_0_and_1_are_fitted():
    logits = torch.rand(3000, generator=torch.manual_seed(0))
    with pytest.warns(UserWarning, match="look like probabilities"):
        head = mc.TemperatureScaling().fit(logits, draw(logits.sigmoid()))
    assert head.temperature == pytest.approx(1, abs=0.2)
    with warnings.catch_warnings(action="error"):  # as from a model that has hardly trained
        assert mc.PlattScaling().fit(0.55 + logits / 50, draw(torch.full((3000,), 0.64))).is_fitted


@each_device
@pytest.mark.parametrize("head", BINARY_HEADS, ids=repr)
def test_every_head_says_that_scores_run_backwards(head):
    logits, target, groups = calibrated()
    with pytest.warns(UserWarning, match="run backwards"):
        copy.deepcopy(head).fit(-logits, target, groups)


def test_useless_scores_are_not_called_backwards():
    with warnings.catch_warnings(action="error"):
        for seed in range(50):
            logits, target = calibrated(seed=seed)[0], calibrated(seed=seed + 99)[1]
            mc.IsotonicRegression().fit(logits, target, weight=1 + 9 * target)
    assert not mc.audit(logits.sigmoid(), target).backwards


@each_device
@pytest.mark.parametrize("dtype", [torch.float32, torch.int64, torch.bool])
def test_labels_and_scores_in_the_other_order_are_caught(dtype):
    logits, target, _ = calibrated()
    swapped = target.to(dtype), logits.sigmoid()
    for call in (mc.audit, mc.GroupSplines().fit):
        with pytest.raises(ValueError, match="look swapped"):
            call(*swapped)
    for call in (mc.functional.ece, mc.functional.smooth_ece, mc.functional.reliability):
        with pytest.warns(UserWarning, match="look swapped"):
            call(*swapped)


def test_a_metric_warns_of_them_too():
    logits, target, groups = calibrated()
    with pytest.warns(UserWarning, match="look swapped"):
        mc.GroupECE(4).update(target, logits.sigmoid(), groups)


def test_hard_scores_with_soft_labels_may_be_meant():
    logits = calibrated()[0]
    with pytest.warns(UserWarning, match="look swapped"):
        assert mc.audit((logits > 0).float(), logits.sigmoid()).verdict == "recalibrate"


def votes(rows, seed):
    """Five classes' shares of 30 votes, and labels that now and then got none."""
    generator = torch.manual_seed(seed)
    truth = (2.5 * torch.randn(rows, 5, generator=generator)).softmax(1)
    cast = torch.multinomial(truth, 30, replacement=True, generator=generator)
    shares = torch.nn.functional.one_hot(cast, 5).double().mean(1)
    return shares, torch.multinomial(truth, 1, generator=generator)[:, 0]


def test_exact_zeros_do_not_flatten_many_classes(device):
    (shares, target), (new, labels) = votes(5000, 0), votes(50_000, 1)
    head = mc.MulticlassTemperatureScaling().fit(shares.log().to(device), target)
    probs = head(new.log().to(device)).cpu()
    raw, found = (mc.functional.ece(p.amax(1), new.argmax(1) == labels) for p in (new, probs))
    assert found <= raw
    assert torch.equal(probs.argmax(1), new.argmax(1))
    assert probs.min() > 0


def test_a_forests_exact_zeros_cost_no_more_than_in_scikit_learn():
    features, target = votes(13_000, 2)
    forest = RandomForestClassifier(30, random_state=0).fit(features[:3000], target[:3000])
    held, new = slice(3000, 6000), slice(6000, None)
    peer = CalibratedClassifierCV(FrozenEstimator(forest), method="temperature")
    theirs = torch.tensor(peer.fit(features[held], target[held]).predict_proba(features[new]))
    logits = torch.tensor(forest.predict_proba(features)).log()
    ours = mc.MulticlassTemperatureScaling().fit(logits[held], target[held])(logits[new])
    losses = [torch.nn.functional.nll_loss(probs.log(), target[new]) for probs in (ours, theirs)]
    assert losses[0] <= losses[1]


@pytest.mark.parametrize("kind", [mc.TemperatureScaling, mc.PlattScaling, mc.BetaCalibration])
def test_exact_zeros_and_ones_do_not_flatten_two_classes(kind):
    truth = (calibrated(20_000)[0] * 1.5).sigmoid().double()
    shares = sum(draw(truth, seed) for seed in range(1, 11)).double() / 10
    probs = kind().fit(shares.logit(), draw(truth))(shares.logit())
    best = mc.IsotonicRegression().fit(shares.logit(), truth)(shares.logit())
    assert binary_cross_entropy(probs, truth) < binary_cross_entropy(best, truth) + 0.002
