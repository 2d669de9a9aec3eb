"""The audit and the default head on rows as people hold them. All rows are simulated."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch.nn.functional import binary_cross_entropy

import torchmc as mc
from benchmarks import verdicts
from tests.examples import HEADS, calibrated, draw, rows_for
from torchmc import audit

each_device = pytest.mark.usefixtures("device")
ALARMS = ("recalibrate", "multicalibrate")


def words(result):
    return " ".join(str(result).split())


def rare_rows(rows, times, seed=0):
    """A rate of 0.1%, and ``times`` that in a fifth of the rows; as counts, which is the same."""
    count = np.array([rows // 5, rows - rows // 5])
    events = np.random.default_rng(seed).binomial(count, [0.001 * times, 0.001])
    return audit([0.001] * 2, events / count, [[1], [0]], count=count, group_names=["a"])


@pytest.mark.parametrize("times", [2, 10])
def test_a_rare_outcome_is_judged_on_its_own_scale(times):
    member = torch.arange(500_000) % 5 == 0
    probs = torch.full((500_000,), 0.001)
    target = draw(probs * torch.where(member, times, 1))
    result = audit(probs, target, member[:, None], group_names=["a"], simulations=200)
    assert result.verdict == "multicalibrate"
    assert result.tolerance == pytest.approx(target.mean().item() / 10)
    assert f"{target[member].sum():,.0f} events against 100 expected" in result.summary
    assert f"0.00100 {target[member].double().mean():.5f}" in words(result)
    assert audit(probs, target, member[:, None], tolerance=0.01, simulations=200).verdict == "leave"
    mirrored = audit(1 - probs.double(), 1 - target, member[:, None], simulations=200)
    assert mirrored.verdict == "multicalibrate"
    assert f"{target[member].sum():,.0f} negatives against 100 expected" in mirrored.summary


def test_a_small_share_of_a_rare_rate_is_left_on_ten_million_rows():
    assert [rare_rows(10_000_000, 1.05, seed).verdict for seed in range(20)].count("leave") >= 19


@each_device
def test_rare_scores_that_run_backwards_are_flagged():
    spread = calibrated(500_000)[0].add(0.4) / 3
    result = audit((spread - 6.8).sigmoid(), draw((-spread - 6.8).sigmoid()), simulations=100)
    assert (result.verdict, result.backwards) == ("recalibrate", True)
    assert result.summary.startswith("The scores run backwards")
    exact = ((spread - 6.8).sigmoid() - (-spread - 6.8).sigmoid()).abs().mean().item()
    assert result.overall.error.item() == pytest.approx(exact, rel=0.25)


def test_a_rare_outcomes_diagram_and_explanation_resolve_small_scores():
    logits, _, groups = calibrated(300_000)
    logits = logits - 7
    target = draw((logits + groups[:, 2]).sigmoid())
    curves = mc.functional.reliability(logits.sigmoid(), target, groups)
    crowded = curves.density[2] > 1
    assert curves.in_log_odds
    assert (curves.mesh[crowded] < 0.002).sum() > 50
    assert (curves.rate[2] / curves.mesh)[crowded].median() == pytest.approx(np.e, rel=0.2)
    moves = mc.GroupSplines().fit(logits, target, groups).explain()
    assert (moves.scores < 0.01).sum() > 5
    assert ((moves.scores + moves.shift[2]) / moves.scores)[2:7].sub(1.6).abs().max() < 0.35


def test_the_band_of_a_diagram_allows_for_clusters_and_sampling():
    logits, inside = calibrated(4000)[0].repeat_interleave(5), []
    for seed in range(30):
        target = draw(logits[::5].sigmoid(), seed).repeat_interleave(5)
        kept = (target == 1) | (draw(torch.full_like(target, 0.2), seed + 99) == 1)
        rows = {"weight": (5 - 4 * target)[kept], "cluster": torch.arange(20_000)[kept] // 5}
        curves = mc.functional.reliability(logits[kept].sigmoid(), target[kept], **rows)
        inside.append(((curves.lower <= curves.rate) & (curves.rate <= curves.upper))[0, 20:220])
    assert 0.9 < torch.stack(inside).float().mean() < 0.995


def test_down_sampled_negatives_hide_nothing_and_are_mended():
    ratios = []
    for seed in range(6):
        logits = calibrated(400_000, seed=seed)[0] / 5 - 5.25
        member = torch.arange(400_000) % 10 == 0
        truth = logits.sigmoid() * (1 + member)
        target = draw(truth, seed)
        kept = (target == 1) | (draw(torch.full_like(target, 0.01), seed + 99) == 1)
        rows, weight = (target[kept], member[kept, None]), (100 - 99 * target)[kept]
        result = audit(logits[kept].sigmoid(), *rows, weight=weight, simulations=100)
        assert result.verdict == "multicalibrate"
        assert result.events.item() == pytest.approx(target[member].sum().item())
        probs = mc.GroupSplines().fit(logits[kept], *rows, weight=weight)(logits, member[:, None])
        ratios.append((probs[member].mean() / truth[member].mean()).item())
    assert np.mean(np.abs(np.array(ratios) - 1)) < 0.1


QUICK = {
    "positives down-sampled": verdicts.Design(rows=8000, keep=(1, 0.1)),
    "sampled in one group": verdicts.Design(0.1, 8000, (0.1, 1), keep_in_one=True),
    "five rows a person": verdicts.Design(rows=3000, cluster=(5, 5), shared=0.6),
    "ten large clusters": verdicts.Design(rows=3000, cluster=(300, 300), shared=0.3),
    "few events, all in clusters": verdicts.Design(0.01, 3000, cluster=(20, 20), shared=1),
    "beta labels": verdicts.Design(rows=1000, smooth=4),
    "all at once": verdicts.Design(0.01, 1500, (0.2, 1), cluster=(1, 9), shared=0.6, count=50),
}


@pytest.mark.parametrize("name", QUICK)
def test_false_alarms_stay_within_alpha(name):
    torch.manual_seed(0)
    people, alarms = verdicts.population(QUICK[name]), 0
    for seed in range(120):
        row, rows = verdicts.observed(QUICK[name], people, people.probs)
        result = audit(people.probs[row], **rows, tolerance=0, simulations=59, seed=seed)
        alarms += result.verdict in ALARMS
    assert alarms <= 6 + 6  # two and a half standard deviations of simulation error


@pytest.mark.parametrize("name", ["positives down-sampled", "five rows a person", "beta labels"])
def test_five_standard_errors_are_found(name):
    torch.manual_seed(0)
    people, found = verdicts.population(QUICK[name]), 0
    error = 5 * verdicts.standard_error(QUICK[name], people)
    for seed in range(30):
        truth = verdicts.shifted(people.probs, people.groups[:, 0], error * (-1) ** seed)
        row, rows = verdicts.observed(QUICK[name], people, truth)
        found += audit(people.probs[row], **rows, tolerance=0, simulations=199).flagged[0].item()
    assert found >= 25


def test_clusters_that_are_overconfident_each_in_its_own_way_raise_no_alarm():
    probs, alarms = torch.linspace(0.3, 0.7, 100).repeat(60), 0
    for seed in range(60):
        slope = draw(torch.full((60,), 0.5), seed + 99).repeat_interleave(100) * 2
        target = draw(0.5 + (probs - 0.5) * slope, seed)
        result = audit(probs, target, cluster=torch.arange(6000) // 100, simulations=59, seed=seed)
        alarms += result.verdict in ALARMS
    assert alarms <= 3 + 4


def test_one_dominant_weight_does_no_harm():
    rises = []
    for seed in range(60):
        weight = 1 / torch.rand(2000, generator=torch.manual_seed(seed + 500))
        head = mc.GroupSplines().fit(*calibrated(2000, 8, seed), weight=weight)
        logits, _, groups = calibrated(5000, 8, 999)
        losses = (
            binary_cross_entropy(p, logits.sigmoid())
            for p in (head(logits, groups), logits.sigmoid())
        )
        rises.append((next(losses) - next(losses)).item())
    assert max(rises) < 0.03
    assert np.mean(rises) < 0.004


@each_device
def test_aggregated_rows_need_count():
    probs, target, sizes = [0.1, 0.1, 0.5, 0.5], [1, 0, 1, 0], [6000, 4000, 9000, 1000]
    as_weights = audit(probs, target, weight=sizes)
    assert (as_weights.verdict, "--count" in as_weights.summary) == ("undecided", True)
    assert audit(probs, target, count=sizes).verdict == "recalibrate"
    logits = torch.tensor(probs).logit()
    fitted = mc.GroupSplines().fit(logits, target, count=sizes)(logits)
    assert fitted.tolist() == pytest.approx([0.6, 0.6, 0.9, 0.9], abs=0.002)


def counted_and_expanded(extra):
    """Rates with counts, and the 0/1 rows that they stand for."""
    logits, _, groups = calibrated(400)
    count = (torch.arange(400, device=logits.device) * 7) % 23
    row = torch.repeat_interleave(count)
    outcomes = draw((logits * 0.7 + groups[:, 2])[row].sigmoid())
    rate = (
        torch.zeros_like(logits).double().index_add(0, row, outcomes.double()) / count
    ).nan_to_num()
    others = {"weight": 1.0 + count % 3, "cluster": torch.arange(400, device=row.device) // 2}
    options = {name: others[name] for name in extra}
    expanded = {name: column[row] for name, column in options.items()}
    return (
        (logits, {"target": rate, "groups": groups, "count": count, **options}),
        (logits[row], {"target": outcomes, "groups": groups[row], **expanded}),
    )


@each_device
@pytest.mark.parametrize("extra", [(), ("weight",), ("cluster",), ("weight", "cluster")])
def test_an_audit_of_counts_equals_that_of_the_expanded_rows(extra):
    pair = counted_and_expanded(extra)
    found, expected = (audit(x.sigmoid(), **rows, simulations=200) for x, rows in pair)
    assert found.verdict == expected.verdict == "multicalibrate"
    assert found.summary == expected.summary
    pd.testing.assert_frame_equal(found.to_frame(), expected.to_frame(), rtol=1e-4)


@each_device
@pytest.mark.parametrize("extra", [(), ("weight", "cluster")])
@pytest.mark.parametrize("head", [h for h in HEADS if h.task.name == "binary"], ids=repr)
def test_a_fit_on_counts_equals_that_on_the_expanded_rows(head, extra):
    (logits, counted), _ = pair = counted_and_expanded(extra)
    heads = (type(head)(**head.settings).fit(x, **rows) for x, rows in pair)
    torch.testing.assert_close(*(each(logits, counted["groups"]) for each in heads))


@pytest.mark.parametrize("head", [h for h in HEADS if h.task.name != "binary"], ids=repr)
def test_many_outputs_take_counts_too(head):
    logits, target, groups = rows_for(head)
    count = torch.arange(1000) % 4
    row, kind = torch.repeat_interleave(count), type(head)
    found = kind(**head.settings).fit(logits, target, groups, count=count)(logits, groups)
    expanded = kind(**head.settings).fit(logits[row], target[row], groups[row])
    torch.testing.assert_close(found, expanded(logits, groups))


def test_a_sweep_takes_counts():
    (logits, rows), (each, expanded) = counted_and_expanded(())
    splits = [
        (logits, rows["target"], rows["groups"], None, rows["count"]),
        (each, *expanded.values()),
    ]
    found, expected = (
        mc.sweep([mc.GroupSplines(), mc.PlattScaling()], s, s).scores for s in splits
    )
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize(
    "spelled",
    [
        lambda ids: ids.numpy() * 10**15,
        lambda ids: ids.double() / 4,
        lambda ids: [f"patient {each}" for each in ids.tolist()],
        lambda ids: [(each % 7, str(each)) for each in ids.tolist()],
        lambda ids: pd.Series(ids.numpy()).astype(str).astype("category"),
        lambda ids: pd.to_datetime(ids.numpy(), unit="D"),
        lambda ids: pd.Series(ids.numpy(), dtype="Int64"),
    ],
)
def test_cluster_ids_may_be_of_any_type(spelled):
    logits, _, groups = (column.repeat_interleave(4, 0) for column in calibrated(600))
    ids, target = torch.arange(2400) // 4, draw(logits[::4].sigmoid()).repeat_interleave(4)
    found, expected = (
        audit(logits.sigmoid(), target, groups, cluster=each, simulations=100)
        for each in (spelled(ids), ids)
    )
    pd.testing.assert_frame_equal(found.to_frame(), expected.to_frame(), rtol=1e-5)
    alone = audit(logits[::4].sigmoid(), target[::4], groups[::4], simulations=100)
    torch.testing.assert_close(found.noise_floor, alone.noise_floor, rtol=0.2, atol=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"count": [1.5, 1]}, "whole numbers"),
        ({"count": [-1, 1]}, "whole numbers"),
        ({"count": [np.nan, 1]}, "whole numbers"),
        ({"count": [0, 0]}, "no rows"),
        ({"count": [1]}, r"count must have shape \(2,\)"),
        ({"cluster": ["a"]}, r"cluster must have shape \(2,\)"),
        ({"cluster": ["a", None]}, "missing id"),
        ({"cluster": pd.Series(["a", pd.NA], dtype="string")}, "missing id"),
        ({"cluster": np.array([1, np.nan])}, "missing id"),
        ({"cluster": np.array(["2027-01-01", "NaT"], "M8[ns]")}, "missing id"),
        ({"cluster": torch.tensor([2.0**25, 1])}, "merges ids"),
    ],
)
def test_bad_counts_and_clusters_are_refused(options, message):
    for call in (audit, mc.GroupSplines().fit, mc.PlattScaling().fit):
        with pytest.raises(ValueError, match=message):
            call([0.3, 0.6], [0, 1], **options)


@each_device
def test_the_head_learns_nothing_from_repeated_people():
    logits, target, _ = (column.repeat_interleave(12, 0) for column in calibrated(1500))
    person = torch.arange(18_000, device=logits.device) // 12
    branches = (person % 60)[:, None] == torch.arange(60, device=person.device)
    losses = {}
    for name, cluster in (("rows", None), ("people", person)):
        probs = mc.GroupSplines().fit(logits, target, branches, cluster=cluster)(logits, branches)
        losses[name] = binary_cross_entropy(probs, logits.sigmoid()).item()
    best = binary_cross_entropy(logits.sigmoid(), logits.sigmoid()).item()
    assert losses["people"] < best + 0.003 < best + 0.03 < losses["rows"]


@pytest.mark.parametrize(("rate", "rows"), [(0.4, 40), (0.4, 150), (0.01, 50), (0.001, 4000)])
def test_too_few_rows_are_undecided_and_the_rows_asked_for_decide(rate, rows):
    def audited(rows):
        probs = torch.full((rows,), rate)
        return audit(probs, torch.arange(rows) < round(rate * rows), calibrated(rows)[2])

    few = audited(rows)
    assert few.verdict == "undecided"
    assert f"About {few.rows_needed:,} rows" in few.summary
    assert audited(few.rows_needed).verdict == "leave"
    assert audited(few.rows_needed // 3).verdict == "undecided"


def test_no_tolerance_does_not_make_everything_undecided():
    logits, target, groups = calibrated(5000)
    assert audit(logits.sigmoid(), target, groups, tolerance=0).verdict == "leave"
    assert audit(logits.sigmoid(), target, groups, tolerance=0.001).verdict == "undecided"


@each_device
def test_the_summary_is_of_the_audited_model_and_repeats_no_group():
    logits, _, groups = calibrated(40_000, shares=(0.2, 0.5))
    small, truth = groups[:, 0], logits.sigmoid() * 0.6
    groups = torch.stack([small, ~small, small & groups[:, 3], groups[:, 2]], 1)
    probs = truth + torch.where(small, 0.05, 0.2)
    result = audit(probs, draw(truth), groups, group_names=["a", "not a", "part of a", "b"])
    overall, own = (
        100 * (x.mean_score - x.observed_rate).flatten()[0].item() for x in (result.overall, result)
    )
    first, second = (result.summary.index(f"too high by {x:.1f}") for x in (overall, own))
    assert first < result.summary.index('"a"') < second
    assert "too low" not in result.summary
    assert "one correction for everyone would leave it" in result.summary
    assert {c.name: c.named for c in result.culprits} == {"a": 1, "not a": 0, "part of a": 0}
    table = result.to_frame().set_index("group")
    assert table.recalibrated_score["a"] < table.observed_rate["a"] < table.mean_score["a"]


def test_groups_that_are_off_for_their_own_reasons_are_each_named():
    logits, _, groups = calibrated(40_000, 8, shares=(0.2, 0.3))
    target = draw((logits + groups[:, 1] - groups[:, 5].float()).sigmoid())
    result = audit(logits.sigmoid(), target, torch.cat([groups, ~groups], 1), simulations=200)
    assert {culprit.name for culprit in result.culprits if culprit.named} == {"group 1", "group 5"}


@each_device
def test_each_predicted_class_is_tested():
    logits = torch.stack([calibrated(9000, seed=seed)[0] * 2 for seed in range(3)], 1)
    noise = torch.stack([calibrated(9000, seed=seed)[0].add(0.4).div(1.5) for seed in (3, 4, 5)], 1)
    target = (logits - (-torch.special.ndtr(noise).log()).log()).argmax(1)
    logits[:, 0] += 1.5
    rows = mc.TopLabel(mc.GroupSplines()).fit(logits, target)(logits), logits.argmax(1) == target
    assert audit(*rows, top_label=True, simulations=200).verdict == "leave"
    result = audit(*rows, predicted=logits.argmax(1), simulations=200)
    assert (result.verdict, result.names, result.top_label) == ("multicalibrate", [], True)
    assert '"predicted class 0" (too high' in result.summary
    assert result.classes.count.tolist() == logits.argmax(1).cpu().bincount().tolist()
    assert [each["group"] for each in result.to_dict()["classes"]] == result.class_names
