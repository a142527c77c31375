"""Additive models: an intercept, plus a smooth or straight term for each column or group of columns."""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain, count, islice, repeat
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import block_diag

from jaxsmooth.engines.bases.grouped import Grouped
from jaxsmooth.engines.bases.stacks import Stack, Sum
from jaxsmooth.engines.bases.varying import on_diagonal
from jaxsmooth.engines.penalized.additive import AdditiveModel
from jaxsmooth.engines.penalized.mixed import Bordered, MixedModel
from jaxsmooth.engines.penalized.model import Placed
from jaxsmooth.engines.penalized.penalties import Diagonal
from jaxsmooth.engines.penalized.shaped import shaped
from jaxsmooth.seam import Design, Problem
from jaxsmooth.smoothers.modelled import Coding
from jaxsmooth.smoothers.several import FEWER_KNOTS, Composite
from jaxsmooth.smoothers.terms.random import Random
from jaxsmooth.smoothers.terms.term import Block, Term
from jaxsmooth.status import Status, flag, worst
from jaxsmooth.support.checks import MAX_BASIS_SIZE, MAX_MATRIX_ENTRIES, require_basis_size
from jaxsmooth.trees import Several, fields_of, pytree, static, take, traced

_MANY_LEVELS = " Each level of a factor counts, but for the random terms on the largest `factor`."
_FEW_EFFECTS = 64  # so many on one factor are no dearer as ordinary functions, which take any correlation


@pytree
class Additive(Composite):
    """y = α + Σ fⱼ(xⱼ), with every λ chosen together. Smooth and straight terms sum to zero over the data.

    `fit.terms[j]` is the fit of one term. `fit.coef` is α, followed by each term's coefficients.

    Attributes:
        terms: `PSpline`, `Linear`, `Tensor`, `Interaction`, `Factor`, `By` and `Random` terms, which take the
            columns of x from left to right. To use a variable twice, as for a trend and a season, repeat its
            column. A term with its own `lam` keeps it, and the rest are tuned.
        offset: Whether one more column, the last, adds to the fit with the coefficient 1.
    """

    terms: Any = traced(ndim=0, kw_only=False)
    offset: bool = static(default=False)

    parts_field: ClassVar[str] = "terms"

    def __post_init__(self) -> None:
        if isinstance(self.terms, Several):
            return
        if not isinstance(self.terms, list | tuple) or not self.terms:
            raise TypeError(f"`terms` must be a list such as [PSpline(), Linear()], not {self.terms!r}.")
        for j, term in enumerate(self.terms):
            if not isinstance(term, Term):
                raise TypeError(f"`terms[{j}]` is {term!r}. Use a term, such as PSpline() or Factor().")
            if term.penalizes_constant:
                raise ValueError(
                    f"`terms[{j}]` has a penalty of `order` 0, which would shrink the intercept. "
                    'Raise `order`; at degree 0, use penalty="difference".'
                )
        object.__setattr__(self, "terms", Several(self.terms))

    @property
    def term_columns(self) -> list[Any]:
        """Each term's columns of x: an index, or a tuple of them."""
        indices, factors, found = count(), {}, []  # type: ignore[var-annotated]
        for term in self.terms:
            name = term.factor if isinstance(term, Random) else None
            own = factors[name][:1] if name in factors else ()
            own += tuple(islice(indices, term.width - len(own)))
            factors |= {} if name is None else {name: own}
            found.append(own[0] if term.x_ndim == 1 else own)
        return found

    def _each_coding(self) -> Iterator[tuple[int, int, Coding]]:
        """The term, the column of x and the coding of every factor."""
        for j, (term, columns) in enumerate(zip(self.terms, self.term_columns, strict=True)):
            yield from ((j, int(np.ravel(columns)[own]), coding) for own, coding in term.codings.items())

    @property
    def codings(self) -> dict[int, Coding]:
        return {column: coding for _, column, coding in reversed(list(self._each_coding()))}

    def with_levels(self, counts: dict[int, int]) -> Self:
        def filled(term: Term, columns: Sequence[int]) -> Term:
            own = {j: coding.levels or counts.get(columns[j]) for j, coding in term.codings.items()}
            return term.with_levels(own)  # type: ignore[arg-type]

        return self.map_parts(filled)

    @property
    def _eliminated(self) -> list[int]:
        """The random terms on the largest factor, unless their effects are few."""
        factors: dict[int, list[int]] = {}
        for j, column, _ in self._each_coding():
            if isinstance(self.terms[j], Random):
                factors.setdefault(column, []).append(j)
        effects = {sum(self.terms[j].levels for j in terms): terms for terms in factors.values()}
        return effects[max(effects)] if max(effects, default=0) > _FEW_EFFECTS else []

    @property
    def size(self) -> int:
        """The functions of the dense system."""
        eliminated = self._eliminated
        return 1 + sum(term.size - 1 for j, term in enumerate(self.terms) if j not in eliminated)

    @property
    def _border_size(self) -> int:
        return self.size * sum(self.terms[j].size for j in self._eliminated)

    def finer(self, column: int, distinct: int) -> list["Additive"]:
        j = next(j for j, own in enumerate(self.term_columns) if column in np.ravel(own))
        before, after = self.terms[:j], self.terms[j + 1 :]
        models = [self.with_parts([*before, term, *after]) for term in self.terms[j].finer(0, distinct)]
        return [m for m in models if m.size <= MAX_BASIS_SIZE and m._border_size <= MAX_MATRIX_ENTRIES // 8]

    def check_columns(self, count: int) -> None:
        needed = 1 + max(np.max(columns) for columns in self.term_columns) + self.offset
        if count != needed:
            raise ValueError(
                f"`x` has {count} columns, but the `terms` take {needed}: one for each variable of each term"
                f"{', and the offset' * self.offset}. To use a variable in two terms, repeat its column."
            )
        for j, column, coding in self._each_coding():
            if coding.levels is None and not coding.may_be_number:
                raise ValueError(f"`terms[{j}]` needs its number of `levels` here, as under jit. Give it.")
            if coding != self.codings[column]:
                raise ValueError(
                    f"`terms[{j}]` shares its `factor`, but not its `levels`. Give them one number."
                )
        require_basis_size(self.size, FEWER_KNOTS + _MANY_LEVELS * bool(self.codings))
        if self._border_size > MAX_MATRIX_ENTRIES:
            raise ValueError(
                f"The random effects times the {self.size:,} other functions make {self._border_size:,} "
                f"entries, and the limit is {MAX_MATRIX_ENTRIES:,}. Use fewer `knots`, or drop a term."
            )
        self.check_lams()

    @property
    def has_fixed_basis(self) -> bool:
        return super().has_fixed_basis and not self.offset

    @property
    def shapes(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for term in self.terms for name in term.shapes))

    def constrained(self, problem: Any) -> Any:
        def of_term(j: int) -> Array:
            (stack, member), own, basis = problem.model.places[j], problem.model.unknowns(j), problem.basis
            rows = self.terms[j].constraints(take(basis.stacks[stack].basis, member))[:, 1:]
            return jnp.pad(rows, ((0, 0), (own.start, basis.size - own.stop)))

        return shaped(problem, [of_term(j) for j, term in enumerate(self.terms) if term.shapes])

    def prepare(self, design: Design) -> Problem:
        def block_of(term: Any, columns: Array, is_eliminated: bool) -> Block:
            own = design.of_columns(columns)
            block = term.sparse_block() if is_eliminated else term.block(own)
            x = own.x.reshape(len(own.x), -1)
            valid = [coding.admits(x[:, j]) for j, coding in term.codings.items() if coding.levels]
            bad = [flag(jnp.any(~rows & (own.weights > 0)), Status.BAD_CODES) for rows in valid]
            return block._replace(status=worst(block.status, *bad))

        placed, blocks = self._placed(block_of)
        model: Any = placed.model
        own = [block.gram for block in blocks if block.gram.size]
        informed = (
            model.basis.join([jnp.diagonal(gram, 0, 1, 2) > 0 for gram in own]) if own else jnp.ones(1, bool)
        )
        return placed.problem(design, model.gram_from(design, own).informed(informed))

    def fixed_model(self, origin: Array) -> Placed:
        if self.offset:
            raise TypeError("A stream takes no `offset`. Subtract it from y.")
        return self._placed(lambda term, columns, _: term.fixed_block(origin[columns]))[0]

    def _placed(self, block_of: Callable[..., Block]) -> tuple[Placed, list[Block]]:
        """The model, and the stacked blocks of each group of like terms. Eliminated terms come last."""
        terms, columns, eliminated = self.with_lams(repeat(None)).terms, self.term_columns, self._eliminated
        alike: dict[Any, list[int]] = {}
        for j in sorted(range(len(terms)), key=eliminated.__contains__):
            leaves, structure = jax.tree.flatten(terms[j])
            alike.setdefault((structure, j in eliminated, *map(jnp.shape, leaves)), []).append(j)
        groups = list(alike.values())
        places = {j: (g, member) for g, group in enumerate(groups) for member, j in enumerate(group)}

        def stacked_block(group: list[int]) -> Block:
            stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *(terms[j] for j in group))
            items = stacked, np.array([columns[j] for j in group])
            return jax.lax.map(lambda item: block_of(*item, group[0] in eliminated), items)

        def of_term(j: int, field: str) -> Any:
            return jax.tree.map(lambda leaf: leaf[places[j][1]], getattr(blocks[places[j][0]], field))

        def stack(block: Block, group: list[int]) -> Stack:
            own, centred = tuple(columns[j] for j in group), terms[group[0]].centred
            return Stack(basis=block.basis, columns=own, centred=centred, anchors=block.anchor)

        blocks = [stacked_block(group) for group in groups]
        stacks, dense = tuple(map(stack, blocks, groups)), sum(own[0] not in eliminated for own in groups)
        basis: Any = Sum(stacks=stacks)
        weights = block_diag(*(on_diagonal(block.weights[..., 1:]) for block in blocks))
        penalties: Any = Diagonal(
            free=basis.join([block.free for block in blocks]),
            weights=jnp.pad(weights, ((0, 0), (1, 0))),
            changes=tuple(block.changes[..., 1:, 1:] for block in blocks[:dense]),
        )
        if eliminated:
            basis = Grouped(stacks=stacks, first_random=dense)
            penalties = Bordered(**fields_of(penalties, Diagonal), effects_shape=basis.effects_shape)

        owners = [j for own in groups for j in own for _ in terms[j].lams]
        lams = [zip(np.ravel(columns[j]).tolist(), t.lams, strict=False) for j, t in enumerate(self.terms)]
        model = (MixedModel if eliminated else AdditiveModel).of(
            self.lams,
            np.argsort(owners, kind="stable").tolist(),
            basis=basis,
            penalties=penalties,
            causes=jnp.stack([of_term(j, "status") for j in range(len(terms))]),
            places=tuple(places[j] for j in range(len(terms))),
            unchecked=tuple(column for column, lam in chain(*lams) if lam is not None),
            random=tuple(isinstance(terms[j], Random) for j in owners),
            offset=self.offset,
        )
        placed = self.with_parts(of_term(j, "smoother") for j in range(len(terms)))
        return Placed(placed.with_lams(iter(self.lams)), jnp.max(model.causes), model), blocks
