"""The stopping rule that is proved for every δ."""

from bayes_pips.agents.stopping import Question, StoppingRule, Verdict
from bayes_pips.alternative.confidence import loss_bound
from bayes_pips.inference.model import Model


class ProvedStopping(StoppingRule):
    """Stops when the policy is right in every MDP within time-uniform confidence sets. It stops much later."""

    def require_feasible(self, model: Model, delta: float, max_episodes: int) -> None:
        model.problem.objective.require_plain_sum(type(self).__name__, "Use the default rule, PosteriorStopping.")
        if model.learns_noise and model.problem.reward_std is None:
            raise ValueError("The proved rule needs a known bound on the rewards' noise. Give reward_std.")

    def check(self, question: Question) -> Verdict:
        _, event, *_ = question.prepared()
        bound = float(loss_bound(question.conjugate, event, question.reward_std, question.delta))
        what = "the policy loses at most" if question.epsilon else "another action leads the policy's by at most"
        return Verdict(bound <= float(event.threshold), f"within the confidence sets, {what} {bound:.3g}")

    def basis(self) -> str:
        return "That is proved for every δ, if the rewards' noise is sub-Gaussian with the stated σ."
