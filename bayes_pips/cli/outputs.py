"""How every command reports: messages, JSON and output files."""

import atexit
import gc
import io
import json
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click

import bayes_pips as bp
from bayes_pips.checks import KeywordError

OUTPUT_FILE = click.Path(dir_okay=False, writable=True, path_type=Path)
folder_option = click.option(
    "--folder", type=click.Path(path_type=Path), help="Keep checkpoints here, and go on from any found."
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON in place of the table.")


@contextmanager
def running_command() -> Iterator[None]:
    """Keep compiled code, and show warnings and refusals as sentences, without tracebacks."""
    # Imports and tracing make millions of lasting objects. By default the collector goes over them again and again, and
    # once more at exit, which takes a tenth of a short command's time.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: click.echo(f"Warning: {message}", err=True)
        try:
            bp.cache_compilations()
            yield
        except KeywordError as error:
            raise click.ClickException(error.for_command_line()) from error
        except (ValueError, OSError, ImportError) as error:
            raise click.ClickException(str(error)) from error


def check_outputs(source: str, plot: Path | None, *others: Path | None) -> None:
    """Fail before the run, not after it."""
    from matplotlib.backend_bases import FigureCanvasBase

    from bayes_pips.io.files import require_writable

    paths = [path for path in (plot, *others) if path is not None]
    if len({path.resolve() for path in (Path(source), *paths)}) <= len(paths):
        raise ValueError("The input and each output need a file of their own.")
    for path in paths:
        require_writable(path)
    if plot and plot.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise ValueError(f"--plot needs a name ending in .png, .svg or .pdf, not {plot.name}.")


def beside_if_partial(path: Path, result: Any) -> Path:
    """An earlier, whole result is not replaced by a part of one."""
    if not (result.attrs.get("interrupted") and path.exists()):
        return path
    beside = path.with_stem(f"{path.stem}-interrupted")
    click.echo(f"Writing {beside}, to keep {path}.", err=True)
    return beside


def save_figure(figure: Any, path: Path, dpi: int = 150) -> None:
    from bayes_pips.io.files import replacing

    figure.savefig(image := io.BytesIO(), format=path.suffix[1:], dpi=dpi)
    with replacing(path) as file:
        file.write(image.getbuffer())


def to_json(summary: Any) -> str:
    return json.dumps(_finite(summary), indent=2)


def _finite(value: Any) -> Any:
    """JSON has no infinity or NaN, so those become text."""
    if isinstance(value, dict):
        return {key: _finite(entry) for key, entry in value.items()}
    if isinstance(value, list):
        return list(map(_finite, value))
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
