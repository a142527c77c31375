import json
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import pytest

NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_runs_and_is_saved_with_its_figures(path):
    cells = json.loads(path.read_text(encoding="utf-8"))["cells"]
    assert cells[0]["cell_type"] == "markdown"
    assert any("image/png" in output.get("data", {}) for cell in cells for output in cell.get("outputs", []))
    names = {}
    with jax.numpy_rank_promotion("allow"), plt.rc_context():
        for cell in cells:
            if cell["cell_type"] == "code":
                exec("".join(cell["source"]), names)
                plt.close("all")
