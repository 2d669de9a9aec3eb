"""Real texts and images, with a pretrained model's embeddings and a weaker model's scores."""

import warnings

import numpy as np
import pandas as pd
import torch
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.naive_bayes import MultinomialNB
from sklearn.pipeline import make_pipeline
from torch import Tensor

from benchmarks.problems import cached
from lightning_modules import data
from lightning_modules.data.sources import data_folder

TEXT_MODELS = "sentence-transformers/all-MiniLM-L6-v2", "distilbert/distilbert-base-uncased"
IMAGE_MODELS = ("resnet18.a1_in1k",)
ROWS, TRAINING_ROWS = 10_000, 2000


def _reviews() -> pd.DataFrame:
    reviews = pd.read_csv(data_folder("amazon_reviews") / "amazon.csv.gz").dropna()
    return reviews.sample(ROWS, random_state=0)


@cached
@torch.inference_mode()
def embeddings(name: str) -> Tensor:
    if name in IMAGE_MODELS:
        import timm

        network, images = timm.create_model(name, pretrained=True, num_classes=0), data.QMNIST()
        batches = (images.inputs(rows) for rows in np.arange(ROWS).reshape(-1, 250))
        return torch.cat([network.eval()(torch.nn.functional.interpolate(x, 64)) for x in batches])
    from transformers import AutoModel, AutoTokenizer

    network, tokenizer = AutoModel.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    texts, found = _reviews()["reviewText"].to_numpy(object), []
    by_length = np.argsort([len(text) for text in texts], kind="stable")
    for batch in texts[by_length].reshape(-1, 100):
        tokens = tokenizer(
            list(batch), padding=True, truncation=True, max_length=48, return_tensors="pt"
        )
        mask = tokens["attention_mask"][..., None]
        found.append((network(**tokens).last_hidden_state * mask).sum(1) / mask.sum(1))
    return torch.cat(found)[by_length.argsort()]


def scored(name: str) -> tuple[Tensor, Tensor, Tensor]:
    """Logits, labels and embeddings, in a random order, of rows that the scorer did not train on.

    Naive Bayes on words scores positive reviews, and a linear model on pixels odd digits.
    """
    if name in IMAGE_MODELS:
        module = data.QMNIST()
        inputs, target = module.pixels.reshape(ROWS, -1) / 255, module.target.numpy() % 2
        model = LogisticRegression()
    else:
        inputs, target = (column.to_numpy() for _, column in _reviews().items())
        model = make_pipeline(CountVectorizer(), MultinomialNB())
    train, rest = np.split(np.random.default_rng(0).permutation(ROWS), [TRAINING_ROWS])
    with warnings.catch_warnings(action="ignore"):
        log_probs = model.fit(inputs[train], target[train]).predict_log_proba(inputs[rest])
    logits = torch.tensor(log_probs[:, 1] - log_probs[:, 0])
    return logits, torch.tensor(target[rest]).double(), embeddings(name)[rest]
