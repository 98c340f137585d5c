"""The example notebook, in a real kernel."""

import re
from pathlib import Path

import nbclient
import nbformat
import pytest
from rig import ROOT


@pytest.mark.long
def test_the_example_trains_on_ray_with_one_panel_and_shows_curves_and_a_video(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    monkeypatch.setenv("JUPYTER_RUNTIME_DIR", str(tmp_path / "jupyter"))
    notebook = nbformat.read(ROOT / "examples/notebook.ipynb", as_version=4)
    nbclient.NotebookClient(notebook, timeout=600).execute()
    _, training, curves, score, video, _ = (cell.outputs for cell in notebook.cells if cell.cell_type == "code")
    assert len(training) == 1, training
    panel = training[0]
    assert re.search(r'on make_env, \d+ actors?.*<progress value="1.000".*/100,000 steps', panel.data["text/html"])
    assert any("image/png" in output.get("data", ()) for output in curves)
    assert float(re.search(r"mean_return=([\d.]+)", score[-1].data["text/plain"])[1]) > 0.9
    assert "image/gif" in video[0].data
    assert Path("reach.gif").stat().st_size > 1000
