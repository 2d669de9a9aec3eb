"""The paper's five tables, each read from its publisher's layout."""

from abc import abstractmethod
from functools import cached_property
from io import BytesIO
from typing import Any
from zipfile import ZipFile

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from lightning_modules.data.base import GroupedDataModule, InputReader
from lightning_modules.data.sources import data_folder, fetch

UCI = "https://archive.ics.uci.edu/static/public"


class TabularDataModule(GroupedDataModule):
    """Rows whose inputs are a ``(N, num_features)`` float32 matrix."""

    is_table = True

    @abstractmethod
    def encode(self, frame: pd.DataFrame) -> pd.DataFrame:
        """The numeric feature columns of ``frame``, which holds no label."""

    @cached_property
    def features(self) -> Tensor:
        encoded = self.encode(self.frame.drop(columns=self.label))
        return torch.tensor(encoded.to_numpy(np.float32)).contiguous()

    @property
    def num_features(self) -> int:  # type: ignore[override]
        return self.features.shape[1]

    @property
    def inputs(self) -> InputReader:
        return self.features.__getitem__

    def describe_inputs(self) -> bytes:
        return self.features.numpy().tobytes()


class ACSIncome(TabularDataModule):
    """Whether a Californian earned over $50,000 in 2018 (US Census Bureau; Ding et al.)."""

    name = "acs_income"
    url = "https://www2.census.gov/programs-surveys/acs/data/pums/2018/1-Year/csv_pca.zip"
    columns = ("AGEP", "COW", "SCHL", "MAR", "OCCP", "POBP", "RELP", "WKHP", "SEX", "RAC1P")

    def read(self) -> pd.DataFrame:
        with ZipFile(fetch(self.name, self.url)) as archive:
            people = pd.read_csv(
                archive.open("psam_p06.csv"), usecols=[*self.columns, "PINCP", "PWGTP"]
            )
        workers = people.query("AGEP > 16 and PINCP > 100 and WKHP > 0 and PWGTP >= 1")
        return workers.assign(label=workers["PINCP"] > 50_000)

    def encode(self, frame: pd.DataFrame) -> pd.DataFrame:
        return frame[list(self.columns)].fillna(-1)


class BankMarketing(TabularDataModule):
    """Whether a bank's client took a term deposit after a call (Moro et al., UCI)."""

    name = "bank_marketing"
    url = f"{UCI}/222/bank+marketing.zip"

    def read(self) -> pd.DataFrame:
        with (
            ZipFile(fetch(self.name, self.url)) as outer,
            ZipFile(BytesIO(outer.read("bank.zip"))) as inner,
        ):
            calls = pd.read_csv(inner.open("bank-full.csv"), sep=";")
        return calls.assign(label=calls["y"] == "yes").drop(columns="y")

    def encode(self, frame: pd.DataFrame) -> pd.DataFrame:
        rounded = frame.assign(age=(frame["age"] / 5).round() * 5)
        return pd.get_dummies(rounded.drop(columns="day"), drop_first=True)


class CreditDefault(TabularDataModule):
    """Whether a Taiwanese card holder missed the next payment (Yeh, UCI)."""

    name = "credit_default"
    url = f"{UCI}/350/default+of+credit+card+clients.zip"

    def read(self) -> pd.DataFrame:
        if copies := sorted(data_folder(self.name).glob("UCI_Credit_Card.csv*")):
            clients = pd.read_csv(copies[0])
        else:
            with ZipFile(fetch(self.name, self.url)) as archive:
                sheet = BytesIO(archive.read("default of credit card clients.xls"))
            clients = pd.read_excel(sheet, header=1, engine="calamine")
        # Copies spell the label's name with spaces, dots or underscores.
        label = r"^default.payment.next.month$"
        return clients.set_axis(clients.columns.str.replace(label, "label", regex=True), axis=1)

    def encode(self, frame: pd.DataFrame) -> pd.DataFrame:
        amounts = frame.filter(regex="^(LIMIT_BAL|AGE|BILL_AMT|PAY_AMT)")
        thirds = amounts.apply(pd.qcut, q=3, labels=False, duplicates="drop")
        levels = thirds.join(frame.filter(regex=r"^(EDUCATION|MARRIAGE|PAY_\d)$"))
        return frame[["SEX"]].join(pd.get_dummies(levels, columns=list(levels)))


class HMDA(TabularDataModule):
    """Whether a 2017 mortgage application was accepted (Cooper et al.).

    Args:
        state: The state's postal code. The paper uses Texas.
        purchaser_type: Keep this column, as the paper does. It gives the label away, since only
            an accepted loan can be sold.
    """

    name = "hmda"
    url = "https://github.com/pasta41/hmda-data-2017/raw/main/2017"
    sample = 150_000

    def __init__(self, state: str = "TX", purchaser_type: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.state, self.purchaser_type = state, purchaser_type

    def read_part(self, part: str) -> pd.DataFrame:
        stem = f"2017-{self.state}-{part}"
        with ZipFile(fetch(self.name, f"{self.url}/{self.state}/{stem}.zip")) as archive:
            return pd.read_csv(archive.open(f"data/2017/{self.state}/{stem}.csv"))

    def read(self) -> pd.DataFrame:
        applications = self.read_part("protected")
        action = self.read_part("target")["action_taken"]
        applications = applications.assign(label=action.isin([1, 2, 8]), position=action.index)
        order = np.random.RandomState(42).permutation(len(action))[: self.sample]
        return applications.iloc[order[action.iloc[order].isin([1, 2, 3, 5, 7, 8])]]

    def encode(self, frame: pd.DataFrame) -> pd.DataFrame:
        loans = self.read_part("features").iloc[frame["position"]].set_index(frame.index)
        columns = loans.join(frame.drop(columns="position"))
        if not self.purchaser_type:
            columns = columns.drop(columns="purchaser_type")
        distinct = columns.nunique()
        categories = list(distinct.index[distinct.between(2, 9)])
        return pd.get_dummies(columns.loc[:, distinct > 1], columns=categories).fillna(-1)


class MEPS(TabularDataModule):
    """Whether a survey respondent made ten or more medical visits (Sharma et al.)."""

    name = "meps"
    url = "https://raw.githubusercontent.com/alangee/FaiR-N/master/datasets/meps"

    def read_file(self, name: str) -> pd.DataFrame:
        return pd.read_csv(fetch(self.name, f"{self.url}/{name}"), skipinitialspace=True)

    def read(self) -> pd.DataFrame:
        parts = ("train", "test")
        people = pd.concat(self.read_file(f"meps_{part}_processed.csv") for part in parts)
        visits = pd.concat(self.read_file(f"mepsdata_{part}_labels.txt") for part in parts)
        return people.copy().assign(label=visits["UTILIZATION"].to_numpy())

    def encode(self, frame: pd.DataFrame) -> pd.DataFrame:
        return frame
