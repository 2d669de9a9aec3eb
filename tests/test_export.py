"""Every head, exported or compiled, gives what it gives in eager mode, at any batch size."""

import json
import math
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
import torch
from torch import nn

import torchmc
from tests.examples import draw, people, where
from torchmc.export import to_onnx

BINARY = [
    torchmc.TemperatureScaling(),
    torchmc.PlattScaling(),
    torchmc.PlattScaling(on_probabilities=True),
    torchmc.BetaCalibration(),
    torchmc.IsotonicRegression(),
    torchmc.HistogramBinning(),
    torchmc.HKRR(alpha=0.2),
    torchmc.GroupSplines(),
    *(
        torchmc.HJZ(learner, rounds=3)
        for learner in ("hedge", "optimistic_hedge", "prod", "gradient_descent")
    ),
]
HEADS = [
    *BINARY,
    torchmc.MulticlassTemperatureScaling(),
    torchmc.GroupSoftmax(),
    torchmc.TopLabel(torchmc.IsotonicRegression()),
    torchmc.PerLabel(torchmc.GroupSplines()),
    torchmc.PerLabel(torchmc.PlattScaling()),
    torchmc.PerLabel(torchmc.IsotonicRegression()),
]


def fitted(head, rows=400):
    """The head, fitted on simulated rows, and inputs at, between and beyond the fitted scores."""
    generator = torch.Generator().manual_seed(0)
    groups = torch.rand(rows, 3, generator=generator) < 0.4
    if head.task.name != "binary":
        logits = 2 * torch.randn(rows, 4, generator=generator)
        target = torch.multinomial((logits / 2).softmax(1), 1, generator=generator)[:, 0]
        if head.task.name == "multilabel":
            target = torch.bernoulli((logits / 2 + groups[:, :1]).sigmoid(), generator=generator)
        beyond = torch.tensor([[0, -math.inf, -math.inf, -math.inf], [1, 1, -math.inf, 0]])
        beyond = torch.cat([beyond, torch.tensor([[math.inf, 0, 0, 0], [0, 0, 0, 1e30]])])
    else:
        logits = 2 * torch.randn(rows, generator=generator)
        target = torch.bernoulli((logits / 2 + groups[:, 0]).sigmoid(), generator=generator)
        bin_edges = torch.linspace(0, 1, 11).logit()  # the ends are infinite
        beyond = torch.cat([bin_edges, torch.tensor([-3e38, -800, -40, 40, 800, 3e38])])
    head.fit(logits, target, groups)
    probes = torch.cat([beyond, logits, (logits[1:] + logits[:-1]) / 2])
    return head, probes, torch.rand(len(probes), 3, generator=generator) < 0.4


@pytest.mark.parametrize("narrow", [False, True])
def test_a_file_takes_a_tables_raw_columns(narrow, tmp_path):
    logits, table = people(3000)
    table["kind"] = pd.Categorical(np.where(table["age"] < 20, np.nan, table["age"] % 3))
    is_off = (table["job"].isna() ^ (table["day"].dt.weekday > 3)) | table["kind"].isna()
    target = draw((logits + 3 * where(is_off) - 1).sigmoid())
    head = torchmc.FeatureCorrection().fit(logits, target, features=table)
    assert len(head.outer) > 0
    table.loc[:3, "job"], table.loc[2:5, "age"], table.loc[5:7, "day"] = "new", 500, pd.NaT
    table.loc[9, "day"] = pd.Timestamp("1961-12-30")
    to_onnx(head.in_float32() if narrow else head, tmp_path / "head.onnx")
    seconds = (table["day"] - pd.Timestamp(0)).dt.total_seconds()
    numbers = table.assign(day=seconds).drop(columns="job").astype("f4" if narrow else "f8")
    feed = {f"features.{name}": numbers[name].to_numpy() for name in numbers}
    feed |= {
        "features.job": table["job"].fillna("").to_numpy(object),
        "logits": logits.float().numpy(),
    }
    session = onnxruntime.InferenceSession(tmp_path / "head.onnx")
    expected = head(logits, features=table).numpy()
    for rows in slice(1), slice(None):
        (probs,) = session.run(None, {name: column[rows] for name, column in feed.items()})
        np.testing.assert_allclose(probs, expected[rows], atol=1e-4)


@pytest.mark.parametrize("wrapper", [torchmc.TopLabel, torchmc.PerLabel])
def test_a_wrapped_head_on_embeddings_is_exported_and_traced(wrapper, tmp_path):
    torch.manual_seed(0)
    logits, vectors = torch.randn(500, 3), torch.randn(500, 70)
    target = (
        logits.argmax(1) * (vectors[:, 0] > 0)
        if wrapper is torchmc.TopLabel
        else vectors[:, :3] > 0
    )
    head = wrapper(torchmc.FeatureCorrection()).fit(logits, target, features=vectors)
    expected = head(logits, features=vectors)
    assert "features float32 (N, 70)" in to_onnx(head, tmp_path / "head.onnx")
    torch.testing.assert_close(onnx_runner(tmp_path / "head.onnx")(logits, vectors), expected)
    program = torch.export.export(head, (logits,), {"features": vectors})
    torch.testing.assert_close(program.module()(logits, features=vectors), expected)


def onnx_runner(path):
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    names = [entry.name for entry in session.get_inputs()]

    def run(*inputs):
        feed = {name: batch.numpy() for name, batch in zip(names, inputs, strict=False)}
        return torch.from_numpy(session.run(["probs"], feed)[0])

    return run


def assert_same(served, eager, *inputs, sizes=(None, 7, 1), tolerance=1e-6):
    for size in sizes:
        batch = [values[:size] for values in inputs]
        with torch.no_grad():
            torch.testing.assert_close(served(*batch), eager(*batch), atol=tolerance, rtol=0)


def assert_old_runtimes_load(path):
    """ONNX Runtime before 1.26 fuses a Transpose into a MatMul, and then has no float64 kernel."""
    model = onnx.load(path)
    assert model.ir_version <= 10  # this and opset 21 are the newest that 1.20 reads
    assert all(entry.domain == "" and entry.version <= 21 for entry in model.opset_import)
    nodes = model.graph.node
    makers = {name: node for node in nodes for name in node.output}
    for product in (node for node in nodes if node.op_type == "MatMul"):
        for name in product.input:
            while name in makers and makers[name].op_type == "Cast":
                name = makers[name].input[0]
            assert name not in makers or makers[name].op_type != "Transpose"


def test_a_transposed_product_is_noticed(tmp_path):
    class Transposing(torchmc.TemperatureScaling):
        def _predict(self, logits, groups):
            return (torch.stack([logits, -logits]).T @ logits.new_tensor([[2.0], [1.0]]))[:, 0]

    to_onnx(Transposing(1.0), tmp_path / "head.onnx")
    with pytest.raises(AssertionError, match="Transpose"):
        assert_old_runtimes_load(tmp_path / "head.onnx")


def test_no_head_is_left_out():
    public = (getattr(torchmc, name) for name in torchmc.__all__)
    kinds = {kind for kind in public if isinstance(kind, type) and issubclass(kind, torchmc.Head)}
    assert kinds - {torchmc.Head, torchmc.FeatureCorrection} == {type(head) for head in HEADS}


@pytest.mark.parametrize("head", HEADS, ids=repr)
def test_onnx_runtime(head, tmp_path):
    head, logits, groups = fitted(head)
    to_onnx(head, tmp_path / "head.onnx")
    assert_same(onnx_runner(tmp_path / "head.onnx"), head, logits, groups)
    assert onnx_runner(tmp_path / "head.onnx")(logits * math.nan, groups).isnan().all()
    assert_old_runtimes_load(tmp_path / "head.onnx")


@pytest.mark.parametrize(
    "head",
    [torchmc.GroupSplines(), torchmc.HKRR(1.0, discretize=False), torchmc.HJZ(rounds=2)],
    ids=repr,
)
def test_onnx_runtime_without_groups(head, tmp_path):
    logits = torch.linspace(-3, 3, 200)
    head.fit(logits, logits.sigmoid())
    assert to_onnx(head, tmp_path / "head.onnx") == "logits float32 (N) -> probs float32 (N)"
    assert_same(onnx_runner(tmp_path / "head.onnx"), head, 2 * logits)


@pytest.mark.parametrize(
    "head", [*(h for h in HEADS if h.smooth), torchmc.TopLabel(torchmc.GroupSplines())], ids=repr
)
def test_a_float32_file_has_no_float64_in_it(head, tmp_path):
    head, logits, groups = fitted(head)
    to_onnx(head.in_float32(), tmp_path / "head.onnx")
    graph = onnx.shape_inference.infer_shapes(onnx.load(tmp_path / "head.onnx")).graph
    types = {value.type.tensor_type.elem_type for value in graph.value_info}
    types |= {table.data_type for table in graph.initializer}
    assert onnx.TensorProto.FLOAT in types
    assert onnx.TensorProto.DOUBLE not in types
    assert_same(onnx_runner(tmp_path / "head.onnx"), head, logits, groups, tolerance=2e-6)


def test_unknown_levels_and_curves_that_would_fall_are_served_alike(tmp_path):
    head = torchmc.load(Path(__file__).parent / "heads/format_2/head-00-GroupSplines.safetensors")
    assert len(head.knot_mass) > len(head.partitions) > 0
    logits, groups = (
        torch.linspace(-6, 6, 640),
        (torch.arange(640)[:, None] >> torch.arange(5)) % 2 > 0,
    )
    for each, tolerance in ((head, 1e-6), (head.in_float32(), 1e-5)):
        to_onnx(each, tmp_path / "head.onnx")
        assert_same(onnx_runner(tmp_path / "head.onnx"), head, logits, groups, tolerance=tolerance)
    assert_same(torch.compile(head, fullgraph=True, backend="aot_eager"), head, logits, groups)


def test_onnx_runtime_with_many_groups(tmp_path):
    torch.manual_seed(0)
    logits, groups = torch.randn(9000), torch.randint(150, (9000, 1)) == torch.arange(150)
    head = torchmc.GroupSplines().fit(logits, (logits + groups[:, ::2].any(1)).sigmoid(), groups)
    to_onnx(head, tmp_path / "head.onnx")
    assert_same(onnx_runner(tmp_path / "head.onnx"), head, logits, groups)
    assert_old_runtimes_load(tmp_path / "head.onnx")


@pytest.mark.parametrize("head", HEADS, ids=repr)
def test_torch_export(head):
    head, logits, groups = fitted(head)
    batch = {0: torch.export.Dim("batch")}
    program = torch.export.export(head, (logits[:5], groups[:5]), dynamic_shapes=(batch, batch))
    assert_same(program.module(), head, logits, groups)


@pytest.mark.parametrize("head", HEADS, ids=repr)
def test_torch_compile(head):
    head, logits, groups = fitted(head)
    torch.compiler.reset()
    compiled = torch.compile(head, fullgraph=True, backend="aot_eager", dynamic=True)
    assert_same(compiled, head, logits, groups, sizes=(None, 7))


@pytest.mark.parametrize(
    ("head", "outputs"),
    [(torchmc.PlattScaling(), 2), (torchmc.TopLabel(torchmc.GroupSplines()), 4)],
    ids=repr,
)
def test_a_model_with_its_head(head, outputs, tmp_path):
    head, _, groups = fitted(head)
    torch.manual_seed(0)
    served = torchmc.Calibrated(nn.Sequential(nn.Linear(5, outputs), nn.Dropout()), head)
    x = torch.randn(len(groups), 5)
    to_onnx(served, tmp_path / "served.onnx", x[:1])
    batch = {0: torch.export.Dim("batch")}
    shapes = {"inputs": (batch,), "groups": batch}
    program = torch.export.export(served, (x[:5],), {"groups": groups[:5]}, dynamic_shapes=shapes)
    torch.compiler.reset()
    compiled = torch.compile(served, fullgraph=True, backend="aot_eager", dynamic=True)

    def by_keyword(module):
        return lambda x, groups: module(x, groups=groups)

    for run in (
        onnx_runner(tmp_path / "served.onnx"),
        *map(by_keyword, (program.module(), compiled)),
    ):
        assert_same(run, by_keyword(served), x, groups, sizes=(None, 7), tolerance=1e-5)


def test_a_model_with_named_inputs(tmp_path):
    class Masked(nn.Module):
        def forward(self, *, values, mask):
            return {"logits": (values * mask).sum(1)}

    served = torchmc.Calibrated(Masked(), torchmc.TemperatureScaling(2.0))
    example = {"mask": torch.eye(4, dtype=torch.long), "values": torch.arange(16.0).view(4, 4)}
    signature = to_onnx(served, tmp_path / "m.onnx", example)
    assert signature == "mask int64 (N, D1), values float32 (N, D1) -> probs float32 (N)"
    probs = onnx_runner(tmp_path / "m.onnx")(*example.values())
    assert probs.tolist() == pytest.approx([1 / (1 + math.exp(-v / 2)) for v in (0, 5, 10, 15)])


@pytest.mark.parametrize("kind", ["bert", "gpt2"])
def test_a_transformer_takes_any_length(kind, tmp_path):
    import transformers

    if kind == "gpt2" and transformers.__version__.startswith("4."):
        pytest.skip("it takes a remainder by the length, which onnxscript cannot convert")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 20}
    config = transformers.AutoConfig.for_model(
        kind, **sizes, pad_token_id=0, initializer_range=0.5, use_cache=False
    )
    head, _, groups = fitted(torchmc.GroupSplines())
    torch.manual_seed(0)
    model = transformers.AutoModelForSequenceClassification.from_config(config)
    served = torchmc.Calibrated(model, head)
    ids = torch.randint(1, 20, (3, 40))
    example = {"input_ids": ids[:1, :6], "attention_mask": torch.ones(1, 6, dtype=torch.long)}
    assert "input_ids int64 (N, D1)" in to_onnx(served, tmp_path / "m.onnx", example)
    ids[1, 4:] = 0  # padding, which the example had none of

    def eager(ids, mask, groups):
        return served(input_ids=ids, attention_mask=mask, groups=groups)

    for length in (1, 6, 40):
        inputs = ids[:, :length], ids[:, :length].sign(), groups[:3]
        assert_same(onnx_runner(tmp_path / "m.onnx"), eager, *inputs, tolerance=1e-5)


def test_a_series_keeps_its_features_and_takes_any_length_unless_it_is_fixed(tmp_path):
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    model = nn.Sequential(layer, nn.Linear(4, 1), nn.Flatten(), nn.AdaptiveAvgPool1d(1))
    served = torchmc.Calibrated(model, torchmc.TemperatureScaling(2.0))
    example, path = torch.randn(1, 6, 4), tmp_path / "m.onnx"
    assert to_onnx(served, path, example, dynamic="batch").startswith("input float32 (N, 6, 4)")
    assert to_onnx(served, path, example).startswith("input float32 (N, D1, 4)")
    assert_same(onnx_runner(path), served, torch.randn(9, 11, 4))


def test_images_keep_their_channels_and_take_any_size_on_request(tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 2, 3, 2), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    served = torchmc.Calibrated(model, torchmc.TemperatureScaling(2.0))
    example, path = torch.randn(1, 3, 8, 8), tmp_path / "m.onnx"
    assert to_onnx(served, path, example).startswith("input float32 (N, 3, 8, 8)")
    assert to_onnx(served, path, example, dynamic="all").startswith("input float32 (N, 3, D1, D2)")
    assert_same(onnx_runner(path), served, torch.randn(9, 3, 11, 20))


@pytest.mark.parametrize(
    "condition", [lambda n: n < 100, lambda n: n > 3, lambda n: n % 2 == 0], ids=["<", ">", "%"]
)
def test_a_size_that_the_model_branches_on_stays_fixed(condition, tmp_path):
    class Branching(nn.Module):
        def forward(self, x):
            return x.mean(1) if condition(x.shape[1]) else -x.mean(1)

    served = torchmc.Calibrated(Branching(), torchmc.TemperatureScaling(2.0))
    with pytest.warns(UserWarning, match="only the example's sizes"):
        signature = to_onnx(served, tmp_path / "m.onnx", torch.ones(1, 6))
    assert signature == "input float32 (N, 6) -> probs float32 (N)"


def test_a_multiclass_head_takes_any_number_of_classes_after_an_example(tmp_path):
    head, logits, _ = fitted(torchmc.MulticlassTemperatureScaling())
    to_onnx(head, tmp_path / "head.onnx", logits.double())
    assert_same(onnx_runner(tmp_path / "head.onnx"), head, logits[:, :3].double())


def test_the_file_describes_its_groups_and_not_this_machine(tmp_path):
    table = {"job": ["a", "b"] * 20}
    groups = torchmc.Groups(["job"]).fit(table)
    head = torchmc.HJZ(rounds=1).fit(np.zeros(40), [0, 1] * 20, groups(table))
    head.groups = groups
    to_onnx(head, tmp_path / "head.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "head.onnx")
    notes = session.get_modelmeta().custom_metadata_map
    assert json.loads(notes["torchmc.group_names"]) == ["job=a", "job=b"]
    assert torchmc.Groups.from_dict(json.loads(notes["torchmc.groups"])) == groups
    assert torchmc.__path__[0].encode() not in (tmp_path / "head.onnx").read_bytes()
    assert [path.name for path in tmp_path.iterdir()] == ["head.onnx"]


def test_what_cannot_be_exported_says_why(tmp_path):
    with pytest.raises(RuntimeError, match="not fitted"):
        to_onnx(torchmc.PlattScaling(), tmp_path / "x.onnx")
    with pytest.raises(ValueError, match="example="):
        to_onnx(torchmc.Calibrated(nn.Identity(), torchmc.TemperatureScaling(1.0)), tmp_path / "x")
    with pytest.raises(ValueError, match="leave groups out"):
        to_onnx(torchmc.TemperatureScaling(1.0), tmp_path / "x", (torch.zeros(2), torch.eye(2)))
    with pytest.raises(ValueError, match="batch, sequences, all, not True"):
        to_onnx(torchmc.TemperatureScaling(1.0), tmp_path / "x", dynamic=True)
    with pytest.raises(TypeError, match="takes a head"):
        to_onnx(nn.Identity(), tmp_path / "x.onnx")


@pytest.mark.parametrize(
    "head",
    [torchmc.GroupSplines(), torchmc.GroupSoftmax(), torchmc.PerLabel(torchmc.GroupSplines())],
    ids=repr,
)
def test_a_dense_example_gives_a_file_for_any_image_size(head, tmp_path):
    head, _, groups = fitted(head)
    images = torch.randn(9, head.num_classes or 1, 5, 3, generator=torch.manual_seed(0))
    assert "(N, " in to_onnx(head, tmp_path / "head.onnx", images)
    for shaped in (images, images.mT.contiguous(), images[..., :1, :]):
        assert_same(onnx_runner(tmp_path / "head.onnx"), head, shaped, groups[:9])
