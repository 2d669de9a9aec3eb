"""Every notebook runs from top to bottom, and shows what its text says."""

from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))
CLAIMS = {
    "1_your_own_model": "[a.verdict for a in calibration.audits.values()] == "
    "['multicalibrate', 'leave']",
    "2_the_paper_on_a_table": "summary.query('method == \"ERM\"')"
    ".eval('max_smece > noise_floor').tolist() == [False, True]",
    "4_no_groups_needed": "found.flagged[0] and after.smece.max() < before.smece.max() / 2",
    "3_an_image_model": "probs.shape[1] == 10 and (probs.sum(1) - 1).abs().max() < 1e-5",
}


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebook(path, tmp_path, request):
    if "TORCHMC_DATA" in path.read_text():
        request.getfixturevalue("real_data")
    notebook = nbformat.read(path, as_version=4)
    notebook.cells.append(nbformat.v4.new_code_cell(f"assert {CLAIMS[path.stem]}"))
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert any("image/png" in output.get("data", ()) for output in outputs)
