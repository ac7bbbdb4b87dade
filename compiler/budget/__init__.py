"""Meeting a memory budget: first with the least recompute, then spending what is left."""

from shardwright.compiler.budget.advice import Reconsider, over_budget
from shardwright.compiler.budget.gathering import keep_gathered
from shardwright.compiler.budget.recompute import with_recompute
from shardwright.compiler.budget.trials import Trials
from shardwright.ir.strategy import Strategy

__all__ = ["Reconsider", "Trials", "settle_memory"]


def settle_memory(trials: Trials, asked: Strategy, reconsider: Reconsider | None) -> Strategy:
    """Decide what `asked` leaves open. Raises a `UserError` if that cannot meet its budgets."""
    strategy = with_recompute(trials, asked)
    if asked.budget is None and asked.host_budget is None:
        return strategy
    if not trials.fits(strategy):
        raise over_budget(trials, strategy, reconsider)
    may_spend = asked.budget is not None and not asked.budget_is_implied
    return keep_gathered(trials, strategy) if may_spend else strategy
