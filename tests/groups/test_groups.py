"""Groups against pandas, which states the same predicates independently."""

import copy
import json
import pickle
import warnings
from itertools import combinations

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch

from torchmc import Groups
from torchmc.groups import CellError
from torchmc.tables import read_table


def people(rows=600, seed=0):
    rng = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "job": rng.choice(["007", "7", "NA", "café", None], rows),
            "sex": rng.integers(1, 3, rows),
            "age": rng.integers(18, 90, rows),
            "income": np.where(rng.random(rows) < 0.1, np.nan, rng.lognormal(10, 1, rows)),
        }
    )


def members(groups, table):
    return dict(zip(groups.names, groups(table).T.tolist(), strict=True))


def test_levels_ranges_and_missing_match_pandas():
    frame = people()
    expected = {
        "job=7": frame.job == "7",
        "job=007": frame.job == "007",
        "job=NA": frame.job == "NA",
        "job=café": frame.job == "café",
        "job is missing": frame.job.isna(),
        "sex=1": frame.sex == 1,
        "sex=2": frame.sex == 2,
        "income<20000": frame.income < 20000,
        "20000<=income<50000.5": frame.income.between(20000, 50000.5, inclusive="left"),
        "income>=50000.5": frame.income >= 50000.5,
        "income is missing": frame.income.isna(),
    }
    groups = Groups(["job", "sex"], ranges={"income": [2e4, 50000.5]}).fit(frame)
    assert groups.names == list(expected)
    assert members(groups, frame) == {name: rows.tolist() for name, rows in expected.items()}
    assert groups(frame).dtype == torch.bool
    assert groups(frame).is_contiguous()


@pytest.mark.parametrize(("depth", "min_size", "rows"), [(2, 1, 1), (3, 12, 12), (3, 0.05, 30)])
def test_intersections_are_those_that_groupby_finds(depth, min_size, rows):
    frame = people().assign(old=lambda f: f.age >= 60)
    names = ["job", "sex", "old"]
    expected = [
        tuple(part.index)
        for size in range(1, depth + 1)
        for crossed in combinations(names, size)
        for _, part in frame.groupby(list(crossed), dropna=False)
        if len(part) >= rows
    ]
    found = Groups(names, depth=depth, min_size=min_size).fit(frame)(frame)
    assert sorted(tuple(np.flatnonzero(column)) for column in found.T.numpy()) == sorted(expected)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_quantiles_partition_the_rows_evenly(seed, dtype):
    rng = np.random.default_rng(seed)
    table = {"x": (rng.normal(size=5000) * 10.0 ** (3 * seed - 6) + seed % 2).astype(dtype)}
    found = Groups(quantiles={"x": 5}).fit(table)(table)
    assert (found.sum(1) == 1).all()
    assert found.sum(0).tolist() == pytest.approx([1000] * 5, abs=25)


@pytest.mark.parametrize(
    ("values", "names"),
    [
        ([-1] * 90 + list(range(1, 11)), ["x<1", "x>=1"]),
        ([100] * 90 + list(range(10)), ["x<100", "x>=100"]),
        ([5] * 10, ["x=5"]),
        ([None] * 10, ["x is missing"]),
    ],
)
def test_quantiles_keep_ties_together(values, names):
    assert Groups(quantiles={"x": 4}).fit({"x": values}).names == names


def test_a_plain_name_cuts_amounts_and_lists_codes():
    frame = people()
    assert len(Groups(["age"]).fit(frame)) == 4
    assert len(Groups(levels=["age"]).fit(frame)) == frame.age.nunique()
    assert len(Groups("zip").fit({"zip": [f"{i % 50:05}" for i in range(100)]})) == 50


def test_na_is_a_level_of_a_category_and_a_gap_among_amounts():
    groups = Groups(["code"], ranges={"age": [30]})
    table = {"code": ["1", "NA", ""], "age": ["20", "NA", ""]}
    assert members(groups.fit(table), table) == {
        "code=1": [1, 0, 0],
        "code=NA": [0, 1, 0],
        "code is missing": [0, 0, 1],
        "age<30": [1, 0, 0],
        "age is missing": [0, 1, 1],
    }


SPELLINGS = {
    "list": [1, 2, 1],
    "floats": [1.0, 2.0, 1.0],
    "text": ["1", " 2 ", "1.0"],
    "bytes": np.array([b"1", b"2", b"1"]),
    "mixed": np.array([1, "2", 1.0], dtype=object),
    "int8": np.array([1, 2, 1], dtype=np.int8),
    "tensor": torch.tensor([1, 2, 1]),
    "bfloat16": torch.tensor([1.0, 2, 1], dtype=torch.bfloat16, requires_grad=True),
    "scalar tensors": list(torch.tensor([1, 2, 1])),
    "nullable": pd.Series([1, 2, 1], dtype="Int64", index=[9, 4, 4]),
    "category": pd.Series(pd.Categorical(["1", "2", "1"], categories=["3", "2", "1"])),
    "arrow": pa.array([1, 2, 1]),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_level_is_the_same_however_it_arrives(spelling):
    groups = Groups(["x"], conditions={"big": {"x": {">": 1}}}).fit({"x": SPELLINGS[spelling]})
    for served in SPELLINGS.values():
        assert members(groups, {"x": served}) == {
            "x=1": [1, 0, 1],
            "x=2": [0, 1, 0],
            "big": [0, 1, 0],
        }


@pytest.mark.parametrize(
    ("fitted", "served"),
    [
        (np.float32([0.1, 0.7]), [0.1, 0.7]),
        ([0.1, 2.5], torch.tensor([0.1, 2.5])),
        ([0.1, 2.5], ["0.10", "2.50"]),
        ([1e-5, 2.5], ["0.00001", "2.5"]),
        (np.array([False, True]), ["FALSE", "True"]),
        (["café", "x"], ["cafe\u0301", "x"]),
        (["a", None], pd.Series(["a", pd.NA], dtype="string")),
        (["1", ""], np.array([1, np.nan])),
        (pd.to_datetime(pd.Series(["2024-01-31", None])), ["2024-01-31", None]),
        ([2**60, 2**60 + 1], np.array([2**60, 2**60 + 1])),
        (np.array([1, np.inf]), np.array([1, np.inf])),
    ],
)
def test_other_spellings_of_one_level(fitted, served):
    assert Groups(["x"]).fit({"x": fitted})({"x": served}).tolist() == [[1, 0], [0, 1]]


def test_an_unseen_level_joins_no_group():
    groups = Groups(["x"]).fit({"x": ["007", "a"]})
    assert not groups({"x": ["7", 7, "A", None]}).any()
    assert not groups({"x": np.array([7, 8])}).any()
    assert groups({"x": []}).shape == (0, 2)


def test_conditions_match_pandas_and_need_no_fit():
    frame = people()
    cases = {
        "and": ({"sex": 1, "age": {"<": 30}}, (frame.sex == 1) & (frame.age < 30)),
        "closed": ({"age": {">=": 19, "<=": 34}}, frame.age.between(19, 34)),
        "any": ([{"sex": 2}, {"age": {">": 80}}], (frame.sex == 2) | (frame.age > 80)),
        "among": ({"job": {"007", "NA"}}, frame.job.isin(["007", "NA"])),
        "not": ({"job": {"!=": "NA"}}, frame.job != "NA"),
        "neither": ({"age": {"not in": range(40)}}, frame.age >= 40),
        "part": ({"job": {"contains": "7"}}, frame.job.isin(["007", "7"])),
        "gap": ({"income": None}, frame.income.isna()),
        "__import__('os')": ({"job": "__import__('os')"}, frame.age < 0),
    }
    groups = Groups(conditions={name: case[0] for name, case in cases.items()}, min_size=10**6)
    assert members(groups, frame) == {name: case[1].tolist() for name, case in cases.items()}


def test_copies_give_the_same_columns_on_new_rows():
    groups = Groups(["job", "age", "income"], conditions={"men": {"sex": 1}}, depth=2)
    groups.fit(people())
    stored = json.loads(json.dumps(groups.to_dict(), allow_nan=False, sort_keys=True))
    new = people(seed=1)
    for twin in (Groups.from_dict(stored), pickle.loads(pickle.dumps(groups)), copy.copy(groups)):
        assert twin == groups
        assert torch.equal(twin(new), groups(new))
    assert Groups.from_dict(stored).fit(new) == groups
    with pytest.raises(ValueError, match="format version 2"):
        Groups.from_dict({**stored, "format_version": 2})
    with pytest.raises(ValueError, match="to_dict"):
        Groups.from_dict({"groups": 3})


def test_row_order_and_batching_change_nothing():
    frame = people(40_000)
    groups = Groups(list(frame), depth=3).fit(frame)
    assert groups == Groups(list(frame), depth=3).fit(frame.iloc[::-1])
    parts = [groups(frame.iloc[:1]), groups(frame.iloc[1:999]), groups(frame.iloc[999:])]
    assert torch.equal(torch.cat(parts), groups(frame))


def test_a_refit_forgets():
    assert Groups(["x"]).fit({"x": ["a"]}).fit({"x": ["b"]}).names == ["x=b"]


WIDE = {name: np.random.default_rng(i).integers(15, size=20_000) for i, name in enumerate("abcd")}


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: Groups(), "at least one"),
        (lambda: Groups(["x"], depth=5), "depth"),
        (lambda: Groups(["x"], min_size=float("nan")), "min_size"),
        (lambda: Groups(map(str, range(300)), depth=2), "45,150 sets of columns"),
        (lambda: Groups(ranges={"x": [3, 2]}), "increasing"),
        (lambda: Groups(quantiles={"x": 10**9}), "2 to 4,096"),
        (lambda: Groups(conditions={"g": "age < 30"}), "maps columns to tests"),
        (lambda: Groups(conditions={"g": {"x": {"~": 1}}}), "'~' is not one of"),
        (lambda: Groups(conditions={"g": {"x": {"<": "a"}}}), "finite number"),
        (lambda: Groups(["x"], conditions={"x=1": {"x": 2}}).fit({"x": [1]}), "two groups"),
        (lambda: Groups(["Job"]).fit(people()), r"no column 'Job'.*'job'"),
        (lambda: Groups(["x", "y"]).fit({"x": [1], "y": [1, 2]}), "differ in length"),
        (lambda: Groups(["x"]).fit({"x": np.zeros((2, 2))}), "one value for each row"),
        (lambda: Groups(["x"]).fit({"x": [[1], [2]]}), "one value for each row"),
        (lambda: Groups(["x"]).fit({"x": []}), "no rows"),
        (lambda: Groups(["x"], min_size=3).fit({"x": [1, 1]}), "minimum size"),
        (lambda: Groups(["x"]).fit({"x": ["1.1", "1.10"]}), "both '1.1' and '1.10'"),
        (lambda: Groups(["id"]).fit({"id": np.arange(1000)}), "'id'.*identifier"),
        (lambda: Groups(["id"]).fit({"id": [f"u{i}" for i in range(1000)]}), "'id'.*identifier"),
        (lambda: Groups(["id"]).fit({"id": [f"u{i}" for i in range(5000)] * 2}), "5,000 levels"),
    ],
)
def test_bad_input_names_its_cause(attempt, message):
    with pytest.raises(ValueError, match=message):
        attempt()


def test_limits_are_met_before_membership_is_allocated():
    with pytest.raises(ValueError, match="more than 4,096 groups"):
        Groups(list(WIDE), depth=3).fit(WIDE)
    groups = Groups(list(WIDE), depth=2).fit(WIDE)
    with pytest.raises(ValueError, match="the limit is 8"):
        groups(dict.fromkeys(WIDE, np.broadcast_to(1, 10**10)))


def test_a_word_among_amounts_is_located():
    with pytest.raises(CellError, match="column 'age', row 1: 'old' is not a number"):
        Groups(ranges={"age": [30]}).fit({"age": [20, "old"]})


def test_unfitted_groups_raise():
    with pytest.raises(RuntimeError, match="not fitted"):
        Groups(["x"])({"x": [1]})


def test_the_papers_credit_default_groups(real_data):
    frame = read_table(real_data / "credit_default" / "UCI_Credit_Card.csv.gz")
    conditions = {
        "young men": {"SEX": 1, "AGE": {"<": 30}},
        "married seniors": {"MARRIAGE": 1, "AGE": {">": 60}},
        "women from graduate school": {"SEX": 2, "EDUCATION": 1},
    }
    assert Groups(conditions=conditions)(frame).sum(0).tolist() == [3281, 225, 6231]


@pytest.mark.parametrize("mark", [".", "\\N", "?", "-"])
def test_a_missing_mark_leaves_an_amount_an_amount(mark):
    ages = [str(age) for age in range(18, 90)] * 2
    clean, marked = (Groups(["age"]).fit({"age": [*ages, gap]}) for gap in (None, mark))
    assert marked == clean
    assert clean({"age": [mark]})[0].tolist() == [name == "age is missing" for name in clean.names]


@pytest.mark.parametrize(
    ("values", "kind"),
    [
        ([f"${thousands},000" for thousands in range(20, 60)], "amounts"),
        ([*map(str, range(18, 90)), "90+"], "amounts"),
        ([f"{day}/3/2024" for day in range(1, 31)], "dates"),
    ],
)
def test_amounts_and_dates_become_levels_only_when_asked(values, kind):
    table = pd.DataFrame({"x": values * 2})
    with pytest.raises(ValueError, match=f"seems to hold {kind}"):
        Groups(["x"]).fit(table)
    assert len(Groups(levels=["x"]).fit(table)) == len(values)


@pytest.mark.parametrize("spell", [int, str])
def test_a_category_of_numbers_is_levels(spell):
    codes = [spell(code) for code in range(10_001, 10_101)] * 3
    for column in (pd.Series(codes, dtype="category"), pa.array(codes).dictionary_encode()):
        assert len(Groups(["zip"]).fit({"zip": column})) == 100


def test_levels_that_differ_only_in_case_are_two_only_when_asked():
    table = {"sex": ["Male", "male", "Female"]}
    with pytest.raises(ValueError, match="both 'Male' and 'male'"):
        Groups(["sex"]).fit(table)
    assert len(Groups(levels=["sex"]).fit(table)) == 3


def test_rows_in_none_of_a_columns_groups_are_reported_also_after_loading():
    table = {"sex": ["F", "M", "F"], "age": [25, 40, 70]}
    fitted = Groups(["sex"], ranges={"age": [60]}, depth=2).fit(table)
    stored = fitted.to_dict()
    new = {"sex": ["F", "f"], "age": [None, 30]}
    for groups in (fitted, Groups.from_dict(stored)):
        with pytest.warns(UserWarning, match="none of its groups") as caught:
            groups(new)
        sex, age = (str(warning.message) for warning in caught)
        assert "'sex': 1 of the rows are in none of its groups, such as 'f' in row 1" in sex
        assert "such as None in row 0" in age
    del stored["covering"]  # as the first release stored them
    with pytest.warns(UserWarning, match="'f' in row 1"):
        Groups.from_dict(stored)(new)
    with warnings.catch_warnings(action="error"):
        Groups(["sex"], min_size=2).fit(table)(table)


def test_whole_numbers_that_were_taken_for_amounts_are_stated():
    table = {"zip": 10_000 + np.arange(1000) % 100, "age": 18 + np.arange(1000) % 60}
    with pytest.warns(UserWarning, match="'zip' was taken for an amount") as caught:
        groups = Groups(["zip", "age"]).fit(table)
    assert (len(caught), groups.guessed) == (1, ["zip", "age"])
    assert "['zip', 'age'] taken for amounts" in repr(groups)
    assert Groups(quantiles={"zip": 4}).fit(table).guessed == []
