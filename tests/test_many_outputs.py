"""Metrics, audits and sweeps of many classes or labels."""

import json
import math

import pytest
import torch
from bs4 import BeautifulSoup
from torch.nn.functional import binary_cross_entropy, cross_entropy, one_hot
from torch.testing import assert_close

import torchmc as mc
from tests.examples import HEADS, draw, draw_classes, labelled_rows, rows_for, with_gaps
from torchmc import plots
from torchmc._audit.report import to_markdown

NAMES = ["young", "rural", "women", "renters"]
each_task = pytest.mark.parametrize("task", ["multiclass", "multilabel"])
METRICS = [(mc.GroupSmoothECE, mc.functional.smooth_ece), (mc.GroupECE, mc.functional.ece)]


def model(task, rows=3000, outputs=5, shift=0.0, seed=0, rarest=-2.0):
    """Probabilities, labels and groups. The last output is too low for "rural" by ``shift``."""
    logits, groups = labelled_rows(rows, outputs, rarest=rarest, seed=seed)
    truth = logits + shift * groups[:, 1:2] * (torch.arange(outputs) == outputs - 1).to(logits)
    if task == "multilabel":
        return logits.sigmoid(), draw(truth.sigmoid(), seed), groups
    return logits.softmax(1), draw_classes(truth.softmax(1), seed), groups


def outcomes(probs, target):
    if target.ndim == 2:
        return target
    return one_hot(target.clamp(min=0), probs.shape[1]).masked_fill(target[:, None] < 0, -100)


@each_task
@pytest.mark.parametrize(("kind", "function"), METRICS)
@pytest.mark.parametrize("weighted", [False, True])
def test_a_metric_is_each_outputs_binary_one(task, kind, function, weighted, device):
    probs, target, groups = model(task, 6000)
    target = with_gaps(target, 0.2)
    weight = 1 + torch.arange(6000, device=device) % 3 if weighted else None
    metrics = {r: kind(4, r, task=task).to(device) for r in ("none", "max", "mean")}
    for metric in metrics.values():
        for part in (slice(100), slice(100, 101), slice(101, None)):
            own = None if weight is None else weight[part]
            metric.update(probs[part], target[part], groups[part], weight=own)
    columns = [
        x if x is None else x.cpu() for x in (probs, outcomes(probs, target), groups, weight)
    ]
    expected = []
    for score, outcome in zip(columns[0].T, columns[1].T, strict=True):
        known = outcome >= 0
        own = columns[3][known] if weighted else None
        expected.append(function(score[known], outcome[known], columns[2][known], weight=own))
    expected = torch.stack(expected)
    found = {reduction: metric.compute().cpu() for reduction, metric in metrics.items()}
    assert_close(
        found, {"none": expected, "max": expected.max(), "mean": expected.mean()}, atol=1e-4, rtol=0
    )


def test_without_a_task_many_classes_are_judged_by_the_top_label(device):
    probs, target, groups = model("multiclass")
    reduced = probs.amax(1), probs.argmax(1) == target, groups
    assert_close(*(mc.GroupECE(4).to(device)(*rows) for rows in [(probs, target, groups), reduced]))
    expected = mc.audit(*reduced, predicted=probs.argmax(1))
    assert mc.audit(probs, target, groups).to_dict() == expected.to_dict()
    pair = torch.stack([1 - reduced[0], reduced[0]], 1)
    assert mc.audit(pair, *reduced[1:]).to_dict() == mc.audit(*reduced).to_dict()


@pytest.mark.parametrize("labels", [2, 5])
def test_labels_that_can_only_be_multilabel_are_refused_by_name(labels):
    for judge in (mc.audit, mc.GroupECE(4)):
        with pytest.raises(ValueError, match='task="multilabel"'):
            judge(*model("multilabel", 200, labels))


def test_bad_classes_are_refused_also_where_a_metric_cannot_look(device):
    probs, target, groups = model("multiclass", 200)
    for rows, message in [
        ((probs, target + 1), "class numbers"),
        ((probs * 0.9, target), "sum to 1"),
        ((probs.log(), target), "softmax"),
    ]:
        for task in ("multiclass", "top_label"):
            metric = mc.GroupECE(4, task=task).to(device)
            with pytest.raises(ValueError, match=message):
                metric(*rows, groups)
            with pytest.raises(ValueError, match=message):
                mc.audit(*rows, task=task)
    with pytest.raises(ValueError, match="task must be one of"):
        mc.GroupECE(4, task="many")


def test_a_metric_learns_or_is_told_the_number_of_outputs():
    metric, rows = mc.GroupECE(4, "none", task="multilabel"), model("multilabel", 50, 1)
    with pytest.warns(UserWarning, match="before the ``update``"):
        assert mc.GroupECE(4, task="multilabel").compute().isnan()
    assert metric(*rows).shape == metric.compute().shape == (1, 4)
    for other in (metric, mc.GroupECE(4, task="multilabel", num_labels=1)):
        with pytest.raises(ValueError, match="2 outputs, but 1"):
            other.update(*model("multilabel", 50, 2))
    with pytest.raises(ValueError, match="the limit is 32,768"):
        mc.GroupSmoothECE(100, task="multiclass", num_classes=1000)


@pytest.mark.parametrize("head", HEADS, ids=repr)
def test_a_label_of_minus_100_leaves_its_row_out_of_a_fit(head, device):
    logits, target, groups = rows_for(head)
    kept, kind = torch.arange(1000, device=device) % 4 > 0, type(head)
    marked = target.masked_fill(~kept.view(-1, *[1] * (target.ndim - 1)), -100)
    found = kind(**head.settings).fit(logits, marked, groups)(logits, groups)
    expected = kind(**head.settings).fit(logits[kept], target[kept], groups[kept])(logits, groups)
    assert_close(found, expected)


@pytest.mark.parametrize("mark", [-100, 255])
def test_and_out_of_binary_metrics_and_audits(mark, device):
    probs, target, groups = (
        column[:, 0] if n < 2 else column for n, column in enumerate(model("multilabel"))
    )
    marked = with_gaps(target.to(torch.uint8 if mark > 0 else torch.int64), 0.3, mark)
    kept = (marked != mark).nonzero()[:, 0]
    rows = probs[kept], target[kept], groups[kept]
    metric = mc.GroupSmoothECE(4, "none", ignore_index=mark).to(device)
    assert torch.equal(metric(probs, marked, groups), mc.functional.smooth_ece(*rows))
    assert mc.audit(probs, marked, groups, ignore_index=mark).to_dict() == mc.audit(*rows).to_dict()
    if mark < 0:
        assert torch.equal(mc.functional.ece(probs, marked, groups), mc.functional.ece(*rows))


@each_task
def test_findings_are_each_outputs_own_and_p_values_allow_for_the_others(task, device):
    probs, target, groups = model(task)
    target = with_gaps(target, 0.1)
    found = mc.audit(probs, target, groups, task=task, simulations=200)
    assert isinstance(found, mc.Audit)
    assert (found.smece.shape, found.overall.smece.shape) == ((5, 4), (5,))
    for output, outcome in enumerate(outcomes(probs, target).T):
        alone = mc.audit(probs[:, output], outcome, groups, simulations=200)
        for field in ("count", "mean_score", "observed_rate", "ece", "smece", "events"):
            assert_close(getattr(found, field)[output], getattr(alone, field))
        assert_close(found.noise_floor[output], alone.noise_floor, rtol=0.25, atol=0)
        assert (found.p_value[output] >= alone.p_value - 0.05).all()
        assert found.detectable[output, 0] > alone.detectable[0]


@each_task
def test_one_bad_pair_is_named_and_the_default_head_mends_it(task):
    (probs, target, groups), held = (model(task, 12_000, shift=1, seed=seed) for seed in (0, 1))
    outputs = ["cat", "dog", "owl", "fox", "elk"]
    settings = {"task": task, "group_names": NAMES, "output_names": outputs}
    before = mc.audit(probs, target, groups, **settings)
    assert before.verdict == "multicalibrate"
    assert (before.culprits[0].output, before.culprits[0].name) == ("elk", "rural")
    assert before.flagged[4, 1]
    assert 'The worst is "elk"' in before.summary
    assert '"rural" (too low' in before.summary
    link = torch.log if task == "multiclass" else torch.logit
    head = mc.GroupSoftmax() if task == "multiclass" else mc.PerLabel(mc.GroupSplines())
    assert repr(head).replace("head=", "").removesuffix("()") in before.summary
    after = mc.audit(
        head.fit(link(held[0]), *held[1:])(link(probs), groups), target, groups, **settings
    )
    assert after.verdict == "leave"
    assert "elk: rural" in before.beside(after).splitlines()[1]


@each_task
def test_an_error_of_everyone_needs_only_recalibrating(task):
    probs, target, groups = model(task, 8000)
    sharper = (
        (2 * probs.log()).softmax(1) if task == "multiclass" else (2 * probs.logit()).sigmoid()
    )
    assert mc.audit(sharper, target, groups, task=task).verdict == "recalibrate"


@each_task
def test_false_alarms_stay_within_alpha(task):
    settings = {"task": task, "tolerance": 0, "simulations": 99, "alpha": 0.2}
    rows = (model(task, 500, 4, seed=seed) for seed in range(100))
    alarms = sum(
        mc.audit(*x, **settings, seed=n).verdict.endswith("calibrate") for n, x in enumerate(rows)
    )
    assert 8 <= alarms <= 29  # of 20; unadjusted, there would be about 59


def test_a_few_labels_that_are_too_rare_or_unknown_decide_nothing():
    probs, target, groups = model("multilabel", 3000, 5)
    probs[:, 0], target[:, 0], target[:, 1] = 1e-4, 0, -100
    found = mc.audit(probs, target, groups, task="multilabel")
    assert found.verdict == "leave"
    assert 'too few rows to judge by for "label 0"' in found.summary
    assert 'No label is known for "label 1"' in found.summary
    assert found.smece[1].isnan().all()
    few = mc.audit(probs[:40], target[:40], task="multilabel")
    assert (few.verdict, few.rows_needed > 40) == ("undecided", True)


@pytest.fixture(scope="module")
def named_audit():
    outputs = ["<b>bold</b>", "$x$", *(f"label {n}" for n in range(2, 30))]
    probs, target, groups = model("multilabel", 4000, 30, shift=1.5, rarest=-5)
    groups[:, 0] = False
    return mc.audit(
        probs,
        target,
        groups,
        task="multilabel",
        group_names=NAMES,
        output_names=outputs,
        simulations=200,
    )


def test_tables_have_a_row_for_each_pair_and_text_has_the_worst(named_audit):
    frame = named_audit.to_frame().set_index(["output", "group"])
    assert len(frame) == 30 * 5
    assert frame.smece["label 29", "rural"] == named_audit.smece[29, 1]
    as_json = json.loads(json.dumps(named_audit.to_dict(), allow_nan=False))
    assert (as_json["task"], as_json["worst"][0], len(as_json["outputs"])) == (
        "multilabel",
        "label 29",
        30,
    )
    lines = repr(named_audit).splitlines()
    assert lines[1].startswith("label 29: rural")
    assert lines[22] == "(130 more pairs of label and group have smaller errors or no rows.)"
    assert to_markdown(named_audit).count("\n|") == 23


def test_the_page_and_the_figure_map_each_pair(named_audit, tmp_path):
    named_audit.to_html(tmp_path / "page.html")
    page = BeautifulSoup((tmp_path / "page.html").read_text("utf-8"), "html.parser")
    rows = page.select(".map tbody tr")
    assert [row.th.text for row in rows] == named_audit.output_names
    cell = rows[29].select("td")[2]
    assert (cell["class"], float(cell.text)) == (
        ["flagged"],
        round(-100 * named_audit.error[29, 1].item(), 1),
    )
    assert all(page.select_one(use["href"]) for use in page.select("use"))

    axes = plots.plot_error_map(named_audit, max_outputs=10).axes[0]
    colours = axes.images[0].get_array()
    assert (colours.shape, colours[-1, 2].argmax(), (colours[:, 1] == 200).all()) == (
        (10, 5, 3),
        2,
        True,
    )
    assert (
        plots.plot_reliability(named_audit, "rural")
        .axes[0]
        .get_title("left")
        .startswith("label 29: rural")
    )
    for figure in (axes.figure, plots.plot_before_after(named_audit, named_audit)):
        figure.savefig(tmp_path / "figure.png")


@each_task
def test_a_sweep_scores_every_output(task):
    probs, target, groups = model(task, 4000, shift=1.5)
    if task == "multiclass":
        logits, heads = probs.log(), [mc.MulticlassTemperatureScaling(), mc.GroupSoftmax()]
    else:
        logits, heads = probs.logit(), map(mc.PerLabel, [mc.PlattScaling(), mc.GroupSplines()])
    rows = logits, with_gaps(target, 0.1), groups
    swept = mc.sweep(list(heads), rows, rows, task=task)
    found, known = swept.best(logits, groups), rows[1] >= 0
    assert swept.best is swept.heads[1]
    if task == "multiclass":
        loss, right = cross_entropy(found.log(), rows[1]), found.argmax(1) == target
    else:
        loss, right = binary_cross_entropy(found[known], target[known]), found.round() == target
    worst = mc.GroupSmoothECE(4, task=task)(found, *rows[1:])
    for name, value in {
        "log_loss": loss,
        "accuracy": right[known].float().mean(),
        "max_smece": worst,
    }.items():
        assert math.isclose(swept.scores[name][1], value, rel_tol=2e-3)
