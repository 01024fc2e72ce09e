"""`bayes-pips identify`."""

import sys
import warnings
from typing import Any

import click

import bayes_pips as bp
from bayes_pips.cli.inputs import (
    EPISODIC_AGENTS,
    agent_names,
    flat_prior_excess,
    load_mdp,
    load_prior,
    mdp_options,
    prior_flags,
    prior_options,
    refuse_options,
    require_end,
    terminal_values,
)
from bayes_pips.cli.outputs import (
    OUTPUT_FILE,
    beside_if_partial,
    check_outputs,
    folder_option,
    json_option,
    running_command,
    to_json,
)

_AGENTS = (*EPISODIC_AGENTS, "BPIUCBVI")
_RULES = {"posterior": "PosteriorStopping", "resampling": "ResamplingStopping", "proved": "ProvedStopping"}
_SHOWN_SEEDS, _SHOWN_STAGES, _SHOWN_STATES = 20, 20, 30


@click.command()
@click.argument("source")
@click.option("--delta", default=0.05, show_default=True, help="The chance of an error that you can accept.")
@click.option("--epsilon", default=0.0, show_default=True, help="The loss in value that still counts as correct.")
@click.option("--agent", default="SharpPIPS", show_default=True, help=f"One of {', '.join(_AGENTS)}.")
@click.option("--stopping", type=click.Choice(list(_RULES)), help="[default: the agent's own rule, or posterior]")
@click.option("--seeds", default=1, show_default=True)
@click.option("--max-episodes", default=1_000_000, show_default=True)
@click.option("--live", is_flag=True, help="Drive a Gymnasium id through reset and step, without its table P.")
@click.option(
    "--reward-bounds",
    type=(float, float),
    metavar="LOW HIGH",
    help="Bounds on every reward. --live needs these or --reward-std.",
)
@prior_options
@mdp_options
@click.option("--save", type=OUTPUT_FILE, help="Write the result to this NetCDF file.")
@folder_option
@json_option
def identify(source: str, **options: Any) -> None:
    """Explore until a policy can be certified, and say what is guaranteed.

    SOURCE is moca, river_swim or combination_lock, a CSV or .npz file, or a Gymnasium id.
    """
    with running_command():
        check_outputs(source, None, options["save"])
        name, *others = agent_names([options["agent"]], _AGENTS)
        if others:
            raise ValueError("--agent takes one agent.")
        if options["reward_bounds"] and not options["live"]:
            raise ValueError("--reward-bounds is for --live. An MDP holds its own rewards.")
        declared = _declared(source, options) if options["live"] else {}
        mdp: Any = source if options["live"] else load_mdp(source, options)
        if not options["live"] and (excess := flat_prior_excess(mdp, options)):
            warnings.warn(f"{excess} If you know the support, add {prior_flags(excess)}.", stacklevel=1)
        result = bp.identify(
            mdp,
            agent=getattr(bp.agents, name)(prior=load_prior(mdp, options), likelihood=options["likelihood"]),
            stopping=options["stopping"] and getattr(bp.agents, _RULES[options["stopping"]])(),
            progress=sys.stderr.isatty(),
            **{key: options[key] for key in ("delta", "epsilon", "seeds", "max_episodes", "folder")},
            **declared,
        )
        if options["save"]:
            bp.save(result, beside_if_partial(options["save"], result))
    click.echo(to_json(_summary(source, result)) if options["as_json"] else _report(result))
    if result.attrs.get("interrupted"):
        sys.exit(130)


def _declared(source: str, options: dict[str, Any]) -> dict[str, Any]:
    """What the options declare about a live environment."""
    given = {name: value for name, value in options.items() if value not in (None, ()) and value is not False}
    of_files = ("columns", "ignore", "decimal", "encoding", "order", "wildcard")
    refuse_options(given, "a live environment", *of_files, "declared_support", "known_rewards", "env_options")
    require_end(given, source)
    names = ("horizon", "discount", "reward_bounds", "reward_std", "reward_range", "initial", "terminal_states")
    return {name: given[name] for name in names if name in given} | {
        "terminal_values": terminal_values(options["terminal_values"])
    }


def _summary(source: str, result: Any) -> dict[str, Any]:
    names = [name for name, variable in result.items() if variable.dims[:1] == ("seed",)]
    return {
        "source": source,
        **{name: result[name].item() for name in ("delta", "epsilon")},
        **{f"{name}s": result[name].to_numpy().tolist() for name in ("state", "action")},
        "runs": [
            {name: result[name][index].to_numpy().tolist() for name in ("seed", *names)}
            for index in range(result.sizes["seed"])
        ],
    }


def _report(result: Any) -> str:
    import textwrap

    import pandas as pd

    first, lines = result.isel(seed=0), []
    if (seeds := result.sizes["seed"]) > 1:
        columns = [name for name in ("episodes", "stopped", "value", "correct") if name in result]
        lines += [
            result[columns].to_dataframe().reset_index().to_string(index=False, max_rows=_SHOWN_SEEDS),
            f"{result['stopped'].sum().item()} of {seeds} runs stopped. "
            f"The median run took {result['episodes'].median().item():,.0f} episodes.",
            "",
            f"Seed {first['seed'].item()}:",
        ]
    policy = pd.DataFrame(result["action"].to_numpy()[first["policy"].to_numpy().T], result["state"].to_numpy())
    policy = (
        policy.rename_axis(columns="stage") if "stage" in first["policy"].dims else policy.set_axis(["action"], axis=1)
    )
    table = policy.rename_axis(index="state").to_string(max_rows=_SHOWN_STATES, max_cols=_SHOWN_STAGES)
    return "\n".join([*lines, textwrap.fill(first["statement"].item(), 100), "", "The policy's actions:", table])
