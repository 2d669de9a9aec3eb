import pickle
from functools import partial

import pytest
import torch
from matplotlib.figure import Figure
from torchmetrics import MetricCollection

from tests.devices import REMOTE, StandIn
from tests.examples import miscalibrated
from torchmc import GroupECE, GroupSmoothECE
from torchmc._ops import policy
from torchmc.functional import ece, smooth_ece

both = pytest.mark.parametrize("kind", [GroupECE, GroupSmoothECE])
LOGITS, TARGET, GROUPS = miscalibrated(20_000)
PROBS = LOGITS.sigmoid()


@pytest.mark.parametrize(("kind", "function"), [(GroupECE, ece), (GroupSmoothECE, smooth_ece)])
@pytest.mark.parametrize("scale", [None, 1e-9, 1e9])
def test_any_batching_and_order_gives_the_same_bits(kind, function, scale, device):
    torch.manual_seed(0)
    weight = None if scale is None else torch.rand(len(PROBS)) * scale
    results = []
    for size in (20_000, 7001, 333):
        metric = kind(4, "none").to(device)
        for rows in torch.randperm(len(PROBS)).split(size):
            part = None if weight is None else weight[rows]
            metric.update(PROBS[rows].to(device), TARGET[rows], GROUPS[rows], weight=part)
        results.append(metric.compute().cpu())
    assert all(torch.equal(result, results[0]) for result in results)
    torch.testing.assert_close(results[0], function(PROBS, TARGET, GROUPS, weight=weight))


@pytest.mark.parametrize("size", [1, 2, 3])
def test_probabilities_are_never_guessed_from_a_batch(size):
    logits, target, metric = torch.tensor([-2, 0.2, 3]), torch.tensor([0, 1, 1]), GroupECE(1)
    for rows in torch.arange(3).split(size):
        metric.update(logits[rows].sigmoid(), target[rows])
    assert metric.compute().item() == pytest.approx(0.2056, abs=1e-4)
    with pytest.raises(ValueError, match="logits"):
        metric.update(logits, target)


@both
def test_state_does_not_grow(kind):
    metric, sizes = kind(4), set()
    for _ in range(1000):
        metric.update(PROBS[:8], TARGET[:8], GROUPS[:8])
        sizes.add(sum(state.nbytes for state in metric.metric_state.values()))
    assert len(sizes) == 1


@both
def test_reductions_skip_empty_groups_and_ids_work(kind, device):
    rows = [torch.tensor(column).to(device) for column in ([0.2, 0.6], [0, 1], [0, 2])]
    assert kind(3, "max").to(device)(*rows).item() == pytest.approx(0.4, abs=1e-4)
    assert kind(3, "mean").to(device)(*rows).item() == pytest.approx(0.3, abs=1e-4)
    assert kind(3, "none").to(device)(*rows).isnan().tolist() == [False, True, False]
    assert kind(3).to(device)(*(column[:0] for column in rows)).isnan()
    assert kind(1, "none").to(device)(*rows[:2]).shape == (1,)


@both
@pytest.mark.parametrize("call", ["update", "forward"])
@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ((LOGITS, TARGET, GROUPS), "probs must lie"),
        ((PROBS * torch.nan, TARGET, GROUPS), "probs contains NaN"),
        ((PROBS, TARGET * 2, GROUPS), "target must lie"),
        ((PROBS, TARGET[1:], GROUPS), "target must have shape"),
        ((PROBS, TARGET, GROUPS[:, :3]), "3 columns, but 4"),
        ((PROBS, TARGET, TARGET.long() * 4), "ids from 0"),
        ((PROBS, TARGET, None), "groups is missing"),
    ],
)
def test_an_error_leaves_the_state_as_it_was(kind, call, bad, message):
    metric = kind(4)
    metric.update(PROBS[:99], TARGET[:99], GROUPS[:99])
    before = metric.sums.clone()
    with pytest.raises(ValueError, match=message):
        getattr(metric, call)(*bad)
    assert torch.equal(metric.sums, before)
    assert metric.compute().isfinite()


@both
def test_update_never_reads_a_value_off_the_device(kind):
    metric = kind(4).to("meta")  # a meta tensor has no values, so reading one raises
    for groups in (GROUPS, GROUPS.float(), TARGET.long()):
        metric.update(*(x.to("meta") for x in (PROBS, TARGET, groups)), weight=PROBS.to("meta"))
    assert metric.sums.is_meta


@both
@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ((LOGITS, TARGET, GROUPS, None), "probs must lie"),
        ((PROBS * torch.nan, TARGET, GROUPS, None), "probs contains NaN"),
        ((PROBS, TARGET * 2, GROUPS, None), "target must lie"),
        ((PROBS, TARGET, GROUPS / 2, None), "0/1 membership"),
        ((PROBS, TARGET, TARGET.long() * 4, None), "ids from 0"),
        ((PROBS, TARGET, GROUPS, -PROBS), "weight must lie"),
    ],
)
def test_a_fault_is_raised_by_update_on_the_cpu_and_otherwise_by_compute(
    kind, bad, message, device
):
    metric, (probs, target, groups, weight) = kind(4).to(device), bad
    update = partial(metric.update, probs.to(device), target, groups, weight=weight)
    if device.type != "cpu":
        update()
    with pytest.raises(ValueError, match=message):
        update() if device.type == "cpu" else metric.compute()


@both
def test_a_device_without_float64(kind, monkeypatch):
    expected = kind(4, "none")(PROBS, TARGET, GROUPS)
    monkeypatch.setattr(policy, "_WITHOUT_FLOAT64", REMOTE.type)
    with StandIn(dtypes_it_lacks=[torch.float64]):
        metric = kind(4, "none").to(REMOTE)
        metric.update(*(column.to(REMOTE) for column in (PROBS, TARGET, GROUPS)))
        assert torch.equal(metric.compute().cpu(), expected)


@both
def test_a_batch_on_another_device_says_how_to_move_the_metric(kind):
    with pytest.raises(RuntimeError, match=r"metric is on cpu.*\.to\(device\)"):
        kind(1).update(PROBS.to("meta"), TARGET)


@both
def test_casts_autocast_inference_mode_and_pickling_change_nothing(kind):
    expected = kind(4, "none")(PROBS, TARGET, GROUPS)
    metric = kind(4, "none")
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
        metric.reset()
        metric.update(PROBS[:500], TARGET[:500], GROUPS[:500])
    metric = pickle.loads(pickle.dumps(metric.to(torch.bfloat16)))
    metric.update(PROBS[500:], TARGET[500:], GROUPS[500:])
    assert torch.equal(metric.compute(), expected)


def test_a_collection_keeps_different_settings_apart():
    metrics = {
        "ten": GroupECE(4),
        "mean": GroupECE(4, "mean"),
        "two": GroupECE(4, n_bins=2),
        "smooth": GroupSmoothECE(4),
    }
    expected = {name: metric.clone()(PROBS, TARGET, GROUPS) for name, metric in metrics.items()}
    collection = MetricCollection(metrics)
    for rows in torch.arange(len(PROBS)).split(5000):
        collection.update(PROBS[rows], TARGET[rows], groups=GROUPS[rows])
    assert collection.compute() == expected


@both
def test_plot_draws_each_group(kind):
    metric = kind(4, "none")
    metric.update(PROBS, TARGET, GROUPS)
    _, axes = metric.plot(ax=Figure().subplots())
    assert [line.get_ydata()[0] for line in axes.lines] == metric.compute().tolist()
