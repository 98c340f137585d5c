"""A league's standings, and what best responses gain against it, as text."""

from typing import Any

_MOST_COLUMNS = 12


def as_text(table: dict[str, Any]) -> str:
    """A row for each player. The columns of win rates are for the first few and the newest; JSON has them all."""
    players, width = table["players"], max(6, *(len(player["name"]) for player in table["players"]))
    shown = list(range(len(players)))
    shown = shown if len(shown) <= _MOST_COLUMNS else shown[:4] + shown[4 - _MOST_COLUMNS :]
    lines = [f"{'':>3}  {'player':<{width}}  {'rating':>12}  {'games':>10} | win rate against"]
    lines.append(f"{'':<{width + 31}} |" + "".join(f"{column:>5}" for column in shown))
    for index, (player, rates) in enumerate(zip(players, table["payoff"], strict=True)):
        rating = f"{player['rating']:.0f} +/-{player['rating_error']:4.0f}"
        cells = "".join(
            "    -" if column == index or rates[column] is None else f"{rates[column]:5.2f}" for column in shown
        )
        lines.append(f"{index:>3}  {player['name']:<{width}}  {rating:>12}  {player['games']:>10,} |{cells}")
    return "\n".join(lines)


def gain_as_text(found: dict[str, Any]) -> str:
    lines = [f"as {', '.join(side['agents'])}, a best response gains {side['gain']:.3g}" for side in found["sides"]]
    lines.append(
        f"exploitability is at least {found['gain']:.3g} +/- {found['error']:.2g}, after {found['env_steps']:,} steps "
        f"of training and {found['games']:,} games on each side"
    )
    return "\n".join(lines)
