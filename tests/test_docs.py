"""Every Python block of the README and the manual runs, and the manual builds."""

import re
import subprocess
import sys
import textwrap
import types
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

import jaxsmooth as js

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def script(page):
    """A page's Python blocks as one program, on their own line numbers."""
    text, lines = page.read_text(encoding="utf-8"), []
    for block in re.finditer(r"^( *)```py(?:thon)?\b.*?\n(.*?)^\1```", text, re.M | re.S):
        lines += [""] * (text.count("\n", 0, block.start(2)) - len(lines))
        lines += textwrap.dedent(block[2]).splitlines()
    return "\n".join(lines)


@pytest.mark.parametrize("page", [page for page in PAGES if script(page)], ids=lambda page: page.name)
def test_code_blocks_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if "jax.config.update" in script(page):  # such settings need a process of their own
        subprocess.run([sys.executable, "-c", script(page)], check=True, timeout=600)
        return
    module = types.ModuleType("page")
    monkeypatch.setitem(sys.modules, "page", module)  # dataclasses and pickle look classes up there
    exec(compile(script(page), str(page), "exec"), vars(module))
    plt.close("all")


def test_the_manual_builds_and_covers_every_page_and_name(tmp_path):
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path]
    build = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert build.returncode == 0, build.stderr
    api = (tmp_path / "api" / "index.html").read_text(encoding="utf-8")
    assert [name for name in js.__all__ if not re.search(rf'id="jaxsmooth\.([\w.]+\.)?{name}"', api)] == []
    nav = (ROOT / "mkdocs.yml").read_text(encoding="utf-8")
    assert [page.name for page in PAGES[1:] if page.name not in nav] == []
