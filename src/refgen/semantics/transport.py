"""Exact optimal transport between bags of words, for a whole batch at once.

It is successive shortest paths on whole numbers: each round finds, by Bellman-Ford, the cheapest way to move more
mass, which may undo earlier moves. Costs are rounded to a millionth of a problem's largest, so a plan is optimal to
that. Problems lie along the last axis, where the many small operations vectorise.
"""

import torch
from torch import Tensor

_GRID = 2**20
_FAR = 2**29


def optimal_matching(costs: Tensor, mask: Tensor) -> Tensor:
    """`[problems, n]`: each row's column in the cheapest one-to-one matching of the places where `mask` holds.

    That is the optimal plan between two bags of equal size. It takes n rounds, and reads no value back.
    """
    whole = _whole(costs)
    flow, supply, demand = torch.zeros_like(whole), mask.T.int().contiguous(), mask.T.int().contiguous()
    for done in range(mask.shape[1]):
        flow, supply, demand = _augment(whole, flow, supply, demand, done + 1)
    return flow.argmax(1).T


def optimal_plan(costs: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """`[problems, m, n]`: the mass that moves between equal shares on `left` and on `right`. Zeros if one is empty.

    The number of rounds depends on the costs, so each reads back which problems are unfinished.
    """
    whole, rows, columns = _whole(costs), left.sum(1), right.sum(1)
    plan, longest = torch.zeros_like(whole), torch.minimum(rows, columns)
    flow, supply, demand = plan, (left.T * columns).int().contiguous(), (right.T * rows).int().contiguous()
    problems, rounds = torch.arange(len(costs), device=costs.device), 0
    while len(going := supply.any(0).nonzero()[:, 0]):
        problems, whole, flow, supply, demand = (part[..., going] for part in (problems, whole, flow, supply, demand))
        rounds += 1
        flow, supply, demand = _augment(whole, flow, supply, demand, min(rounds, int(longest[problems].max())))
        plan[..., problems] = flow
    return plan.permute(2, 0, 1).to(costs.dtype) / (rows * columns).clamp(min=1)[:, None, None]


def _whole(costs: Tensor) -> Tensor:
    costs = costs.detach().nan_to_num(0, 0, 0)
    scale = _GRID / costs.amax((1, 2), keepdim=True).clamp(min=1e-12)
    return (costs * scale).round().int().permute(1, 2, 0).contiguous()


def _augment(costs: Tensor, flow: Tensor, supply: Tensor, demand: Tensor, depth: int) -> tuple[Tensor, Tensor, Tensor]:
    """Move all that fits along the cheapest path from a supply to a demand. It visits up to `depth` rows."""
    rows, columns = (torch.arange(size, device=costs.device)[:, None] for size in costs.shape[:2])
    to_row, to_column = torch.full_like(supply, _FAR).masked_fill(supply > 0, 0), torch.full_like(demand, _FAR)
    before_row, before_column = torch.zeros_like(supply, dtype=torch.long), torch.zeros_like(demand, dtype=torch.long)
    backwards = (-costs).masked_fill(flow == 0, _FAR)
    # Only a strictly shorter way replaces a predecessor, or repeated words would make them run in a circle.
    for step in range(depth):
        if step:
            length, column = (to_column[None] + backwards).min(1)
            before_row, to_row = column.where(length < to_row, before_row), to_row.minimum(length)
        length, row = (to_row[:, None] + costs).min(0)
        before_column, to_column = row.where(length < to_column, before_column), to_column.minimum(length)

    column = to_column.masked_fill(demand == 0, 2 * _FAR).argmin(0, keepdim=True)
    end, start, going = columns == column, torch.zeros_like(column), supply.any(0, keepdim=True)
    change = torch.zeros_like(flow).flatten(0, 1)
    for _ in range(depth):
        row = before_column.gather(0, column)
        change.scatter_add_(0, row * len(columns) + column, going.int())
        start, going = row.where(going, start), going & (supply.gather(0, row) == 0)
        column = before_row.gather(0, row)
        change.scatter_add_(0, row * len(columns) + column, -going.int())
    change = change.view_as(flow)
    amount = torch.minimum(supply.gather(0, start)[0], (demand * end).amax(0))
    amount = amount.minimum(flow.masked_fill(change >= 0, _FAR).amin((0, 1)))
    return flow + amount * change, supply - amount * (rows == start), demand - amount * end
