"""The callback for transformers.Trainer, on a tiny DistilBERT and on the pretrained one."""

import json
import os
import subprocess
import sys

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
import transformers

import torchmc as mc


def simulated(size, seed):
    """The label is mostly 1 on a phone, which the model cannot see."""
    rng = np.random.default_rng(seed)
    device = rng.choice(["phone", "desk"], size)
    labels = rng.random(size) < np.where(device == "phone", 0.85, 0.3)
    ids = rng.integers(20, size=(size, 4)).tolist()
    return datasets.Dataset.from_dict(
        {"input_ids": ids, "label": labels.astype(int), "device": device}
    )


def trainer_of(folder, callback, model=None, **named):
    transformers.set_seed(0)
    config = transformers.DistilBertConfig(
        vocab_size=20, dim=8, n_layers=1, n_heads=1, hidden_dim=8
    )
    quiet = {"disable_tqdm": True, "report_to": [], "use_cpu": True, "save_strategy": "no"}
    arguments = transformers.TrainingArguments(
        folder, per_device_eval_batch_size=100, max_steps=3, eval_strategy="epoch", **quiet
    )
    named = {"train_dataset": simulated(24, 0), "eval_dataset": simulated(301, 1), **named}
    model = model or transformers.DistilBertForSequenceClassification(config)
    return transformers.Trainer(model, arguments, callbacks=[callback], **named)


def run(folder):
    callback = mc.hf.CalibrationCallback(groups=mc.Groups(["device"]), simulations=99)
    trainer = trainer_of(folder, callback)
    callback.calibrate(trainer, simulated(1501, 2))
    return trainer, callback, trainer.evaluate(), callback.audit(trainer, simulated(1001, 3))


def test_train_evaluate_calibrate_audit_and_save(tmp_path):
    trainer, callback, metrics, result = run(tmp_path)
    rows = simulated(301, 1).to_pandas()
    logits = torch.tensor(trainer.predict(simulated(301, 1)).predictions)
    expected = mc.functional.smooth_ece(logits.softmax(1)[:, 1], rows["label"], rows[["device"]])
    assert metrics["eval_smece/group/device=phone"] == pytest.approx(expected[1].item(), abs=1e-5)
    assert metrics["eval_log_loss/overall"] == pytest.approx(metrics["eval_loss"], abs=1e-4)
    assert metrics["eval_calibrated/log_loss/overall"] < metrics["eval_loss"] - 0.1
    assert [audit.verdict for audit in result.audits.values()] == ["multicalibrate", "leave"]

    trainer.save_model(tmp_path / "saved")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "saved")
    served = mc.Calibrated(model, mc.hf.load(tmp_path / "saved"))
    probs = served(input_ids=torch.tensor([[1, 2, 3, 4]]), groups={"device": "phone"})
    assert probs.item() == pytest.approx(0.85, abs=0.05)

    trainer.train()
    assert any("eval_smece/max" in entry for entry in trainer.state.log_history[-3:])
    assert "eval_calibrated/smece/max" not in trainer.evaluate()
    with pytest.raises(RuntimeError, match="other weights"):
        callback.audit(trainer, simulated(100, 3))
    with pytest.raises(ValueError, match="was trained on"):
        callback.calibrate(trainer, trainer.train_dataset)


def test_plain_lists_several_datasets_and_what_is_refused(tmp_path):
    sets = {"one": simulated(200, 1).to_list(), "other": simulated(100, 2)}
    trainer = trainer_of(tmp_path, mc.hf.CalibrationCallback(groups=["device"]), eval_dataset=sets)
    assert {"eval_one_ece/max", "eval_other_ece/group/device=desk"} < set(trainer.evaluate())
    with pytest.raises(ValueError, match="no column 'language'"):
        trainer_of(tmp_path, mc.hf.CalibrationCallback(groups=["language"])).evaluate()
    named = {"preprocess_logits_for_metrics": lambda logits, _: logits.argmax(1)}
    with pytest.raises(ValueError, match="needs the logits"):
        trainer_of(tmp_path, mc.hf.CalibrationCallback(), **named).evaluate()


def summary(folder):
    _, _, metrics, result = run(folder)
    return [metrics["eval_calibrated/smece/max"], *result.to_frame()["log_loss"]]


def test_two_processes_agree_with_one(tmp_path):
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    subprocess.run([*launch, "-m", "tests.test_hugging_face", tmp_path], check=True, timeout=240)
    expected = summary(tmp_path)
    for rank in "01":
        assert json.loads((tmp_path / rank).read_text()) == pytest.approx(expected, abs=1e-5)


def test_a_pretrained_distilbert_on_real_reviews(real_data, tmp_path):
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    try:
        model = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    except OSError:
        pytest.skip("the model cannot be downloaded")
    reviews = pd.read_csv(real_data / "amazon_reviews" / "amazon.csv.gz").sample(
        500, random_state=0
    )
    texts = reviews["reviewText"].tolist()
    tokens = transformers.AutoTokenizer.from_pretrained(name)(
        texts, truncation=True, max_length=16, padding=True
    )
    length = ["long" if len(text) > 150 else "short" for text in texts]
    rows = datasets.Dataset.from_dict({**tokens, "label": reviews["Positive"], "length": length})
    callback = mc.hf.CalibrationCallback(groups=["length"], simulations=99)
    trainer = trainer_of(tmp_path, callback, model)
    callback.calibrate(trainer, rows.select(range(250)))
    overall = callback.audit(trainer, rows.select(range(250, 500))).to_frame().iloc[-1]
    assert overall["log_loss_diff_high"] < 0


if __name__ == "__main__":
    with open(f"{sys.argv[1]}/{os.environ['RANK']}", "w") as file:  # noqa: PTH123
        json.dump(summary(sys.argv[1]), file)
