"""The encoder of `league-connect-four`."""

from itertools import product

import torch
from torch import Tensor, nn

_ROWS, _COLUMNS, _IN_A_LINE = 6, 7, 4


def _lines() -> Tensor:
    """[lines, cells]: which cells make up each line of four."""
    lines = []
    for row, column, (up, across) in product(range(_ROWS), range(_COLUMNS), ((0, 1), (1, 0), (1, 1), (1, -1))):
        cells = [(row + i * up, column + i * across) for i in range(_IN_A_LINE)]
        if all(0 <= r < _ROWS and 0 <= c < _COLUMNS for r, c in cells):
            lines.append([float(cell in cells) for cell in product(range(_ROWS), range(_COLUMNS))])
    return torch.tensor(lines)


class OpenLines(nn.Module):
    """Shows OpenSpiel's board from the mover's side, with the lines that each player can still complete.

    For the next two cells of each column, it counts the open lines through them that hold one, two and three of a
    player's pieces. It also marks every cell that would win. It has no weights, and it searches nothing.
    """

    lines: Tensor
    counts: Tensor

    def __init__(self, shapes: dict[str, tuple[int, ...]]) -> None:
        super().__init__()
        if shapes != {"obs": (3 * _ROWS * _COLUMNS,)}:
            raise ValueError("it reads only OpenSpiel's connect_four at its usual size; set network.encoder=flat")
        self.register_buffer("lines", _lines())
        self.register_buffer("counts", torch.arange(1.0, _IN_A_LINE).unsqueeze(1))

    def forward(self, inputs: dict[str, Tensor]) -> Tensor:
        # A piece is above zero whether or not observations are standardised.
        pieces = (inputs["obs"].unflatten(1, (3, -1))[:, :2] > 0).float()
        first_moves = pieces[:, :1].sum(2, keepdim=True) == pieces[:, 1:].sum(2, keepdim=True)
        pieces, empty = torch.where(first_moves, pieces, pieces.flip(1)), 1 - pieces.sum(1, keepdim=True)
        held = (pieces @ self.lines.T).unsqueeze(2)
        still_open = ((held == self.counts) & (held.flip(1) == 0)).float().flatten(1, 2)
        through = (still_open @ self.lines * empty).unflatten(2, (_ROWS, _COLUMNS))
        turn_in_column = empty.unflatten(2, (_ROWS, _COLUMNS)).cumsum(2)
        upcoming = [(through * (turn_in_column == turn)).sum(2) for turn in (1, 2)]
        winning = through[:, 2::3].clamp(max=1)
        return torch.cat([part.flatten(1) for part in (*upcoming, winning, pieces, first_moves.float())], 1)
