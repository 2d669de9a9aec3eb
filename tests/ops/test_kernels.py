"""The Triton kernels against their torch forms: in the interpreter anywhere, and on CUDA."""

import math
import os
import subprocess
import sys
import warnings
from itertools import product

import pytest
import torch

import torchmc as mc
from tests.examples import miscalibrated
from torchmc._ops import fusing, policy
from torchmc._ops.cells import add_cell_sums

kernels = pytest.importorskip("torchmc._ops.kernels", reason="needs Triton")

INTERPRETING = os.environ.get("TRITON_INTERPRET") == "1"
KINDS = pytest.mark.parametrize("kind", [mc.GroupECE, mc.GroupSmoothECE])


@pytest.mark.skipif(INTERPRETING, reason="this is that run")
def test_this_file_passes_in_the_interpreter():
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__]
    environment = {**os.environ, "TRITON_INTERPRET": "1"}
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout
    assert " passed, 3 skipped" in run.stdout


@pytest.mark.skipif(INTERPRETING, reason="the interpreter does not compile")
@pytest.mark.parametrize("capability", [80, 90])
def test_every_kernel_compiles(capability):
    import triton
    from triton.backends.compiler import GPUTarget

    def compiled(kernel, pointers, **constants):
        signature = {name: pointers.get(name, "i32") for name in kernel.arg_names}
        signature |= dict.fromkeys(constants, "constexpr")
        source = triton.compiler.ASTSource(kernel, signature, constants)
        target, options = GPUTarget("cuda", capability, 32), {"enable_fp_fusion": False}
        return triton.compile(source, target, options).asm

    kinds = [("*fp32", "*i64", "*u1"), ("*bf16", "*u1", "*bf16"), ("*fp64", "*fp16", "*i32")]
    for number, (smooth, weighted, ids) in enumerate(product([False, True], repeat=3)):
        probs, target, groups = kinds[number % 3]
        pointers = {"probs": probs, "target": target, "groups": "*i64" if ids else groups}
        pointers |= {"weight": probs, "sums": "*i64", "faults": "*i64"}
        settings = {"SMOOTH": smooth, "WEIGHTED": weighted, "IDS": ids, "ROWS": 64, "GROUPS": 32}
        code = compiled(
            kernels.tally_kernel, pointers, SLACK=1.1, MAX_WEIGHT=1e12, IGNORED=-100, **settings
        )
        assert code["cubin"]
        assert "fma.rn.f64" not in code["ptx"]
    pointers = {"cell": "*i64", "value": "*fp64", "partial": "*fp64"}
    for cells in (1, 16, 32):
        assert compiled(kernels.few_cell_kernel, pointers, CELLS=cells, ROWS=64)["cubin"]


@pytest.fixture
def device(monkeypatch):
    """A device that runs kernels, none of which has been tried yet. A fallback is an error."""
    if not (INTERPRETING or torch.cuda.is_available()):
        pytest.skip("needs CUDA, or the run in the interpreter")
    monkeypatch.setattr(policy, "KERNELS", "1")
    monkeypatch.setattr(fusing, "_trusted", {})
    monkeypatch.setattr(fusing, "_failed", set())
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "torchmc cannot use")
        yield torch.empty(0, device="cpu" if INTERPRETING else "cuda").device
    assert fusing._trusted or fusing._failed


def by_torch(job):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(policy, "KERNELS", "0")
        return job()


def tally(metric, probs, target, groups, weight):
    metric.update(probs, target, groups, weight=weight)
    return metric.sums


@KINDS
@pytest.mark.parametrize("seed", range(12))
def test_the_tally_has_the_bits_of_its_torch_form(kind, seed, device, monkeypatch):
    torch.manual_seed(seed)
    rows, num_groups = [1, 333, 700][seed % 3], [1, 20, 37, 5][seed % 4]
    monkeypatch.setattr(kernels, "_ROWS_A_COPY", 200)
    edges = torch.arange(11).double() / 10
    probs = torch.cat([edges, torch.rand(2 * rows).double() ** 4])[: 2 * rows]
    probs = probs.to(device, [torch.float32, torch.float64, torch.bfloat16, torch.half][seed // 3])
    target = [torch.rand(rows), torch.rand(rows) < 0.3, torch.randint(2, (rows,))][seed % 3]
    member = torch.rand(num_groups, rows).T < 0.3
    ids = torch.randint(num_groups, (rows,))
    groups = [member, ids, member.float(), member.byte(), ids.int()][seed % 5]
    weight = [None, torch.rand(rows) * 1e-9, None, torch.rand(rows).double() * 1e12][seed // 2 % 4]
    batch = probs[::2], target, groups, weight
    found = tally(kind(num_groups).to(device), *batch)
    assert torch.equal(found, by_torch(lambda: tally(kind(num_groups).to(device), *batch)))


@KINDS
@pytest.mark.parametrize("task", ["binary", "multiclass", "multilabel"])
@pytest.mark.parametrize("seed", range(2))
def test_so_it_has_with_many_outputs_and_ignored_labels(kind, task, seed, device, monkeypatch):
    torch.manual_seed(seed)
    monkeypatch.setattr(kernels, "_ROWS_A_COPY", 100)
    probs = torch.rand(300, 1 if task == "binary" else 3)
    target = torch.rand_like(probs)
    if task == "multiclass":
        probs, target = probs.softmax(1), target.argmax(1)
    groups, weight = [(torch.rand(300, 5) < 0.3, None), (torch.arange(300) % 5, probs[:, 0])][seed]
    batch = (
        probs.to(device),
        target.masked_fill(torch.rand(target.shape) < 0.2, -100),
        groups,
        weight,
    )
    expected = by_torch(lambda: tally(kind(5, task=task).to(device), *batch))
    monkeypatch.setattr(policy, "_CPU", policy._ACCELERATOR)  # which leaves them to the kernel
    assert torch.equal(tally(kind(5, task=task).to(device), *batch), expected)


@pytest.mark.parametrize(
    ("column", "value", "fault"),
    [
        *[(c, v, 2 * c + (v == v)) for c in range(4) for v in (math.nan, -1, math.inf)],
        (0, 1 + 1e-12, 1),
        (2, 0.5, 5),
        (3, 1e12 + 1, 7),
    ],
)
def test_the_tally_counts_each_fault(column, value, fault, device):
    good = torch.full((300,), 1.0, dtype=torch.float64, device=device)
    columns = [good / 2, good.clone(), good[:, None].repeat(1, 3), good.clone()]
    metric = mc.GroupSmoothECE(3).to(device)
    tally(metric, *columns)
    columns[column][-1] = value
    kernels.add_tally(metric.sums, metric.faults, columns, True, 1.0, 1e12, -100)
    assert metric.faults.nonzero()[0].item() == fault


def test_the_tally_counts_an_unknown_id_and_adds_nothing_for_it(device):
    metric, ones = mc.GroupECE(2).to(device), torch.ones(3, device=device)
    before = tally(metric, ones, ones, ones.long(), None).clone()
    ids = torch.tensor([-1, 2, 10**9], device=device)
    kernels.add_tally(
        metric.sums, metric.faults, (ones, ones / 2, ids, None), False, 1.0, 1e12, -100
    )
    assert metric.faults.tolist() == [0, 0, 0, 0, 0, 3, 0, 0]
    assert torch.equal(metric.sums, before)


@pytest.mark.parametrize("leading", [(), (3,), (2, 3)])
@pytest.mark.parametrize(("rows", "cells"), [(1, 1), (70, 10), (1500, 32)])
def test_few_cell_sums_equal_a_scatter(leading, rows, cells, device):
    torch.manual_seed(rows)
    cell = torch.randint(cells, (*leading[1:], rows), device=device)
    value = torch.randn(*leading, 2 * rows, dtype=torch.float64, device=device)[..., ::2]
    sums = value.new_ones(*leading, cells)
    expected = sums.scatter_add(-1, cell.expand_as(value), value)
    torch.testing.assert_close(add_cell_sums(sums, cell, value), expected, rtol=0, atol=1e-12)


@pytest.mark.parametrize("head", [mc.HKRR(0.2), mc.HistogramBinning()], ids=repr)
def test_a_fit_through_the_kernels_equals_one_without(head, device):
    logits, target, groups = (column.to(device) for column in miscalibrated(400, 2))

    def outputs():
        return head.fit(logits, target, groups)(logits.double(), groups)

    torch.testing.assert_close(outputs(), by_torch(outputs), rtol=0, atol=1e-12)


def cannot_build(*arguments):
    raise RuntimeError("Failed to find C compiler")


def off_by_one(sums, *arguments, launch=kernels.add_tally):
    launch(sums, *arguments)
    sums += 1


@pytest.mark.parametrize(
    ("broken", "said"), [(cannot_build, "compiler"), (off_by_one, "disagrees")]
)
def test_the_torch_form_takes_over_and_says_so_once(broken, said, device, monkeypatch):
    logits, target, groups = (column.to(device) for column in miscalibrated(300))

    def twice():
        metric = mc.GroupECE(4).to(device)
        return [tally(metric, logits.sigmoid(), target, groups, None) for _ in range(2)][-1]

    monkeypatch.setattr(kernels, "add_tally", broken)
    with pytest.warns(UserWarning, match=said) as caught:
        found = twice()
    assert sum("Triton" in str(warning.message) for warning in caught) == 1
    assert torch.equal(found, by_torch(twice))


@KINDS
def test_an_update_is_one_launch(kind, device, monkeypatch):
    from tests.devices import Operations

    logits, target, groups = (column.to(device) for column in miscalibrated(256, 20))
    metric, probs, launches = kind(20).to(device), logits.sigmoid(), []
    metric.update(probs, target, groups)
    monkeypatch.setattr(policy, "_CPU", policy._ACCELERATOR)
    monkeypatch.setattr(kernels.tally_kernel, "run", lambda *_, **__: launches.append(1))
    with Operations() as seen:
        metric.update(probs, target, groups)
    assert (len(launches), seen.names) == (1, [])
