"""Publishing a run on the Hugging Face Hub."""

import logging
import os
import re
import tempfile
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

from trouper import bundles
from trouper.errors import JobError, dotted
from trouper.secrecy import Secrets
from trouper.spec import reach, syntax
from trouper.spec.data_paths import without_folders
from trouper.spec.draft import Draft, job_text
from trouper.spec.job import Job
from trouper.storage import hub
from trouper.storage.checkpoints import Checkpoint
from trouper.storage.run_folder import RunFolder
from trouper.telemetry.display import format_return
from trouper.training.counters import Counters
from trouper.training.saved_runs import RunLike, SavedRun, is_on_the_hub, with_jobs
from trouper.training.summary import Result, write_summary
from trouper.variables import reference

log = logging.getLogger(__name__)


def push(run: RunLike, repo: str, checkpoint: str | None, private: bool, code: Path | None) -> hub.Address:
    """Sends one checkpoint without its replay, the job, the rows up to there, a model card and any `code`."""
    address, source = hub.Address.parse(repo), SavedRun.open(run, trust_code=not is_on_the_hub(run))
    saved = source.policy(checkpoint)
    best = saved.best_step if saved.best_step == saved.env_steps else None
    secrets = source.draft(saved).secrets()
    saved = replace(with_jobs(saved, _public), best_step=best, run_folder=None)
    job, state = source.draft(saved).job(), source.folder.checkpoints.whole(saved.env_steps, with_replay=False).state
    if "replay" in state["learner"]:  # one on the learner's device
        state["learner"]["replay"] = None
    state.pop("replay", None)
    state["tally"]["inexact"] = [secrets.hidden(reason) for reason in state["tally"]["inexact"]]
    if provenance := state["tally"].get("provenance"):
        provenance["data"] = {_last_part(name): digest for name, digest in provenance["data"].items()}
    if not code and (needed := [name for _, name in reach.imports(job)]):
        log.warning(f"others will need {', '.join(needed)}; --code DIR sends your modules along")
    with tempfile.TemporaryDirectory(prefix="trouper-") as scratch:
        (folder := RunFolder(scratch)).copy_from(source.folder, Checkpoint(saved, state))
        status = source.folder.summary().get("status") if checkpoint in (None, "final") else None
        result = write_summary(folder, job, Counters(**state["tally"]), saved, status or "interrupted")
        if code:
            bundles.unpack(bundles.pack(code), folder.path / hub.CODE)
        score = next((row.get("eval_return") for row in folder.rows()[-1:]), None)
        (folder.path / "README.md").write_text(_card(address, job, saved.job, result, score), "utf-8")
        _refuse_secrets(folder.path, secrets)
        return hub.upload(folder.path, address, private, f"Push the checkpoint of step {saved.env_steps:,}")


def _public(text: str) -> str:
    """A job without this machine's folders, and with a variable's name in place of each credential."""
    given = Draft.from_text(text, "the checkpoint's job")
    job = without_folders(given.without_secrets().job())
    if replaced := dict(set(reach.variables(job)) - set(reach.variables(given.job()))):
        names = ", ".join(f"{dotted(key)} names {reference(name)}" for key, name in sorted(replaced.items(), key=str))
        log.warning(f"credentials are not published; in their place, {names}")
    draft = Draft.from_text(job_text(job), "the checkpoint's job")
    places = {(*key, "run"): origin.run for key, origin in reach.origins(job)}
    places |= {key: name for key, name in reach.datasets(job) if key != ("dataset",)}
    for key, place in places.items():
        draft.set(key, _last_part(place))
    if job.dataset:
        draft.set(("dataset", "names"), [_last_part(name) for name in job.dataset.names])
    return draft.override({"module_paths": [], "tracking.wandb": False}).text()


def _refuse_secrets(folder: Path, secrets: Secrets) -> None:
    """The user's code, or an env's saved state, may hold one too."""
    for path in filter(Path.is_file, folder.rglob("*")):
        if origin := secrets.origin_of_one_in(path.read_bytes()):
            raise JobError(
                f"{path.relative_to(folder)} holds the value of {origin}, so nothing was pushed. If that is a "
                "secret, keep it out of your code and of what the env changes; if it is none, unset it"
            )


def _last_part(place: str) -> str:
    return os.path.basename(place) if os.path.isabs(place) else place


def _card(address: hub.Address, job: Job, text: str, result: Result, evaluation: float | None) -> str:
    algorithm, env = job.algorithm.name, job.env.name
    returns = {"Training return, last 100 episodes": result.mean_return, "Evaluation return": evaluation}
    figures = {name: score for name, score in returns.items() if score is not None}
    measured = {
        "task": {"type": "reinforcement-learning", "name": "reinforcement-learning"},
        "dataset": {"type": _tag(env), "name": env},
        "metrics": [{"type": "mean_reward", "name": name, "value": round(x, 3)} for name, x in figures.items()],
    }
    header = {
        "library_name": "trouper",
        "pipeline_tag": "reinforcement-learning",
        "tags": ["reinforcement-learning", "deep-reinforcement-learning", _tag(algorithm), _tag(env)],
        **({"model-index": [{"name": address.repo.partition("/")[2], "results": [measured]}]} if figures else {}),
    }
    rows = {name: format_return(score) for name, score in figures.items()}
    rows |= {"Steps": f"{result.env_steps:,}", "Seed": str(job.seed), "Weights' SHA-256": f"`{result.weights_sha256}`"}
    trust = bool(reach.needing_trust(job))
    fence = "`" * (1 + max(2, *map(len, re.findall("`*", text))))
    lines = [
        *("---", syntax.dump(header) + "---", "", f"# {_as_text(algorithm)} on {_as_text(env)}", ""),
        f"A policy trained with Trouper {version('trouper')}.",
        *("", "| Figure | Value |", "|---|---|", *(f"| {name} | {value} |" for name, value in rows.items())),
        *("", "## Use", "", "```sh", f"trouper eval {address}" + " --trust-code" * trust, "```", ""),
        *("```python", "import trouper", ""),
        f'policy = trouper.load_policy("{address}"{", trust_code=True" * bool(job.network.own_modules)})',
        *("```", ""),
        *["Its job names code, files or variables of its own. Read the job, and any `code/`, before you trust it.\n"]
        * trust,
        *("## Job", "", f"{fence}yaml", text + fence, ""),
    ]
    return "\n".join(lines)


def _tag(name: str) -> str:
    return re.sub(r"[^\w.-]+", "-", name, flags=re.ASCII)[:90]


def _as_text(name: str) -> str:
    """Nothing in it is taken as Markdown or HTML."""
    return re.sub(r"[^\w :./,=-]|_", lambda found: f"&#{ord(found[0])};", name)
