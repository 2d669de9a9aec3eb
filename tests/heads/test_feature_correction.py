"""FeatureCorrection, against the probabilities that its labels were drawn from."""

import datetime
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import LogisticRegressionCV
from torch.testing import assert_close

import torchmc as mc
from tests.examples import draw, draw_classes, excess_loss, people, where
from torchmc._inputs.features import calendar
from torchmc._solvers.features import correction
from torchmc._solvers.features.network import Training
from torchmc._solvers.features.terms import Terms, design

ERRORS = {
    "a level": lambda t: 1.0 * (t["job"] == "retired"),
    "a missing level": lambda t: 1.0 * t["job"].isna(),
    "a skewed amount": lambda t: np.sin(np.log(t["balance"])),
    "a gap": lambda t: 1.2 * t["income"].isna(),
    "weekends": lambda t: 1.0 * (t["day"].dt.weekday >= 5),
    "a season": lambda t: 1.0 * t["day"].dt.month.isin([6, 7, 8]),
    "drift": lambda t: 1.0 * (t["day"] > "2025-03-01"),
    "an interaction alone": lambda t: 1.4 * (t["owner"] - 0.4) * np.sign(t["age"] - 53.5),
}


def problem(rows, seed=0, error=ERRORS["a level"]):
    logits, table = people(rows, seed)
    truth = (logits + where(error(table))).sigmoid()
    return logits, draw(truth, seed), table, truth


def fitted(logits, target, features, **named):
    return mc.FeatureCorrection().fit(logits, target, features=features, **named)


@pytest.fixture(scope="module")
def head():
    return fitted(*problem(3000)[:3])


@pytest.mark.parametrize("error", ERRORS)
def test_it_mends_most_of(error):
    logits, target, table, _ = problem(8000, 0, ERRORS[error])
    later, _, unseen, truth = problem(5000, 1, ERRORS[error])
    overall = excess_loss(mc.GroupSplines().fit(logits, target)(later), truth)
    assert excess_loss(fitted(logits, target, table)(later, features=unseen), truth) < overall / 3


@pytest.mark.parametrize("spell", [lambda codes: codes, lambda codes: np.char.mod("z%d", codes)])
def test_thousands_of_levels_are_shrunk_as_an_oracle_would(spell):
    """The oracle knows the spread of the effects, and takes each level's posterior mean."""
    rng = np.random.default_rng(0)
    effect, level = torch.tensor(rng.normal(0, 0.8, 2000)), rng.integers(2000, size=40_000)
    codes, target = rng.permutation(90_000)[:2000] + 10_000, draw(effect[level].sigmoid())
    head = fitted(torch.zeros(40_000), target, {"zip": spell(codes[level])})
    grid = torch.linspace(-4, 4, 201).double()
    size, events = (torch.tensor(np.bincount(level, x, 2000))[:, None] for x in (None, target))
    log = events * grid - size * torch.nn.functional.softplus(grid) - (grid / 0.8) ** 2 / 2
    best = excess_loss(log.softmax(1) @ grid.sigmoid(), effect.sigmoid())
    probs = head(torch.zeros(2000), features={"zip": spell(codes)})
    assert excess_loss(probs, effect.sigmoid()) < 1.15 * best
    unseen = head(torch.zeros(1), features={"zip": spell(np.array([50_000_000]))})
    assert unseen.item() == pytest.approx(0.5, abs=0.06)


def test_it_does_no_harm_with_useless_features():
    harms = []
    for seed in range(8):
        torch.manual_seed(seed)
        logits, useless = 1.5 * torch.randn(6500), pd.DataFrame(torch.randn(6500, 50).numpy())
        head = fitted(logits[:1500], draw(logits[:1500].sigmoid(), seed), useless[:1500])
        probs = head(logits[1500:], features=useless[1500:])
        harms.append(excess_loss(probs, logits[1500:].sigmoid()))
    assert np.mean(harms) < 0.001


def test_on_embeddings_it_matches_ridge_regression():
    torch.manual_seed(0)
    vectors = torch.randn(6000, 24) @ torch.randn(24, 128) / 5 + torch.randn(6000, 128) / 2
    truth = (vectors @ torch.randn(128) / 8).sigmoid()
    target = draw(truth)[:2000]
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        ridge = LogisticRegressionCV(scoring="neg_log_loss").fit(vectors[:2000], target)
    theirs = excess_loss(torch.tensor(ridge.predict_proba(vectors[2000:])[:, 1]), truth[2000:])
    head = fitted(torch.zeros(2000), target, vectors[:2000].half())
    ours = excess_loss(head(torch.zeros(4000), features=vectors[2000:]), truth[2000:])
    assert ours < 1.15 * theirs


def test_a_rare_outcome_is_mended_from_down_sampled_rows():
    logits, table = people(400_000)
    logits, is_off = logits - 6, where(table["job"] == "retired").bool()
    truth = (logits + 2 * is_off).sigmoid()
    target = draw(truth)
    kept = (target + draw(torch.full_like(truth, 0.01), 1) > 0).numpy()
    head = fitted(logits[kept], target[kept], table[kept], weight=100 - 99 * target[kept])
    probs = head(logits[:50_000], features=table[:50_000])
    for side in is_off[:50_000], ~is_off[:50_000]:
        assert (probs[side].sum() / truth[:50_000][side].sum()).item() == pytest.approx(1, abs=0.12)


def test_counts_equal_the_expanded_rows():
    logits, _, table, truth = problem(300)
    count = 1 + torch.arange(300) % 20
    events = torch.binomial(count.double(), truth, torch.Generator().manual_seed(0))
    row = torch.arange(300).repeat_interleave(count)
    labels = torch.cat([torch.arange(n) < k for n, k in zip(count, events, strict=True)])
    expanded = fitted(logits[row], labels, table.iloc[row])
    counted = fitted(logits, events / count, table, count=count)
    assert_close(counted(logits, features=table), expanded(logits, features=table))


@pytest.mark.parametrize("kind", ["count", "cluster"])
def test_repeated_rows_are_not_learned_by_heart(kind):
    logits, table = people(600)
    truth, row = logits.sigmoid(), torch.arange(600).repeat_interleave(10)
    if kind == "cluster":  # each person's one label, ten times over
        head = fitted(logits[row], draw(truth)[row], table.iloc[row], cluster=row)
    else:
        head = fitted(logits[row], draw(truth[row]), table.iloc[row])
    assert excess_loss(head(logits, features=table), truth) < (
        0.006 if kind == "cluster" else 0.001
    )


def test_a_table_gives_the_same_head_on_every_device(device, head):
    logits, target, table, _ = problem(3000)
    probs = fitted(logits.to(device), target.to(device), table)(logits.to(device), features=table)
    assert probs.device == device
    assert_close(probs.cpu(), head(logits, features=table), atol=0.01, rtol=0)


def test_named_groups_are_mended_beside_the_features():
    logits, _, table, truth = problem(12_000)
    groups = torch.arange(12_000)[:, None] % 100 == torch.arange(100)  # more than the terms take
    truth = (truth.logit() + 2.0 * groups[:, 99]).sigmoid()
    probs = fitted(logits, draw(truth), table, groups=groups)(logits, groups, features=table)
    assert (probs - truth)[groups[:, 99]].mean().abs() < 0.08
    assert (probs - truth)[where(table["job"] == "retired").bool()].mean().abs() < 0.025


def test_it_goes_inside_the_wrappers_and_the_sweep(tmp_path):
    _, table = people(3000)
    torch.manual_seed(0)
    logits, shift = 2 * torch.randn(3000, 3), where(table["owner"])[:, None]
    classes, labels = draw_classes((logits * shift).softmax(1)), draw((logits + shift).sigmoid())
    for wrapper, target in (mc.TopLabel, classes), (mc.PerLabel, labels):
        rows = logits, target, None, None, None, None, table
        result = mc.sweep([wrapper(mc.GroupSplines()), wrapper(mc.FeatureCorrection())], rows, rows)
        assert result.best is result.heads[1]
        result.best.save(tmp_path / "head")
        assert torch.equal(
            *(x(logits, features=table) for x in (result.best, mc.load(tmp_path / "head")))
        )


FORMS = {
    "a mapping of lists": lambda t: t.astype(object).where(t.notna(), None).to_dict("list"),
    "other order and more columns": lambda t: t[t.columns[::-1]].assign(note="hello"),
    "nullable dtypes": lambda t: t.convert_dtypes(),
    "categories": lambda t: t.astype({"job": "category"}),
    "text": lambda t: t.astype("string"),
    "date objects": lambda t: t.assign(day=t["day"].dt.date),
    "a time zone": lambda t: t.assign(
        day=t["day"].dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo")
    ),
    "arrays": lambda t: {name: t[name].to_numpy() for name in t},
}


@pytest.mark.parametrize("form", FORMS)
def test_the_form_of_the_table_changes_nothing(form, head):
    logits, target, table, _ = problem(3000)
    expected, changed = head(logits, features=table), FORMS[form](table)
    assert_close(head(logits, features=changed), expected)
    assert_close(
        fitted(logits, target, {name: changed[name] for name in table})(logits, features=table),
        expected,
    )


def test_one_record_and_strange_values_give_probabilities(head):
    logits, table = people(5)
    assert_close(head(logits[:1], features=table[:1]), head(logits, features=table)[:1])
    assert head(logits[:0], features=table[:0]).shape == (0,)
    assert_close(head(logits, features=head.encoding(table)), head(logits, features=table))
    strange = {name: [None] * 5 for name in table} | {
        "balance": [np.inf, -np.inf, 1e300, np.nan, 0],
        "job": ["astronaut", 7, None, "", "nurse"],
        "day": [None, "1900-01-01", "2200-06-30 12:00", "", datetime.date(2025, 1, 1)],
    }
    assert ((head(logits, features=strange).logit() - logits).abs() < 1.5).all()


def test_bad_features_say_why(head):
    logits, target, table, _ = problem(300)
    for features, error, message in [
        (None, ValueError, "call it with features="),
        (table[:7], ValueError, "7 rows"),
        (table.drop(columns="job"), ValueError, "no column 'job'"),
        (table.assign(age="old"), ValueError, "'age', row 0: 'old' is not a number"),
        (table.assign(day="03/04/2025"), ValueError, "'day', row 0: .* not a date"),
        (table.assign(day=20250304), ValueError, "not a date"),
        (torch.zeros(300, 6), TypeError, "fitted on a table"),
    ]:
        with pytest.raises(error, match=message):
            head(logits, features=features)
    for features, message in [
        (None, "needs features="),
        (table[:7], "7 rows"),
        ({"constant": [1] * 300}, "one value only"),
        (table[["age", "age"]], "two columns called 'age'"),
        (torch.zeros(300, 4097), "1 to 4,096 columns"),
        (torch.zeros(300, 2, 2), r"shape \(N, D\)"),
    ]:
        with pytest.raises(ValueError, match=message):
            fitted(logits, target, features)
    with pytest.raises(ValueError, match="reads no features"):
        mc.GroupSplines().fit(logits, target, features=table)
    with pytest.raises(ValueError, match="keep names 'agee'"):
        mc.FeatureCorrection("agee").fit(logits, target, features=table)


LEAKS = {
    "the label": (lambda y, rng: y, "is the label"),
    "the label in words": (lambda y, rng: np.where(y, "no", "yes"), "the label"),
    "with mistakes": (lambda y, rng: y ^ (rng.random(len(y)) < 0.01 * y.mean()), "gives"),
    "with noise": (lambda y, rng: y + rng.normal(0, 0.1, len(y)), "gives"),
    "an amount lost": (lambda y, rng: y * rng.exponential(size=len(y)), "gives"),
    "a reason": (lambda y, rng: np.where(y & (rng.random(len(y)) < 0.6), "debt", None), "gives"),
    "a row number": (lambda y, rng: np.arange(len(y)), "an identifier"),
    "a name": (lambda y, rng: np.char.mod("person %d", np.arange(len(y))), "an identifier"),
    "doubtful dates": (
        lambda y, rng: np.char.mod("03/%d/2025", np.arange(len(y)) % 28 + 1),
        "dates",
    ),
}


@pytest.mark.parametrize("leak", LEAKS)
@pytest.mark.parametrize("base", [0, -4])
def test_what_leaks_or_identifies_is_left_out(leak, base):
    logits, table = people(3000)
    logits, (make, why) = logits + base, LEAKS[leak]
    target = draw(logits.sigmoid())
    column = make(target.bool().numpy(), np.random.default_rng(0))
    with pytest.warns(UserWarning, match=f"left out 'extra', since it .*{why}"):
        head = fitted(logits, target, table.assign(extra=column))
    assert head.encoding.columns == list(table)
    assert list(head.explain().left_out) == ["extra"]


def test_a_strong_feature_is_no_leak_and_keep_reads_one():
    torch.manual_seed(0)
    x = torch.randn(4000, 2)
    target = draw((3 * x[:, 0]).sigmoid())
    assert fitted(torch.zeros(4000), target, x).encoding.left_out == {}
    x[:, 1] = target
    with pytest.warns(UserWarning, match="'1', since it is the label"):
        head = fitted(torch.zeros(4000), target, x)
    assert torch.equal(head(x[:, 0], features=x), head(x[:, 0], features=x * torch.tensor([1, 0])))
    kept = mc.FeatureCorrection(keep=["1"]).fit(torch.zeros(4000), target, features=x)
    assert (kept(torch.zeros(4000), features=x) - target).abs().mean() < 0.02


def test_it_explains_itself(head):
    logits, target, table, _ = problem(3000)
    effects, frame = head.explain(), head.explain().to_frame().set_index("rows")
    assert next(iter(effects.importance)) == "job"
    assert effects.importance["job"] == pytest.approx(0.4, abs=0.1)  # 1 for a fifth of the rows
    moved = head(logits, features=table) - mc.GroupSplines().fit(logits, target)(logits)
    for name, rows in (
        ("job=retired", table["job"] == "retired"),
        ("income is missing", table["income"].isna()),
    ):
        assert frame.loc[name, "share"] == pytest.approx(rows.mean())
        assert frame.loc[name, "shift"] == pytest.approx(
            moved[where(rows).bool()].mean().item(), abs=1e-6
        )
    assert effects.reach[1.0] == pytest.approx(moved.abs().max().item())
    assert "job=retired" in repr(effects).splitlines()[2]


def test_only_a_long_fit_shows_progress(monkeypatch, capsys):
    fitted(*problem(300)[:3])
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(correction, "_QUIET_SECONDS", 0)
    fitted(*problem(300)[:3])
    assert "FeatureCorrection: round" in capsys.readouterr().err


def test_the_calendar_equals_pandas():
    seconds = np.random.default_rng(0).integers(-5e9, 9e9, 20_000)
    dates = pd.to_datetime(seconds, unit="s")
    found = calendar(torch.tensor(seconds).double())
    assert [x.tolist() for x in found] == [
        list(x) for x in (dates.month, dates.weekday, dates.hour)
    ]


def test_the_written_out_gradient_equals_autograds():
    torch.manual_seed(0)
    inputs, offsets, target = torch.randn(3, 50), torch.randn(2, 50), torch.rand(50)
    terms = Terms(torch.arange(3), torch.zeros(3), torch.ones(3), torch.full((3,), 0.3))
    rows = mc.heads.base.LogitRows(target.double(), None, None, None, None, target.double())
    training = Training(rows, torch.arange(50) % 2, inputs, terms, offsets)
    point, weight = training.point.normal_().clone().requires_grad_(), torch.rand(2, 50)
    inner, bias, outer = training._parts(point)
    units = outer[:, None] * (inner @ design(inputs, terms) + bias[:, None]).relu()
    logits = units.view(2, -1, 50).sum(1) + offsets
    torch.nn.BCEWithLogitsLoss(weight, reduction="sum")(logits, target.expand(2, -1)).backward()
    training._step(inputs, offsets, target, weight, torch.tensor(0.0), 50)
    assert_close(training.mean * 10, point.grad, atol=1e-4, rtol=1e-4)
