"""The options that name an MDP, a prior and agents, and the objects that they describe."""

import ast
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

import bayes_pips as bp

_BUILT_INS = ("moca", "river_swim", "combination_lock")
_DECLARED = ("declared_support", "known_rewards", "shared_stages")
# The built-in priors, and the options that each takes.
_PRIORS = {
    "paper": ("concentration", *_DECLARED),
    "sparse": _DECLARED,
    "jeffreys": _DECLARED,
    "hierarchical": _DECLARED[:2],
}
_FILE_OPTIONS = ("columns", "ignore", "terminal_states", "decimal", "encoding", "order", "wildcard")
_OBJECTIVE = ("horizon", "discount", "terminal_values")
_MDP_OPTIONS = (*_OBJECTIVE, "reward_std", "reward_range", "initial", "env_options", *_FILE_OPTIONS)
_READING = (
    "horizon",
    "discount",
    "initial",
    "reward_bounds",
    "reward_range",
    "ignore",
    "early_end",
    "autoreset",
    "decimal",
    "encoding",
)
EPISODIC_AGENTS = ("SharpPIPS", "PIPS", "PSRL", "UCBVI", "SSR", "Uniform")


def _together(*options: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def decorate(command: Any) -> Any:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


discount_options = _together(
    click.option("--discount", type=float, help="γ. Without --horizon, policies are stationary."),
    click.option(
        "--terminal-value", "terminal_values", multiple=True, metavar="STATE=VALUE", help="Paid after the last step."
    ),
)
mdp_options = _together(
    click.option("--horizon", type=int, help="Steps in an episode."),
    discount_options,
    click.option("--reward-std", type=float, help="Gaussian noise added to the rewards."),
    click.option("--reward-range", type=(float, float), metavar="LOW HIGH", help="The prior's range of mean rewards."),
    click.option("--initial", metavar="STATE", help="The start state."),
    click.option("--env-option", "env_options", multiple=True, metavar="NAME=VALUE", help="For gymnasium.make."),
    click.option("--column", "columns", multiple=True, metavar="ROLE=NAME", help="A file's name for a column."),
    click.option("--ignore", multiple=True, metavar="NAME", help="A column of a file to leave out."),
    click.option("--terminal-state", "terminal_states", multiple=True, metavar="STATE", help="Episodes end here."),
    click.option("--wildcard", metavar="TEXT", help="A table's mark for every state or action, or '' for none."),
    click.option("--decimal", type=click.Choice([".", ","]), help="A file's decimal mark."),
    click.option("--encoding", help="A file's text encoding.  [default: UTF-8]"),
    click.option("--order", type=click.Choice(["state-first", "action-first"]), help="The axes of an .npz file."),
)
_PRIOR_HELP = f"{', '.join(_PRIORS)}, or a .py file to run."
_prior_settings = _together(
    click.option("--likelihood", default="gaussian", type=click.Choice(["gaussian", "unknown_variance", "bernoulli"])),
    click.option("--concentration", type=float, help="The paper's prior's Dirichlet parameter.  [default: 1]"),
    click.option("--declared-support", is_flag=True, help="The prior knows which transitions are impossible."),
    click.option("--shared-stages", is_flag=True, help="The prior has one set of parameters for all stages."),
    click.option("--known-rewards", is_flag=True, help="The prior knows the rewards."),
)
prior_options = _together(click.option("--prior", help=f"{_PRIOR_HELP}  [default: paper]"), _prior_settings)
_SEVERAL = "Repeat it to score the same runs under each. The agents play under the first.  [default: paper]"
priors_options = _together(click.option("--prior", multiple=True, help=f"{_PRIOR_HELP} {_SEVERAL}"), _prior_settings)


def column_mapping(pairs: Sequence[str]) -> dict[str, str]:
    if not all("=" in pair for pair in pairs):
        raise ValueError("--column takes ROLE=NAME, such as next_state=target.")
    return dict(pair.split("=", 1) for pair in pairs)


def terminal_values(pairs: Sequence[str]) -> dict[str, float] | None:
    try:
        return {state: float(value) for state, value in (pair.rsplit("=", 1) for pair in pairs)} or None
    except ValueError:
        raise ValueError("--terminal-value takes STATE=VALUE, such as broken=-50.") from None


def require_end(given: dict[str, Any], source: str) -> None:
    if "horizon" not in given and "discount" not in given:
        raise ValueError(f"{source} needs --horizon, the number of steps in an episode, or --discount.")


def reading_keywords(options: dict[str, Any]) -> dict[str, Any]:
    """The keywords of `read_episodes` that a command's options describe."""
    if not all(re.match(r"\w+=", pair) for pair in options["wide"]):
        raise ValueError("--wide takes ROLE=NAME,NAME, such as action=first,second.")
    columns: dict[str, Any] = column_mapping(options["columns"])
    if not options["wide"]:
        columns |= {role: _names(columns[role]) for role in ("state", "next_state") if role in columns}
    for role, names in column_mapping(options["wide"]).items():
        columns[role] = [(_names(name) if role == "state" else name) or None for name in names.split(",")]
    if options["wide"] and not isinstance(columns.get("action"), list):
        raise ValueError("--wide needs the action's columns too, such as --wide action=first,second.")
    return {name: options[name] for name in _READING if options[name] is not None} | {
        "columns": columns,
        "terminal_values": terminal_values(options["terminal_values"]),
        "missing": options["missing"] or None,
        "bins": dict(map(_bins, options["bins"])),
        "available": _available(options["available"]),
    }


def _names(text: str) -> str | tuple[str, ...]:
    """Names joined with +. One such as CD4+ stays whole."""
    names = tuple(text.split("+"))
    return names if len(names) > 1 and all(names) else text


def _bins(option: str) -> tuple[str | tuple[str, ...], int | list[float]]:
    names, _, cuts = option.rpartition("=")
    with suppress(ValueError):
        if names:
            return _names(names), int(cuts) if cuts.isdigit() else list(map(float, cuts.removesuffix(",").split(",")))
    raise ValueError(f"--bins takes cut points, as in age=40,65, or a number of bins, as in age=4, not {option!r}.")


def _available(options: Sequence[str]) -> str | dict[str, list[str]] | None:
    if len(options) == 1 and (options[0] == "logged" or Path(options[0]).is_file()):
        return options[0]
    offers: dict[str, list[str]] = {}
    for option in options:
        state, equals, actions = option.partition("=")
        if not equals:
            raise ValueError(f"--available takes STATE=ACTION,ACTION, or else one file or 'logged', not {option!r}.")
        offers.setdefault(state, []).extend(filter(None, actions.split(",")))
    return offers or None


def load_mdp(source: str, options: dict[str, Any]) -> "bp.MDP":
    """The MDP that SOURCE and the `mdp_options` describe."""
    given = {name: options[name] for name in _MDP_OPTIONS if options[name] not in (None, ())}
    if "columns" in given:
        given["columns"] = column_mapping(given["columns"])
    if "terminal_values" in given:
        given["terminal_values"] = terminal_values(given["terminal_values"])
    built_in = {name.replace("_", ""): name for name in _BUILT_INS}.get(re.sub("[-_]", "", source.lower()))
    if built_in:
        fixed = ("env_options", "initial", "reward_range", "terminal_values", *["horizon"] * (built_in == "moca"))
        refuse_options(given, source, *_FILE_OPTIONS, *fixed)
        return getattr(bp.environments, built_in)(**given)
    if Path(source).is_file():
        refuse_options(given, source, "env_options")
        return bp.read_mdp(source, **given)
    if not re.search(r"-v\d+$", source):
        raise ValueError(
            f"{source!r} is not a file, a Gymnasium id such as FrozenLake-v1, or one of {', '.join(_BUILT_INS)}."
        )
    refuse_options(given, source, *_FILE_OPTIONS)
    require_end(given, source)
    return bp.from_gymnasium(_environment(source, given.pop("env_options", ())), **given)


def _environment(source: str, options: Sequence[str]) -> Any:
    if not options:
        return source
    from bayes_pips.io.gymnasium import make_environment

    if not all("=" in pair for pair in options):
        raise ValueError("--env-option takes NAME=VALUE, such as is_rainy=True.")
    return make_environment(source, **{name: _value(text) for name, text in (pair.split("=", 1) for pair in options)})


def _value(text: str) -> Any:
    """A number, a truth value or a list as Python writes it, or else the text."""
    with suppress(ValueError, SyntaxError):
        return ast.literal_eval(text.capitalize() if text.lower() in ("true", "false") else text)
    return text


def refuse_options(given: dict[str, Any], source: str, *names: str) -> None:
    for option in click.get_current_context().command.params:
        if option.name in names and option.name in given:
            raise ValueError(f"{option.opts[0]} does not apply to {source}.")


def load_prior(mdp: "bp.MDP", options: dict[str, Any]) -> Any:
    return load_priors(mdp, [options["prior"] or "paper"], options).popitem()[1]


def load_priors(mdp: "bp.MDP", names: Sequence[str], options: dict[str, Any]) -> dict[str, Any]:
    """Each takes those of the options that apply to it. A file's goes by its stem, if that is clear."""
    given = {key: options[key] for key in _PRIORS["paper"] if options[key] is not None and options[key] is not False}
    unused = [key for key in given if all(key not in _PRIORS.get(name, ()) for name in names)]
    refuse_options(given, " or ".join(f"--prior {name}" for name in names), *unused)
    from_mdp, stems = (
        {"declared_support": "support", "known_rewards": "known_rewards"},
        [Path(name).stem for name in names],
    )

    def load(name: str) -> Any:
        if name not in _PRIORS:
            return bp.read_prior(name)
        keys = [key for key in given if key in _PRIORS[name]]
        return getattr(bp.priors, name)(
            **{from_mdp.get(key, key): mdp if key in from_mdp else given[key] for key in keys}
        )

    return {stem if stems.count(stem) == 1 else name: load(name) for name, stem in zip(names, stems, strict=True)}


def flat_prior_excess(mdp: "bp.MDP", options: dict[str, Any]) -> Any:
    """How much too much the default prior has to learn, unless the options say what the transitions' prior is."""
    from bayes_pips.experiments.flat_prior import Excess

    chosen = any(options[key] for key in ("prior", "concentration", "declared_support", "shared_stages"))
    return None if chosen else Excess.of(mdp)


def prior_flags(excess: Any) -> str:
    return "--declared-support" + " --shared-stages" * excess.stationary


def agent_names(given: Sequence[str], offered: Sequence[str]) -> list[str]:
    """The names in repeated or comma-separated options, spelled as in `offered`."""
    known = {name.lower(): name for name in offered}
    names = [name.strip().lower() for group in given for name in group.split(",")]
    if unknown := [name for name in names if name not in known]:
        raise ValueError(f"There is no agent {unknown[0]!r}. Choose from {', '.join(offered)}.")
    return [known[name] for name in dict.fromkeys(names)]
