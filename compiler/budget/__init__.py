"""Meeting a memory budget: first with the least recompute, then spending what is left."""

from shardwright.compiler.budget.advice import over_budget
from shardwright.compiler.budget.gathering import keep_gathered
from shardwright.compiler.budget.recompute import least_recompute, with_loss_chunk
from shardwright.compiler.budget.trials import Trials
from shardwright.ir.strategy import Strategy

__all__ = ["Trials", "settle_memory"]


def settle_memory(trials: Trials, asked: Strategy) -> Strategy:
    """Decide what `asked` leaves open. Raises a `UserError` if that cannot meet its budgets."""
    strategy = with_loss_chunk(trials.graph, asked)
    if asked.budget is None and asked.host_budget is None:
        return strategy
    if asked.auto_recompute:
        strategy = least_recompute(trials, strategy, may_chunk=asked.loss_chunk is None)
    if not trials.fits(strategy):
        raise over_budget(trials, asked, strategy)
    return strategy if asked.budget is None else keep_gathered(trials, strategy)
