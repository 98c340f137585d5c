"""Examining a plan's envs while its workers start, and applying what is found to the plan."""

import inspect
import logging
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace

from trouper.digests import digest_of
from trouper.envs.dependencies import SET_WORDS, Dependencies, find_dependencies
from trouper.envs.examination import Examination, Verdict
from trouper.envs.source import EnvSource
from trouper.envs.watchdog import SECONDS_TO_BUILD
from trouper.errors import JobError, Key, dotted
from trouper.objects import is_placeholder, label_of
from trouper.spaces import Mismatch
from trouper.spec import reach
from trouper.spec.data_paths import data_paths
from trouper.spec.job import Job
from trouper.spec.job_code import code_of
from trouper.training.plan import Plan
from trouper.training.provenance import Inputs
from trouper.training.sources import Tried, with_findings

log = logging.getLogger(__name__)

_LEARNING: list[Key] = [("algorithm",), ("network",), ("policies",)]
_ENGINES = {
    **dict.fromkeys(("jax", "brax", "mujoco_playground"), "XLA or Warp"),
    **dict.fromkeys(("warp", "mujoco_warp", "mjlab", "newton", "isaaclab", "isaaclab_tasks"), "Warp"),
}


def start_examining(plan: Plan, exits: ExitStack) -> Callable[[Plan], Plan]:
    """Gives the function that waits for the result and applies it to a plan. `exits` ends any process left."""
    job, started = plan.job, []
    for tried in plan.sources.tried:
        code = _code_of(tried.source)
        _add_objects(code, job, [tried.key])
        tried.source.libraries = code.libraries
        examination = Examination(tried.source, tried.findings, code, job.rollout.timeout_s + SECONDS_TO_BUILD)
        exits.callback(examination.close)
        started.append((tried, code, examination))

    def finish(plan: Plan) -> Plan:
        inputs, inexact = Inputs(job.module_paths), list(plan.inexact)
        learning = find_dependencies(name for key, name in reach.callables(job) if key[:1] in _LEARNING)
        _add_objects(learning, job, _LEARNING)
        inputs.add_code(learning)
        if plan.teacher:
            inputs.provenance.data["the teacher's run"] = plan.teacher.weights.sha256()
        for tried, code, examination in started:
            try:
                verdict = examination.finish()
            except Mismatch as error:
                raise JobError(f"{tried.source.settings.name}: {error}", tried.key) from None
            flaws = _apply(tried, verdict) or _unrepeatable_kernels(tried.source, code)
            # Evaluation has no part in the weights, unless it ends the run.
            if tried.source in plan.sources.by_shard or job.stop.eval_return is not None:
                inexact += flaws
                inputs.add_code(code)
                inputs.add_data(data_paths(tried.source.settings), code, verdict)
                if verdict.repeats and not tried.source.builder.is_stock and not tried.source.on_gpu:
                    inputs.add_episodes(tried.source.settings.name, tried.findings.trace)
        return replace(plan, job=with_findings(plan.job, plan.sources), inputs=inputs, inexact=tuple(inexact))

    return finish


def examined(plan: Plan) -> Plan:
    with ExitStack() as exits:
        return start_examining(plan, exits)(plan)


def _code_of(source: EnvSource) -> Dependencies:
    settings = source.settings
    names = [wrapper.name for wrapper in settings.wrappers if ":" in wrapper.name and not is_placeholder(wrapper.name)]
    names += [settings.factory or settings.module] * bool(settings.module and settings.name[:9] != "__main__:")
    if not source.builder.is_stock:
        creator = inspect.unwrap(getattr(source.builder.creator, "func", source.builder.creator))
        names.append(f"{getattr(creator, '__module__', '')}:{getattr(creator, '__qualname__', '')}")
    return find_dependencies(names)


def _add_objects(code: Dependencies, job: Job, sections: list[Key]) -> None:
    """Adds what the caller gave under these keys."""
    objects = code_of(job, [str(section[0]) for section in sections]).objects
    for key, name in reach.from_caller(job):
        if not any(key[: len(section)] == section for section in sections):
            continue
        if name not in code.digests:
            digest = digest_of(objects[name])
            code.digests[dotted(key)] = digest.hash
            code.uses_sets |= bool(digest.words & SET_WORDS)
        elif key[:1] in _LEARNING:  # Its script's file has been read. An env's variables show in its episodes.
            code.digests[dotted(key)] = digest_of(objects[name], with_variables=False).hash


def _apply(tried: Tried, verdict: Verdict) -> list[str]:
    """Gives the reasons why a run on this env is not exact."""
    source, name, flaws = tried.source, label_of(tried.source.settings.name), []
    if not verdict.repeats:
        flaws.append(f"{name} gave different results for the same seeds and actions")
        advice = (
            "torch's global generator" if source.tensors else "a generator that reset(seed=) seeds, as self.np_random"
        )
        log.warning(f"{flaws[-1]}, so a run won't repeat. Draw only from {advice}.")
    if verdict.needs_isolation and not source.isolated:
        if source.settings.isolated is False or not verdict.can_be_isolated:
            why = "env.isolated is false" if verdict.can_be_isolated else "no other process can build it"
            flaws.append(f"the copies of {name} disturb each other, and {why}")
            log.warning(flaws[-1])
        else:
            source.isolated = True
            log.warning(f"copies of {name} in one process would disturb each other, so each gets a process of its own")
    return flaws


def _unrepeatable_kernels(source: EnvSource, code: Dependencies) -> list[str]:
    """A short trial can't show it, since their threads may add up contacts in the same order for many steps."""
    used = {source.settings.source, *(name.partition(".")[0] for name in code.libraries)}
    if not (source.tensors and source.on_gpu and (engines := {_ENGINES[name] for name in used & _ENGINES.keys()})):
        return []
    flaw = f"{label_of(source.settings.name)} runs on {min(engines)}, whose sums don't repeat on a GPU"
    log.warning(f"the run will not be reproducible: {flaw}")
    return [flaw]
