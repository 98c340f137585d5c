"""The queries of the committed dashboards."""

import json

from rig import ROOT

MONITORING = ROOT / "deploy/monitoring"


def queries(name):
    """By their panel's title and their letter. That of the job menu is under None."""
    page = json.loads((MONITORING / f"dashboards/{name}.json").read_text())
    found = {(p["title"], t["refId"]): t["expr"] for p in page["panels"] for t in p.get("targets", ())}
    for menu in page.get("templating", {}).get("list", ()):
        found[None] = menu["query"].removeprefix("label_values(").removesuffix(", job_id)") + '{job_id="$job"}'
    return found


def every_query():
    return {
        (file.stem, key): text for file in MONITORING.glob("dashboards/*") for key, text in queries(file.stem).items()
    }
