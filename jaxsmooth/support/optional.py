"""Packages that only some features need."""

import importlib
from typing import Any


def load(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"This needs {module.partition('.')[0]}. Install jaxsmooth with its `{extra}` extra: "
            f'pip install ".[{extra}]" in its folder.'
        ) from error
