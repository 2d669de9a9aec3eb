"""Groups as tables of any library, with their names; and dates as groups."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from bs4 import BeautifulSoup

import torchmc as mc
from tests.examples import draw, people, where

FORMS = {
    "pandas": lambda table: table,
    "polars": pl.from_pandas,
    "Arrow": lambda table: pa.Table.from_pandas(table, preserve_index=False),
    "a mapping": lambda table: {name: table[name].to_numpy() for name in table},
    "records": lambda table: table.to_dict("records"),
}


@pytest.fixture(scope="module")
def rows():
    logits, table = people(3000)
    return logits, draw((logits + where(table["job"] == "cook")).sigmoid()), table


@pytest.mark.parametrize("form", FORMS)
def test_a_table_is_what_groups_makes_of_it(form, rows):
    logits, target, table = rows
    table = table[["job", "income", "owner", "day"]]
    groups, given, probs = mc.Groups(table).fit(table), FORMS[form](table), logits.sigmoid()
    expected = mc.audit(probs, target, groups(table), group_names=groups.names, simulations=99)
    assert mc.audit(probs, target, given, simulations=99).to_dict() == expected.to_dict()
    assert torch.equal(
        mc.functional.ece(probs, target, given), mc.functional.ece(probs, target, groups(table))
    )
    metric = mc.GroupSmoothECE(groups, "none")
    torch.testing.assert_close(metric(probs, target, given), expected.smece.float())
    head = mc.GroupSplines().fit(logits, target, given)
    assert head.explain().names == groups.names
    assert torch.equal(head(logits.numpy(), given), head(logits, groups(table)))
    mended = mc.FeatureCorrection().fit(logits, target, features=given)
    torch.testing.assert_close(mended(logits, features=given), mended(logits, features=table))


def test_names_travel_with_the_head_and_one_record_is_enough(rows, tmp_path):
    logits, target, table = rows
    mc.GroupSplines().fit(logits, target, table[["job", "age"]]).save(tmp_path / "head")
    head = mc.load(tmp_path / "head")
    expected = head(logits, table)[4:5]
    for record in table.iloc[4], table.iloc[4].to_dict(), pl.from_pandas(table[4:5]):
        torch.testing.assert_close(head(logits[4:5], record), expected)


def test_dummies_are_membership_under_their_own_names_in_any_order(rows):
    logits, target, table = rows
    dummies = pd.get_dummies(table["job"])
    assert mc.audit(logits.sigmoid(), target, dummies.astype(int), simulations=99).names == list(
        dummies
    )
    head = mc.GroupSplines().fit(logits, target, dummies)
    assert torch.equal(head(logits, dummies.iloc[:, ::-1]), head(logits, dummies.to_numpy()))
    with pytest.raises(ValueError, match="no column 'cook'"):
        head(logits, dummies.drop(columns="cook"))


def test_a_series_is_a_column_unless_it_is_known_to_be_ids(rows):
    logits, target, table = rows
    probs, ids = logits.sigmoid(), table["age"] % 3
    for series in table["job"], pl.from_pandas(table)["job"]:
        assert mc.audit(probs, target, series, simulations=99).names[0] == "job=cook"
    assert mc.audit(probs, target, table["job"].to_numpy(), simulations=99).names[0] == "group=cook"
    assert mc.audit(probs, target, ids, simulations=99).names == ["age=0", "age=1", "age=2"]
    assert mc.audit(probs, target, ids, group_names=[*"abc"], simulations=99).names == [*"abc"]
    with pytest.raises(ValueError, match="names its own groups"):
        mc.audit(probs, target, table[["job"]], group_names=["a"])
    with pytest.raises(ValueError, match="nothing here says how to split"):
        mc.GroupECE(5).update(probs, target, table[["job"]])


def test_a_sweep_keeps_the_calibration_rows_groups(rows):
    logits, target, table = rows
    splits = [
        (logits[x], target[x], table[["job", "age"]][x]) for x in (slice(2000), slice(2000, None))
    ]
    result = mc.sweep([mc.PlattScaling(), mc.GroupSplines()], *splits)
    assert result.best.groups == mc.Groups(["job", "age"]).fit(table[:2000])
    assert pickle.loads(pickle.dumps(mc.functional.ece)) is mc.functional.ece


@pytest.mark.parametrize(
    ("column", "names"),
    [
        ("day:year", lambda x: "day=" + x.dt.strftime("%Y")),
        ("day:quarter", lambda x: "day=" + x.dt.strftime("%Y-Q") + x.dt.quarter.astype(str)),
        ("day:month", lambda x: "day=" + x.dt.strftime("%Y-%m")),
        ("day", lambda x: "day=" + x.dt.strftime("%Y-%m")),
        ("day:weekday", lambda x: "day:weekday=" + x.dt.day_name().str[:3]),
        ("day:hour", lambda x: "day:hour=" + x.dt.hour.astype(str)),
    ],
)
@pytest.mark.parametrize("as_text", [False, True])
def test_periods_equal_pandas(column, names, as_text):
    seconds = np.random.default_rng(0).integers(-300 * 86_400, 300 * 86_400, 500)
    dates = pd.Series(pd.to_datetime(seconds, unit="s"))
    table = {"day": [*(dates.astype(str) if as_text else dates), None]}
    groups = mc.Groups.from_dict(mc.Groups([column]).fit(table).to_dict())
    member = groups(table)
    assert (member.sum(1) == 1).all()
    assert [groups.names[n] for n in member.byte().argmax(1)] == [*names(dates), "day is missing"]


def test_dates_in_ranges_and_conditions(rows):
    table = rows[2]
    late = {"late summers": {"day": {">=": pd.Timestamp("2025-01-01"), "month": [7, 8]}}}
    groups = mc.Groups(ranges={"day": ["2024-07-01", "2025-01-01"]}, conditions=late).fit(table)
    assert groups.names[1] == "2024-07-01<=day<2025-01-01"
    day = table["day"]
    expected = [day.between("2024-07-01", "2024-12-31"), day.between("2025-07-01", "2025-08-31")]
    assert groups(table)[:, [1, 3]].T.tolist() == [list(each) for each in expected]
    with pytest.raises(ValueError, match="month takes 1 to 12"):
        mc.Groups(conditions={"odd": {"day": {"month": 0}}})


def test_an_audit_shows_itself_in_a_notebook(rows):
    logits, target, table = rows
    audit = mc.audit(logits.sigmoid(), target, table["job"].replace("cook", "<i>"), simulations=99)
    page = BeautifulSoup(audit._repr_html_(), "html.parser")
    assert page.p.text == audit.summary
    assert [row.td.text for row in page.select("tbody tr")] == [*audit.names, "Everyone"]
