import re
import sys

import numpy as np
from numpy.testing import assert_allclose

import jaxsmooth as js
from jaxsmooth.__main__ import main


def test_the_command_prints_three_fits_and_saves_a_figure(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["jaxsmooth"])
    main()
    dfs = [float(df) for df in re.findall(r"df = ([\d.]+)", capsys.readouterr().out)]
    assert_allclose(dfs, [12.1, 12.1, 13.7], atol=0.15)
    assert (tmp_path / "mcycle.png").read_bytes().startswith(b"\x89PNG")


def test_the_co2_series_is_weekly_with_gaps():
    years, ppm = js.datasets.co2()
    assert_allclose(np.diff(years), 7 / 365.2425)
    assert (len(ppm), np.isnan(ppm).sum(), int(years[0]), ppm[0]) == (2284, 59, 1958, 316.1)
