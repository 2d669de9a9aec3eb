import errno
import json
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch

import torchmc as mc
from tests.examples import KINDS, miscalibrated, rows_for
from torchmc.heads.storage import pack

# Written by each format version. Never regenerate them: every release must open these very bytes.
RELEASED = Path(__file__).parent / "format_1"


@pytest.fixture
def saved(tmp_path):
    path = tmp_path / "head.safetensors"
    mc.HKRR(0.1).fit(*miscalibrated()).save(path)
    return path


@pytest.mark.filterwarnings("ignore:column")  # the rows have a new level and a gap
@pytest.mark.parametrize(
    "path",
    sorted(RELEASED.parent.glob("format_*/head-*")),
    ids=lambda p: f"{p.parent.name} {p.stem}",
)
def test_stored_files_give_their_outputs_also_once_saved_again(path, tmp_path):
    mc.load(path).save(tmp_path / "again")
    expected, head = json.loads((path.parent / "expected.json").read_text()), mc.load(path)
    logits = torch.tensor(
        expected["logits" if head.task.name == "binary" else "class logits"]
    ).double()
    named = {"features": expected.get("features")}
    probs = head(logits, head.groups(expected["columns"]), **named)
    torch.testing.assert_close(probs.float(), torch.tensor(expected["outputs"][path.name]))
    assert head.metadata == {"note": "simulated"}
    again = mc.load(tmp_path / "again")(logits, head.groups(expected["columns"]), **named)
    assert torch.equal(again, probs)


def test_a_version_1_head_still_explains_itself():
    moves = mc.load(RELEASED / "head-12-GroupSplines.safetensors").explain()
    assert moves.scores.tolist() == pytest.approx([step / 10 for step in range(11)])
    assert len(moves.to_frame()) == (moves.counts > 0).sum() > 0


def test_every_head_has_a_stored_file():
    stored = RELEASED.parent.glob("format_*/head-*")
    assert {type(mc.load(path)) for path in stored} == KINDS


def rewrite(path, change):
    packed = pack(mc.load(path))
    description = json.loads(packed["description"])
    change(description, packed["tables"])
    safetensors.torch.save_file(packed["tables"], path, {"torchmc": json.dumps(description)})


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-9]), "truncated"),
        (lambda path: path.write_bytes(b""), "truncated"),
        (lambda path: torch.save(mc.PlattScaling(), path), "not a torchmc head"),
        (lambda path: safetensors.torch.save_file({"w": torch.ones(1)}, path), "did not write"),
        (lambda path: rewrite(path, lambda d, _: d.update(format_version=3)), "upgrade torchmc"),
        (lambda path: rewrite(path, lambda d, _: d["head"].update({"class": "load"})), "not one"),
        (lambda path: rewrite(path, lambda _, tables: tables.pop("shift")), "damaged"),
    ],
)
def test_an_unreadable_file_says_why(saved, spoil, message):
    spoil(saved)
    with pytest.raises(ValueError, match=message) as error:
        mc.load(saved)
    assert str(saved) in str(error.value)


def test_a_full_disk_leaves_the_earlier_file_whole(saved, monkeypatch):
    before, write = saved.read_bytes(), Path.write_bytes

    def run_out(path, content):
        write(path, content[:50])
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", run_out)
    with pytest.raises(OSError, match="No space"):
        mc.TemperatureScaling(2).save(saved)
    assert saved.read_bytes() == before
    assert list(saved.parent.iterdir()) == [saved]


def test_a_kill_while_saving_leaves_the_earlier_file_whole(saved):
    before = saved.read_bytes()
    program = (
        "import os, sys, torchmc; os.fsync = lambda _: os.kill(os.getpid(), 9);"
        "torchmc.TemperatureScaling(2).save(sys.argv[1])"
    )
    assert subprocess.run([sys.executable, "-c", program, saved]).returncode == -9
    assert saved.read_bytes() == before


def test_groups_that_do_not_fit_the_head_are_refused(saved):
    with pytest.raises(ValueError, match="defines 1 groups, but the head was fitted on 4"):
        mc.load(saved).save(saved, groups=mc.Groups(conditions={"old": {"age": {">": 60}}}))


@pytest.mark.parametrize("name", ["Mine", "PlattScaling"])
@pytest.mark.parametrize("wrap", [lambda head: head, mc.TopLabel])
def test_a_users_head_loads_as_its_own_class_or_not_at_all(name, wrap, tmp_path):
    def fixed(self):
        mc.PlattScaling.__init__(self, on_probabilities=True)

    head = wrap(type(name, (mc.PlattScaling,), {"__init__": fixed})())
    logits, target, _ = rows_for(head)
    head.fit(logits, target).save(path := tmp_path / "head.safetensors")
    assert [*map(type, mc.load(path).modules())] == [*map(type, head.modules())]
    assert torch.equal(mc.load(path)(logits), head(logits))
    path.write_bytes(path.read_bytes().replace(__name__.encode(), b"x" * len(__name__)))
    with pytest.raises(ValueError, match="import it first"):
        mc.load(path)


def test_a_head_that_its_settings_cannot_build_is_not_saved(tmp_path):
    class Opaque(mc.PlattScaling):
        def __init__(self, secret):
            super().__init__()

    with pytest.raises(ValueError, match="could not be built again"):
        Opaque(1).fit(*miscalibrated()).save(tmp_path / "head")
    assert list(tmp_path.iterdir()) == []


def test_public_modules_need_no_import_of_their_own():
    program = "import torchmc as m; m.plots.plot_reliability, m.export.to_onnx, m.tables.read_table"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def test_serving_imports_no_training_or_plotting_library():
    program = (
        "import sys, torchmc; assert 'torch' not in sys.modules; import torch;"
        "head = torchmc.load(sys.argv[1]);"
        "head(torch.zeros(1), head.groups({'region': ['north'], 'age': [70]}));"
        "print(*sys.modules)"
    )
    command = [sys.executable, "-c", program, next(RELEASED.glob("head-*-GroupSplines*"))]
    modules = set(subprocess.check_output(command, text=True).split())
    assert not modules & {"lightning", "pytorch_lightning", "pandas", "matplotlib", "torchmetrics"}
