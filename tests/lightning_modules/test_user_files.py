"""A user's own table, text file and image folder."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from lightning_modules.data import ImageFolder, Table, TextFile
from torchmc.tables import write_results


@pytest.fixture
def rows(small_data):
    return pd.read_csv("table.csv", dtype={"region": str}, keep_default_na=False)


def table(rows, **settings):
    rows.to_csv("changed.csv", index=False)
    return Table(**{"path": "changed.csv", "label": "outcome", "groups": ["region"]} | settings)


def test_group_names_stay_text_and_yes_is_positive(rows):
    data = table(rows)
    assert sorted(data.groups.names) == ["region=007", "region==1+1", "region=NA"]
    assert data.target.tolist() == (rows["outcome"] == "yes").tolist()
    assert torch.equal(table(rows, classes=["yes", "no"]).target, 1 - data.target)


@pytest.mark.parametrize("form", ["spreadsheet", "index", "xlsx", "parquet"])
def test_a_file_as_people_save_it_equals_the_clean_one(rows, form):
    clean = table(rows)
    path = f"saved.{form}"
    if form == "spreadsheet":
        loud = rows.assign(
            outcome=rows["outcome"].mask(rows.index % 2 == 0, rows["outcome"].str.upper())
        )
        text = loud.rename(columns=str.title).to_csv(index=False, sep=";", decimal=",")
        Path(path).write_text(f"Export of March\n\n{text}", "utf-16", newline="\r\n")
    elif form == "index":
        rows.to_csv(path)
    elif form == "xlsx":
        write_results(rows, path)
    else:
        rows.to_parquet(path)
    saved = Table(path=path, label="outcome", groups=["region"])
    for part in ("features", "target", "membership"):
        assert torch.equal(getattr(saved, part), getattr(clean, part))


def test_held_out_rows_do_not_shape_the_features_or_groups(rows):
    settings = {"groups": {"quantiles": {"income": 4}}}
    clean = table(rows, **settings)
    features, names, splits = clean.features, clean.groups.names, clean.splits
    rows.loc[splits.test, ["income", "sex"]] = [1e9, "X"]
    changed = table(rows, **settings)
    assert torch.equal(changed.features[splits.train], features[splits.train])
    assert changed.groups.names == names
    assert features[splits.train, 0].mean() == pytest.approx(0, abs=1e-6)
    assert features[splits.train, 0].std(correction=0) == pytest.approx(1)


def test_missing_numbers_are_marked_and_new_rows_are_encoded_alike(rows):
    rows.loc[::7, "income"] = np.nan
    data = table(rows, features=["income", "sex"])
    encoded = data.encode(rows.iloc[[7, 8]])
    assert list(encoded) == ["income", "income is missing", "sex=F", "sex=M"]
    assert encoded.iloc[0, :2].tolist() == [0, 1]
    assert np.array_equal(encoded, data.features[[7, 8]])


@pytest.mark.parametrize(
    ("values", "columns"),
    [
        (["1.5", "NA", "?"], ["x", "x is missing"]),
        (["TRUE", "FALSE", "NA"], ["x", "x is missing"]),
        (["007", "12", "NA"], ["x=12", "x=007", "x=NA"]),
        (["1", "2", "many"], ["x=1", "x=2", "x=many"]),
    ],
)
def test_marks_leave_a_column_numeric_but_codes_and_words_do_not(rows, values, columns):
    rows = rows.assign(x=values * 200)
    assert list(table(rows, features=["x"]).encode(rows)) == columns


def test_a_word_among_a_new_rows_numbers_is_refused(rows):
    with pytest.raises(ValueError, match="column 'income', row 1: 'high' is not a number"):
        table(rows, features=["income"]).encode(pd.DataFrame({"income": ["3", "high"]}))


@pytest.mark.parametrize(
    ("change", "settings", "cause"),
    [
        ({"outcome": ["yes", "no", None] * 200}, {}, "column 'outcome', row 4: found"),
        ({"outcome": [0, 1, 0.5] * 200}, {}, "column 'outcome', row 4: found '0.5'"),
        ({"outcome": "yes"}, {}, "cannot have 1 classes"),
        ({"outcome": range(600)}, {}, "cannot have 600 classes"),
        ({}, {"classes": ["no", "maybe"]}, "found 'yes'"),
        ({"name": [f"person {n}" for n in range(600)]}, {}, "column 'name'.*too many"),
        ({}, {"label": "result"}, "result"),
        ({}, {"features": ["income", "Outcome"]}, "cannot be one of the features"),
        ({}, {"groups": ["Outcome"]}, "cannot define a group"),
    ],
)
def test_bad_tables_are_refused_with_the_cause(rows, change, settings, cause):
    with pytest.raises(ValueError, match=cause):
        _ = table(rows.assign(**change), **settings).features


def test_the_vocabulary_comes_from_the_training_rows(small_data):
    texts = pd.DataFrame({"text": [f"w{n} " * 5 for n in range(50)], "y": [0, 1] * 25, "g": "a"})
    texts.loc[0, "text"] = None
    texts.to_json("texts.jsonl", orient="records", lines=True)
    data = TextFile(path="texts.jsonl", label="y", groups=["g"])
    assert data.inputs(np.arange(1)) == [""]
    for split in (data, data.resplit(0.1, 25)):
        assert set(split.vocabulary[2:]) == {f"w{n}" for n in split.splits.train if n}


def test_an_image_folder_notices_a_changed_or_missing_file(small_data):
    def folder():
        return ImageFolder(
            path="images/metadata.csv", image="file", label="outcome", groups=["camera"], size=4
        )

    data = folder()
    dark, light = data.inputs(np.arange(2))
    assert dark.shape == (3, 4, 4)
    assert (light > dark).all()
    assert (data.classes, data.target[:2].tolist()) == (["cat", "dog"], [0, 1])
    before = data.fingerprint
    Path("images/light.png").write_bytes(Path("images/dark.png").read_bytes())
    assert folder().fingerprint != before
    Path("images/light.png").unlink()
    with pytest.raises(ValueError, match=r"column 'file', row 3: found 'light\.png'"):
        _ = folder().frame
