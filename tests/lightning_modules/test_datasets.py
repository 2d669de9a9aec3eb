"""Each loader on a small file in its publisher's layout, and the splits that they share."""

import numpy as np
import pytest
import torch

from lightning_modules import data as datasets
from lightning_modules.data.splits import four_way_split
from tests.lightning_modules.layouts import ROWS

WHITE = (1 - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor([0.229, 0.224, 0.225])


def sizes(data):
    return dict(zip(data.groups.names, data.membership.sum(0).tolist(), strict=True))


def test_splits_equal_the_papers():
    splits = four_way_split(30_000, 0.4, seed=15)
    assert splits.test[:3].tolist() == [6, 7, 17]
    assert splits.validation[:3].tolist() == [21, 23, 25]
    assert splits.calibration[:3].tolist() == [0, 2, 8]


@pytest.mark.parametrize("fraction", [0, 0.01, 0.4, 1])
@pytest.mark.parametrize("seed", [15, 25])
def test_each_row_is_in_one_split_and_the_test_rows_never_change(fraction, seed):
    splits = four_way_split(1003, fraction, seed)
    assert sorted(np.concatenate(splits)) == list(range(1003))
    assert splits.test.tolist() == four_way_split(1003, 0.2, 55).test.tolist()


@pytest.mark.parametrize(
    ("rows", "fraction", "cause"), [(4, 0.4, "too few"), (99, 40, r"\[0, 1\]")]
)
def test_impossible_splits_are_refused(rows, fraction, cause):
    with pytest.raises(ValueError, match=cause):
        four_way_split(rows, fraction, 15)


def test_loaders_serve_their_own_rows_and_only_training_drops_any(small_data):
    data = datasets.BankMarketing(batch_size=8)
    for split in ("calibration", "validation", "test"):
        rows = getattr(data.splits, split)
        served = [torch.cat(part) for part in zip(*data.loader(split), strict=True)]
        expected = data.features[rows], data.target[rows], data.membership[rows]
        assert all(map(torch.equal, served, expected))
    assert [len(target) for _, target, _ in data.train_dataloader()] == [8, 8]  # of 22
    with pytest.raises(ValueError, match="leaves no train rows"):
        data.resplit(1, 15).train_dataloader()


def test_a_group_needs_more_than_half_a_percent_of_the_rows(small_data):
    data = datasets.BankMarketing()
    data.frame = data.frame.sample(400, replace=True, random_state=0).assign(
        job=["retired"] * 2 + ["technician"] * 3 + ["unknown"] * 395
    )
    assert "Technician" in data.groups.names
    assert "Retired" not in data.groups.names


def test_acs_income_keeps_working_adults(small_data):
    data = datasets.ACSIncome()
    assert data.features.shape == (ROWS * 3 // 4 * 2 // 3 * 4 // 5, 10)
    assert data.target.sum() == 12
    assert sizes(data) == {"Women": 24, "Age 65+": 8, "White women, age 18+": 16}


def test_bank_marketing_rounds_age_for_the_model_only(small_data):
    data = datasets.BankMarketing()
    assert data.features[:5, 0].tolist() == [25, 30, 35, 50, 45]
    assert [sizes(data)[name] for name in ("Age up to 27", "Age 28-37", "Age 48+")] == [12, 24, 12]


def test_credit_default_reads_the_header_on_the_second_row(small_data):
    data = datasets.CreditDefault()
    assert (data.target.sum(), sizes(data)["Female"]) == (15, 30)
    assert data.num_features == 1 + 3 + 3 + 2


def test_hmda_joins_its_parts_by_position(small_data):
    data = datasets.HMDA()
    row_in_file = data.features[:, 0].long()
    assert sorted(row_in_file % 6) == [0] * 10 + [1] * 10 + [3] * 10 + [5] * 10
    assert torch.equal(data.target, (row_in_file % 3 == 0).long())
    assert datasets.HMDA(purchaser_type=True).num_features == data.num_features + 2


def test_meps_stacks_train_then_test(small_data):
    data = datasets.MEPS()
    assert data.target.tolist() == [0] * ROWS + [1] * ROWS
    assert sizes(data)["Age 0-18"] == sizes(data)["Age 65-79"] == sizes(data)["Not white"] == ROWS
    assert data.num_features == 10


def test_celeba_crops_the_central_square(small_data):
    data = datasets.CelebA()
    images = data.inputs(np.arange(2))
    assert images.shape == (2, 3, 224, 224)
    assert torch.allclose(images, WHITE[:, None, None], atol=0.1)
    assert (len(data.groups), sizes(data)["Female"], data.target.sum()) == (18, 40, 20)


def test_camelyon17_keeps_the_zeros_of_a_patient_number(small_data):
    data = datasets.Camelyon17()
    assert torch.allclose(data.inputs(np.arange(2)), WHITE[:, None, None].expand(2, 3, 96, 96))
    assert sizes(data) == {"Hospital 0": 60, "Slide 0": 20, "Slide 4": 20}


def test_civilcomments_groups_need_every_annotator_or_none(small_data):
    data = datasets.CivilComments()
    assert data.inputs(np.arange(1)) == ['one line\nand "another"']
    assert (len(data.target), data.target.sum()) == (50, 30)
    assert (sizes(data)["Black, all annotators"], sizes(data)["Black, no annotator"]) == (10, 20)


def test_amazon_groups_are_case_sensitive_substrings(small_data):
    data = datasets.AmazonPolarity()
    assert sizes(data) == {"Contains book": 60, "Contains again": 40, "Contains star": 40}
    assert "Love it a start, against all" in data.inputs(np.arange(100))
    assert data.target.sum() == 80


def test_a_subset_keeps_images_with_their_labels(small_data):
    whole, subset = datasets.QMNIST(), datasets.QMNIST(max_rows=20)
    chosen = subset.frame["position"].to_numpy(copy=True)
    assert torch.equal(subset.inputs(np.arange(20)), whole.inputs(chosen))
    assert torch.equal(subset.target, whole.target[chosen])
    assert (len(whole.target), whole.num_classes) == (50, 10)
