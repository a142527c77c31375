"""Fit the motorcycle data three ways, and save a figure."""

import argparse
from functools import partial
from pathlib import Path

import numpy as np

import jaxsmooth as js


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m jaxsmooth", description=__doc__)
    parser.add_argument("figure", nargs="?", type=Path, default="mcycle.png", help="default: %(default)s")
    figure = parser.parse_args().figure

    x, y = js.datasets.mcycle()
    by_gcv = partial(js.fit, x, y, js.PSpline(), criterion="gcv")
    fits = {
        "GCV on a grid": by_gcv(search=js.Grid(np.logspace(-2, 5, 1000))),
        "descent on log GCV": by_gcv(search=js.Descent(start=1e4)),
        "REML": js.fit(x, y, js.PSpline()),
    }
    print(f"Penalised splines on the motorcycle data, n = {len(x)}")
    for name, fit in fits.items():
        print(f"{name:<20}λ = {fit.smoother.lam:<8.4g}df = {fit.df:<7.2f}on {fit.df.device}")

    try:
        from jaxsmooth.results.plot.axes import plt
    except ModuleNotFoundError as error:
        raise SystemExit(str(error)) from error
    _, axes = plt.subplots(1, len(fits), figsize=(12, 3.6), sharey=True, layout="constrained")
    for ax, (name, fit) in zip(axes, fits.items(), strict=True):
        fit.plot(ax).set(title=f"{name}: df {fit.df:.1f}", xlabel="time (ms)", ylabel="acceleration (g)")
        ax.label_outer()
    plt.savefig(figure, dpi=130)
    print(f"Saved {figure}")


if __name__ == "__main__":
    main()
