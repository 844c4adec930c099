import json
from pathlib import Path

import nbformat
import pytest
from jupyter_client import AsyncKernelManager
from nbclient import NotebookClient

from tests.support import save_tiny_model

NOTEBOOK = Path(__file__).parents[1] / "examples" / "quickstart.ipynb"


def test_the_notebook_stores_no_outputs():
    notebook = nbformat.read(NOTEBOOK, as_version=4)
    nbformat.validate(notebook)
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in notebook.cells)


@pytest.mark.slow
def test_the_notebook_trains_a_model(tmp_path, monkeypatch):
    monkeypatch.setenv("TANDEM_EXAMPLE_MODEL", str(save_tiny_model(tmp_path / "tiny")))
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    # With no folders to search, the kernel is this interpreter, whatever others the user has installed.
    kernel = AsyncKernelManager(ip="127.0.0.1")
    kernel.kernel_spec_manager.kernel_dirs = []
    client = NotebookClient(nbformat.read(NOTEBOOK, as_version=4), km=kernel, timeout=600)
    client.execute(cwd=str(tmp_path), cleanup_kc=True)

    run = tmp_path / "runs" / "notebook"
    lines = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    assert [line["step"] for line in lines if "eval/reward" in line] == [0, 5, 10]
    assert any(line.get("rewards/brevity/std") and line["grad_norm"] for line in lines)
    assert (run / "model" / "model.safetensors").is_file()
