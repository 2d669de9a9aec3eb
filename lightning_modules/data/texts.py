"""The paper's two text datasets."""

from collections.abc import Callable
from functools import cached_property, partial

import numpy as np
import pandas as pd

from lightning_modules.data.base import GroupedDataModule, hash_rows
from lightning_modules.data.sources import WILDS, fetch_unpacked
from lightning_modules.data.vocabulary import build_vocabulary


def _read_texts(texts: np.ndarray, rows: np.ndarray) -> list[str]:
    return texts[rows].tolist()


class TextDataModule(GroupedDataModule):
    """Rows whose inputs are strings, from the column ``self.text``. Each model tokenises them."""

    text = "text"
    _split_dependent = ("splits", "vocabulary")

    @cached_property
    def vocabulary(self) -> list[str]:  # type: ignore[override]
        """The common words of the training rows."""
        return build_vocabulary(self.inputs(self.splits.train))

    @cached_property
    def _texts(self) -> np.ndarray:
        # Taking rows from an Arrow column of many chunks costs as much as the whole column.
        return self.frame[self.text].to_numpy(dtype=object)

    @property
    def inputs(self) -> Callable[[np.ndarray], list[str]]:
        return partial(_read_texts, self._texts)

    def describe_inputs(self) -> bytes:
        return hash_rows(self.frame[[self.text]])


class CivilComments(TextDataModule):
    """Whether an online comment is toxic (Borkan et al., as packed by WILDS)."""

    name = "civilcomments"
    text = "comment_text"
    url = WILDS.format("0x8cd3de0634154aeaad2ee6eb96723c6e")

    def read(self) -> pd.DataFrame:
        path = fetch_unpacked(self.name, self.url, "all_data_with_identities.csv")
        comments = pd.read_csv(path, index_col=0, low_memory=False).dropna(subset=self.text)
        return comments.assign(label=comments["toxicity"] >= 0.5)


class AmazonPolarity(TextDataModule):
    """Whether a product review gave four or five stars (Zhang et al.)."""

    name = "amazon_polarity"
    url = "https://s3.amazonaws.com/fast-ai-nlp/amazon_review_polarity_csv.tgz"
    sample = 400_000

    def read(self) -> pd.DataFrame:
        paths = (
            fetch_unpacked(self.name, self.url, f"amazon_review_polarity_csv/{part}.csv")
            for part in ("train", "test")
        )
        reviews = pd.concat(pd.read_csv(path, names=["stars", "title", "body"]) for path in paths)
        order = np.random.RandomState(15).permutation(len(reviews))[: self.sample]
        reviews = reviews.iloc[order].dropna().reset_index(drop=True)
        text = reviews["title"] + " " + reviews["body"]
        return pd.DataFrame({"text": text, "label": reviews["stars"] == 2})
