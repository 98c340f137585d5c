"""Bundled jobs. Each file's first line is a comment that describes it."""

from pathlib import Path


def recipes() -> dict[str, Path]:
    return {path.stem: path for path in sorted(Path(__file__).parent.glob("*.yaml"))}


def description(recipe: Path) -> str:
    return recipe.read_text(encoding="utf-8").splitlines()[0].lstrip("# ")
