"""``torchmc-train`` as a user runs it, and every config."""

import re
import sys
from pathlib import Path

import pytest
import torch
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import torchmc
from lightning_modules.data import CreditDefault, Simulated
from lightning_modules.models import Classifier
from lightning_modules.train import TrainCLI, main

ROOT = Path(__file__).parents[2]
CONFIGS = sorted(path for path in ROOT.glob("configs/**/*.yaml") if path.name != "study.yaml")
RUN = Path("lightning_logs/version_0")
QUIET = "--trainer.enable_progress_bar=false"
# One config for each architecture is trained; the others are built.
TRAINED = {
    "own/table",
    "civilcomments/distilbert",
    "amazon_polarity/resnet56",
    "celeba/vit",
    "qmnist/resnet50",
    "qmnist/densenet121",
    "qmnist/top_label",
}


def name(config):
    return f"{config.parent.name}/{config.stem}"


@pytest.fixture(autouse=True)
def no_command_line(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["torchmc-train"])


@pytest.fixture(scope="module")
def tiny_weights(tmp_path_factory):
    """Stand-ins for each backbone's pretrained weights."""
    import transformers

    folder = tmp_path_factory.mktemp("weights")
    (folder / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\nfine\nbad\n")
    transformers.DistilBertTokenizer.from_pretrained(folder).save_pretrained(folder / "text")
    text = transformers.DistilBertConfig(vocab_size=7, dim=8, hidden_dim=8, n_layers=1, n_heads=1)
    transformers.DistilBertModel(text).save_pretrained(folder / "text")
    image = transformers.ViTConfig(
        hidden_size=8,
        intermediate_size=8,
        num_hidden_layers=1,
        num_attention_heads=1,
        image_size=32,
    )
    transformers.ViTModel(image).save_pretrained(folder / "image")
    transformers.ViTImageProcessor(size=32).save_pretrained(folder / "image")
    (folder / "glove.txt").write_text("good" + " 0.1" * 300)
    return {
        "text_transformer": folder / "text",
        "image_transformer": folder / "image",
        "text_resnet": folder / "glove.txt",
    }


def test_the_demo_looks_calibrated_overall_but_needs_multicalibrating(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    for extra in ("timm", "torchvision", "transformers"):
        monkeypatch.setitem(sys.modules, extra, None)
    main()
    printed = capsys.readouterr().out
    assert "Verdict before: multicalibrate" in printed
    assert "Verdict after: leave" in printed
    rows = {line.split()[0]: line for line in printed.splitlines() if line.strip()}
    assert rows["rural"].endswith("was off")
    before = {name: float(rows[name].split()[5]) for name in ("rural", "women", "Everyone")}
    assert max(before["women"], before["Everyone"]) < 0.025 < 0.1 < before["rural"]
    assert {"before.html", "after.html", "before_after.png"} < {path.name for path in RUN.iterdir()}

    # The checkpoint and the head are all that serving needs.
    model = Classifier.load_from_checkpoint(next(RUN.glob("checkpoints/*.ckpt"))).eval()
    head, data = torchmc.load(RUN / "head.safetensors"), Simulated()
    assert isinstance(head, torchmc.GroupSplines)
    test = data.splits.test
    groups = head.groups(data.frame.iloc[test])
    served = torchmc.Calibrated(model, head)(data.inputs(test), groups=groups).detach()
    error = torchmc.functional.smooth_ece(served, data.target[test], groups)
    assert float(rows["rural"].split()[6]) == pytest.approx(error[2].item(), abs=1e-3)


def test_credit_default_logs_every_scalar_for_all_groups(real_data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    main([f"--config={ROOT}/configs/credit_default/mlp.yaml", "--trainer.max_epochs=1", QUIET])
    tags = EventAccumulator(str(RUN)).Reload().Tags()
    names = CreditDefault().groups.names
    assert len(names) == 13
    expected = {
        f"{stage}/{metric}/{part}"
        for stage in ("val", "test", "test/calibrated")
        for metric in ("smece", "ece")
        for part in ("max", "mean", "overall", *(f"group/{name}" for name in names))
    }
    assert expected <= set(tags["scalars"])
    assert tags["images"]


@pytest.mark.parametrize("config", CONFIGS, ids=name)
def test_every_config_builds_and_each_architecture_trains(config, small_data, tiny_weights, capsys):
    command = f"# torchmc-train --config {config.relative_to(ROOT).as_posix()}\n"
    assert config.read_text().startswith(command)
    args = [f"--config={config}", "--data.num_workers=0", "--data.max_rows=20", QUIET]
    model = yaml.safe_load(config.read_text())["model"]
    if "pretrained" in model:
        args.append(f"--model.pretrained={tiny_weights[model['backbone']]}")
    if name(config) in TRAINED:
        main([*args, "--trainer.max_epochs=1", "--trainer.num_sanity_val_steps=0"])
        assert "Verdict after: " in capsys.readouterr().out
        head = torchmc.load(RUN / "head.safetensors")
        assert isinstance(head, torchmc.TopLabel) == (config.parent.name == "qmnist")
    else:
        cli = TrainCLI(args)
        assert all(module.training for module in cli.model.modules())
        with torch.no_grad():
            logits = cli.model.eval()(cli.datamodule.inputs(cli.datamodule.splits.test[:1]))
        assert logits.shape == (1, cli.datamodule.num_classes)


def test_a_multilabel_model_is_trained_calibrated_and_mapped(small_data, capsys):
    args = [f"--config={ROOT}/configs/own/labels.yaml", "--model.learning_rate=0.01", QUIET]
    data = TrainCLI(args).datamodule
    assert data.feature_columns == ["income", "sex", "region"]
    assert (data.target == -100).any(0).tolist() == [False, False, True]
    main(args)
    assert "stroke: Everyone" in capsys.readouterr().out
    assert (RUN / "map.png").exists()
    model = Classifier.load_from_checkpoint(next(RUN.glob("checkpoints/*")), map_location="cpu")
    inputs, target, groups = next(iter(data.test_dataloader()))
    probs = torchmc.Calibrated(model, torchmc.load(RUN / "head.safetensors"))(inputs, groups=groups)
    assert probs[target == 1].mean() > probs[target == 0].mean() + 0.2


def test_a_blank_among_many_labels_could_mean_no_or_not_known(small_data, capsys):
    Path("labels.csv").write_text(Path("labels.csv").read_text().replace("-100", ""))
    with pytest.raises(SystemExit):
        main([f"--config={ROOT}/configs/own/labels.yaml"])
    assert "-100 for a label that is not known" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("argument", "fraction"),
    [
        ("--data.max_rows=500", 0.88),
        ("--data=BankMarketing", 0.4),
        (f"--config={ROOT}/configs/own/table.yaml", 0.4),
    ],
)
def test_only_the_demo_gets_the_demos_calibration_fraction(small_data, argument, fraction):
    assert TrainCLI([argument]).datamodule.calibration_fraction == fraction


def test_a_config_that_version_0_1_0_wrote_still_runs(small_data):
    config = Path(__file__).parent / "config_of_0_1_0.yaml"
    main([f"--config={config}"])
    assert isinstance(torchmc.load(RUN / "head.safetensors"), torchmc.HKRR)
    written = yaml.safe_load((RUN / "config.yaml").read_text())
    assert written["data"] == yaml.safe_load(config.read_text())["data"]


def test_a_list_of_heads_is_chosen_from_and_training_resumes(small_data):
    heads = "--head=[torchmc.PlattScaling, {class_path: torchmc.HKRR, init_args: {alpha: 0.1}}]"
    args = [f"--config={ROOT}/configs/own/table.yaml", QUIET]
    main([*args, heads, "--trainer.max_epochs=1"])
    assert type(torchmc.load(RUN / "head.safetensors")) in (torchmc.PlattScaling, torchmc.HKRR)
    main([*args, "--trainer.max_epochs=2", f"--resume={next(RUN.glob('checkpoints/*'))}"])
    [checkpoint] = Path("lightning_logs/version_1/checkpoints").iterdir()
    assert checkpoint.name.startswith("epoch=1")


@pytest.mark.parametrize(
    ("argument", "cause"),
    [
        ("--data.calibration_fraction=0", "leaves no calibration rows"),
        ("--data.path=absent.csv", "absent.csv: there is no such file"),
        ("--model.backbone=resnet50", "A table needs the mlp backbone"),
        (f"--config={ROOT}/configs/qmnist/resnet50.yaml", "'vision' extra"),
    ],
)
def test_a_mistake_ends_in_one_line_before_training(
    small_data, monkeypatch, capsys, argument, cause
):
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(SystemExit, match=r"^2$"):
        main([f"--config={ROOT}/configs/own/table.yaml", argument])
    assert re.fullmatch(f"torchmc-train: error: .*{cause}.*\n", capsys.readouterr().err)
    assert not RUN.exists()
