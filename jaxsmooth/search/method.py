"""How a fit's value was found."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Method:
    """It holds names and no function, so that a fit can be pickled whatever its criterion."""

    criterion: str | None = None  # the name of the one that chose the value, if any did
    key: str | None = None  # its entry in `CRITERIA`, unless it was the user's own function
    descent: bool = False
    by_df: bool = False
    shared: bool = False

    @property
    def shortfall(self) -> str:
        """What to say if the search does not converge."""
        if self.descent:
            return (
                "The descent stopped short of a minimum. Give it more `steps`, or an `optimizer` whose steps "
                "neither die away nor overshoot, or leave `search` out."
            )
        return (
            "The search stopped short of a minimum: the criterion may be too rough or too flat. Look at "
            "fit.plot_criterion(), and then try another `criterion` or search=Grid(values)."
        )

    def __str__(self) -> str:
        chosen = f"chosen by {'descent on ' * self.descent}{self.criterion}"
        how = chosen if self.criterion else "set by df" if self.by_df else "given"
        return how + ", shared" * self.shared
