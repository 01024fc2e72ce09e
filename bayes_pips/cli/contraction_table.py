"""What `bayes-pips contraction` prints."""

import math
from typing import Any

import bayes_pips as bp

# The optimal rate under each prior, if there is one.
Bounds = dict[str, "bp.LowerBound | None"]


def summary_of(source: str, mdp: "bp.MDP", curve: Any, bounds: Bounds) -> dict[str, Any]:
    """`gamma` is that of the first prior."""
    medians = curve[["log_prob", "stderr", "rate"]].median("seed").assign(reliable=curve["reliable"].sum("seed"))
    medians["log_prob_right"] = curve["log_prob_right"].median("seed", skipna=False)
    rates = {
        name: {"gamma": bound and bound.gamma, "gamma_bracket": bound and list(bound.bracket)}
        for name, bound in bounds.items()
    }
    slopes = bp.contraction_slope(curve).drop_dims("seed") if curve.sizes["episode"] > 1 else None
    return {
        "source": source,
        "states": mdp.states,
        "actions": mdp.actions,
        "horizon": mdp.horizon,
        "discount": mdp.discount,
        "costs": mdp.objective.costs,
        "optimal_value": bp.solve(mdp).value,
        "reward_range": list(mdp.objective.signed_range(mdp.reward_range)),
        "likelihood_std": mdp.likelihood_std,
        "epsilon": float(curve["epsilon"]),
        "ties": int(curve["ties"].max()),
        "seeds": curve.sizes["seed"],
        **next(iter(rates.values())),
        "priors": rates,
        "curves": _records(medians),
        "slopes": [] if slopes is None else _records(slopes),
    }


def _records(results: Any) -> list[dict[str, Any]]:
    return results.to_dataframe().reset_index().to_dict("records")


def table(summary: dict[str, Any], mdp: "bp.MDP") -> str:
    task, best = mdp.objective.in_words(mdp.horizon), "least cost" if mdp.objective.costs else "V*"
    lines = [
        "{source}: {states} states, {actions} actions, {task}, {best} = {optimal_value:.6g}, "
        "σ = {likelihood_std:.3g}, ε = {epsilon:g}".format(**summary, task=task, best=best),
        f"Prior: {summary['prior']}",
    ]
    if summary["ties"]:
        lines.append("Any of the tied optimal actions counts as right.")
    for name, rate in summary["priors"].items():
        lines += ["", f"Under {name}:"] * (len(summary["priors"]) > 1)
        if rate["gamma"]:
            lines.append(
                "Optimal rate Γ = {:.4g} (between {:.4g} and {:.4g})".format(rate["gamma"], *rate["gamma_bracket"])
            )
        curves, slopes = (
            [row for row in summary[key] if row.get("prior", name) == name] for key in ("curves", "slopes")
        )
        lines += [*_curves(curves, rate["gamma"], summary["seeds"]), *_slopes(slopes)]
    written = f"Wrote {summary['plot']}" if summary["plot"] else "No plot: the error probability is exactly 0."
    return "\n".join([*lines, "", written])


def _curves(rows: list[dict[str, Any]], gamma: float | None, seeds: int) -> list[str]:
    lines = [
        f"Medians over {seeds} seeds:",
        "",
        f"{'agent':<10}{'episodes':>10}{'log Pr':>10}{'s.e.':>7}{'rate':>11}{'rate/Γ':>8}{'reliable':>10}",
    ]
    shown = sorted({row["episode"] for row in rows})[::-2][:3]
    for row in rows:
        if row["episode"] in shown:
            share = f"{row['rate'] / gamma:.2f}" if gamma and math.isfinite(gamma) else "-"
            lines.append(
                "{agent:<10}{episode:>10,}{log_prob:>10.2f}{stderr:>7.2f}{rate:>11.3g}".format(**row)
                + f"{share:>8}{row['reliable']:>{9 - len(str(seeds))}}/{seeds}"
                + f"  log Pr(right) = {row['log_prob_right']:.1f}" * (row["log_prob_right"] < -3)
            )
    return lines


def _slopes(rows: list[dict[str, Any]]) -> list[str]:
    lines = [
        "  {agent:<10}{slope:>10.3g}  ({low:.3g} to {high:.3g})".format(**row)
        + "  not reliable" * (not row["reliable"])
        for row in rows
        if math.isfinite(row["low"])
    ]
    return ["", "Late slope of −log Pr, with a 90% interval over the seeds:", *lines] if lines else []
