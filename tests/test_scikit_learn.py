import numpy as np
import pytest
import torch
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, GroupKFold, KFold, TimeSeriesSplit
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC
from sklearn.tree import DecisionTreeClassifier
from sklearn.utils.estimator_checks import check_estimator

import torchmc as mc
from tests.examples import draw, excess_loss, people, where


def rows(size=4000, seed=0):
    logits, table = people(size, seed)
    truth = (logits + 1.5 * where(table["job"] == "cook")).sigmoid()
    return table[["job", "age"]].assign(score=logits), draw(truth, seed).int().numpy(), truth


def blind(last=None):
    """It sees the score, and not the job."""
    only_score = make_column_transformer((StandardScaler(), ["score"]))
    return make_pipeline(only_score, LogisticRegression() if last is None else last)


def excess(model):
    X, _, truth = rows(seed=1)
    return excess_loss(torch.tensor(model.predict_proba(X)[:, 1]), truth)


@pytest.mark.filterwarnings("ignore")
def test_it_passes_scikit_learns_checks():
    found = check_estimator(mc.MulticalibratedClassifier(LogisticRegression(), cv=3), on_fail=None)
    assert [(x["check_name"], x["exception"]) for x in found if x["status"] == "failed"] == []
    assert len(found) > 50


@pytest.mark.parametrize(
    "settings",
    [
        {"groups": ["job"]},
        {"groups": [0], "cv": TimeSeriesSplit(3)},
        {"groups": mc.Groups(["job"], ranges={"age": [50]}), "estimator": blind(LinearSVC())},
        {"head": mc.FeatureCorrection()},
    ],
    ids=str,
)
def test_it_mends_what_the_estimator_does_not_see(settings):
    X, y, _ = rows()
    model = mc.MulticalibratedClassifier(**{"estimator": blind(), **settings})
    assert excess(clone(model).fit(X, y)) < excess(blind().fit(X, y)) / 5


def test_it_never_calibrates_on_rows_that_the_estimator_knows():
    """A tree knows its own rows by heart, and here each person's row comes three times."""
    X, y, _ = rows(1500)
    tree = mc.MulticalibratedClassifier(blind(DecisionTreeClassifier(random_state=0)))
    person = np.tile(np.arange(1500), 3)
    for fitted in (
        clone(tree).fit(X, y),
        clone(tree).fit(X.iloc[person], y[person], groups=person),
        clone(tree).set_params(cv=GroupKFold(3)).fit(X.iloc[person], y[person], groups=person),
    ):
        assert 0.25 < fitted.predict_proba(X).min() < fitted.predict_proba(X).max() < 0.75
    for cv in KFold(3).split(person), [(np.arange(4500), np.arange(9))]:
        with pytest.raises(ValueError, match="both sides"):
            clone(tree).set_params(cv=list(cv)).fit(X.iloc[person], y[person], groups=person)


def test_a_frozen_estimator_stays_as_it_is_and_weights_undo_down_sampling():
    trained = blind().fit(*rows(500, 2)[:2])
    before, (X, y, _) = trained[-1].coef_.copy(), rows(20_000)
    kept = (y == 1) | (np.arange(len(y)) % 10 == 0)
    for estimator in FrozenEstimator(trained), blind():
        model = mc.MulticalibratedClassifier(estimator, ["job"])
        assert excess(model.fit(X[kept], y[kept], sample_weight=10 - 9 * y[kept])) < 0.006
    assert np.array_equal(trained[-1].coef_, before)


def test_in_a_pipeline_and_a_search_with_many_named_classes():
    X, y, _ = rows(2000)
    X, y = (
        X.assign(job=X["job"] == "cook"),
        np.array(["no", "yes", "old"])[np.where(X["age"] > 80, 2, y)],
    )
    pipeline = make_pipeline(
        StandardScaler(), mc.MulticalibratedClassifier(LogisticRegression(), [0], cv=3)
    )
    grid = {"multicalibratedclassifier__estimator__C": [0.1, 1]}
    search = GridSearchCV(pipeline, grid, cv=2, scoring="neg_log_loss", error_score="raise").fit(
        X, y
    )
    np.testing.assert_allclose(search.predict_proba(X).sum(1), 1)
    assert (search.predict(X) == y).mean() > 0.65
    with pytest.raises(ValueError, match="no column names"):
        pipeline.set_params(multicalibratedclassifier__groups=["job"]).fit(X, y)
