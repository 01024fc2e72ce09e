"""Loading a prior from a Python file."""

import runpy
from collections.abc import Callable
from os import PathLike
from pathlib import Path
from typing import Any


def read_prior(path: str | PathLike[str]) -> Callable[[Any], object]:
    """The function `prior` of a Python file. This runs the file, so load only those that you trust."""
    file = Path(path)
    if file.suffix != ".py" or not file.is_file():
        raise ValueError(f"{str(path)!r} is not a .py file, nor the name of a built-in prior.")
    model = runpy.run_path(str(file), run_name=file.stem).get("prior")
    if not callable(model):
        raise ValueError(f"{file} must define a function `prior(problem)`, with sites 'transitions' and 'rewards'.")

    def prior(problem: Any) -> object:
        return model(problem)

    prior.__name__ = file.stem
    return prior
