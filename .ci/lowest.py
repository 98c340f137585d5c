"""Prints a pip constraint for each dependency, which holds it at the lowest version that pyproject.toml allows."""

import re
import tomllib
from pathlib import Path

project = tomllib.loads(Path("pyproject.toml").read_text("utf-8"))["project"]
extras = [requirement for group in project["optional-dependencies"].values() for requirement in group]
for requirement in dict.fromkeys(project["dependencies"] + extras):
    if bound := re.match(r"([\w-]+)(?:\[.*])?>=([\d.]+)", requirement):
        print(f"{bound[1]}=={bound[2]}")
