"""A fit for each group of a long table."""

from functools import partial
from typing import Any

import jax
from jax.typing import ArrayLike

from jaxsmooth.core.build import Request, build
from jaxsmooth.errors.options import Errors, require_one_level, series_labels
from jaxsmooth.families.family import Family
from jaxsmooth.inputs.alignment import require_aligned
from jaxsmooth.inputs.frames import name_of, read_labelled
from jaxsmooth.inputs.groups import Block, arrange_block, blocks, read_labels
from jaxsmooth.inputs.layout import Layout
from jaxsmooth.inputs.observations import check_rows, read_table
from jaxsmooth.results.fit import Fit
from jaxsmooth.results.groups import GroupFits
from jaxsmooth.seam import Problem, Smoother
from jaxsmooth.search import Descent, Grid
from jaxsmooth.search.criteria import Score
from jaxsmooth.support.progress import task
from jaxsmooth.verbs.fit import DEFAULT
from jaxsmooth.verbs.pipeline import Batch, read_plan, run


def fit_groups(
    x: ArrayLike,
    y: ArrayLike,
    groups: Any,
    smoother: Smoother = DEFAULT,
    *,
    weights: ArrayLike | None = None,
    sigma: ArrayLike | None = None,
    errors: Errors = None,
    family: str | Family | None = None,
    offset: ArrayLike | None = None,
    criterion: str | Score | None = None,
    search: Grid | Descent | None = None,
    df: ArrayLike | None = None,
    shared: bool = False,
) -> GroupFits:
    """Fit each group of a long table, whose rows may come in any order.

    `groups` has a label for each row, and a row whose label is missing is left out. The other arguments
    are those of `fit`. A group with too little data gets NaN and a warning.
    """
    require_one_level(family)
    require_aligned(
        x=x, y=y, groups=groups, weights=weights, sigma=sigma, offset=offset, by=series_labels(errors)
    )
    names, x, y, (weights, sigma, offset) = read_labelled(
        x, y, smoother, weights=weights, sigma=sigma, offset=offset
    )
    options = {"criterion": criterion, "search": search, "df": df, "shared": shared}
    plan = read_plan(names, smoother, errors=errors, family=family, offset=offset, **options)
    plan, rows = plan.screen(read_table(x, y, plan.smoother, weights, sigma))
    plan.require_one_curve("The groups take the same settings")
    check_rows(rows.x, rows.y, rows.weights)
    labels, codes = read_labels(groups, len(rows.x))
    plan.require_size((len(labels),))

    def build_block(block: Block, request: Request) -> tuple[Problem, Layout]:
        data, layout = arrange_block(block, rows, request.smoother)
        return build(data._replace(noise=rows.noise), request), layout

    def done(block: Block, fit: Fit) -> None:
        jax.block_until_ready(fit.choice)
        job.done += len(block.members)

    cut, name = list(blocks(codes, whole=shared)), name_of(groups) or "group"
    batches = [
        Batch({"groups": b.rows.shape[:1]}, partial(build_block, b), partial(done, b), b.rows_of) for b in cut
    ]
    with task("fitting", "groups", len(labels)) as job:
        return run(plan, batches, partial(GroupFits, labels, len(codes), name, cut), labels)
