"""pydantic's complaints, reworded with the cause and the nearest valid name."""

import typing
from collections.abc import Iterable, Iterator
from typing import Any

from pydantic import BaseModel
from pydantic_core import ErrorDetails

from trouper.algorithms.configs import ALGORITHMS, KINDS
from trouper.errors import Key, dotted
from trouper.hints import nearest, suggest
from trouper.settings import Schedule
from trouper.spec.job import Job

# What other libraries call our keys. A misspelling of one of these finds its key too.
_KNOWN_AS = {
    "env": ("env_id", "env_name", "environment"),
    "algorithm": ("algo",),
    "steps": ("total_timesteps", "timesteps", "total_steps", "max_steps"),
    "lr": ("learning_rate", "anneal_lr", "lr_schedule"),
    "gamma": ("discount",),
    "epochs": ("n_epochs", "num_epochs", "update_epochs", "mini_epochs"),
    "minibatches": ("batch_size", "minibatch_size", "num_minibatches"),
    "gae_lambda": ("lambda", "lam"),
    "clip": ("clip_range", "clip_coef", "e_clip"),
    "entropy_weight": ("ent_coef", "entropy_coef"),
    "value_weight": ("vf_coef", "critic_coef"),
    "adaptive_kl": ("kl_threshold", "desired_kl"),
    "updates_per_step": ("gradient_steps", "train_freq", "train_frequency", "utd_ratio", "replay_ratio"),
    "warmup_steps": ("learning_starts", "start_steps", "init_random_frames", "num_warmup_steps"),
    "tau": ("polyak", "critic_tau"),
    "target_interval": ("target_update_interval", "target_network_frequency"),
    "critics": ("n_critics", "num_critics"),
    "temperature": ("alpha", "ent_coef", "autotune"),
    "policy_delay": ("policy_frequency",),
    "target_noise": ("policy_noise", "target_policy_noise"),
    "exploration_noise": ("action_noise",),
    "epsilon": ("exploration_fraction", "exploration_final_eps", "start_e", "end_e"),
    "distributional": ("c51", "n_atoms", "num_atoms"),
    "low": ("v_min",),
    "high": ("v_max",),
    "capacity": ("buffer_size", "replay_buffer_size"),
    "prioritized": ("per",),
    "critic_lr": ("q_lr", "critic_learning_rate"),
    "encoder": ("cnn", "torso", "features_extractor_class"),
    "memory": ("rnn", "lstm", "recurrent", "use_lstm"),
    "critic_only": ("privileged", "critic_keys", "asymmetric"),
    "init_from": ("warm_start", "pretrained", "load"),
    "hidden": ("net_arch", "layers", "units", "hidden_sizes", "hidden_layers"),
    "envs_per_shard": ("n_envs", "num_envs"),
    "length": ("n_steps", "num_steps", "horizon_length"),
    "learners": ("multi_gpu", "num_learners"),
    "precision": ("mixed_precision", "amp"),
    "graphs": ("cuda_graphs", "cudagraphs"),
    "bounds_weight": ("bounds_loss_coef",),
    "reward_scale": ("reward_shaper", "scale_value"),
    "observation_clip": ("clip_observations", "clip_obs"),
    "action_clip": ("clip_actions",),
    "actors": ("workers", "num_workers"),
}
_VARIANTS = {
    "ddpg": "it is td3 with critics: 1, policy_delay: 1 and target_noise: 0, as in the recipe ddpg-pendulum",
    "a2c": "it is ppo with one epoch and one minibatch, as in the recipe a2c-cartpole",
    "rainbow": "it is dqn with the settings of the recipe rainbow-cartpole",
    "rpo": "it is ppo with rpo_alpha: 0.5, as in the recipe rpo-pendulum",
    "redq": "it is sac with the settings of the recipe redq-pendulum",
    "droq": "it is sac with the settings of the recipe droq-pendulum",
    "r2d2": "it is dqn with network.memory, as in the recipe r2d2-cartpole",
    "qdagger": "it is dqn with a teacher",
    "dagger": "it is named distill",
    "rnd": "any algorithm takes it, as exploration: {rnd: true}",
    "her": "any off-policy algorithm takes it, as replay: {hindsight: true}",
    **dict.fromkeys(("qrdqn", "qr-dqn", "qr_dqn"), "it is dqn with quantiles: 50"),
    **dict.fromkeys(("td3+bc", "td3bc", "td3-bc"), "it is named td3_bc"),
    **dict.fromkeys(("decision_transformer", "decision-transformer"), "it is named dt"),
    "c51": "it is dqn with distributional: true",
    **dict.fromkeys(("apex", "ape-x"), "it is dqn with the settings of the recipe apex-cartpole"),
}
_LISTING = "The keys of"
_WORDING = {
    "model_type": "must be a section of keys and values",
    "model_attributes_type": "must be a name, or a section of keys and values",
    "union_tag_not_found": "must be a name, or a section of keys and values",
    "dict_type": "must be a section of keys and values",
    "tuple_type": "must be a list in square brackets",
    "string_type": "must be text",
    "bool_type": "must be true or false",
    "bool_parsing": "must be true or false",
    "too_short": "must not be empty",
    "too_long": "may have {max_length} items at most",
    "greater_than": "must be above {gt}",
    "greater_than_equal": "must be at least {ge}",
    "less_than": "must be below {lt}",
    "less_than_equal": "must be at most {le}",
    "literal_error": "must be {expected}",
    "value_error": "{error}",
}


def explain(error: ErrorDetails, data: dict[str, Any], own: type[BaseModel] | None = None) -> tuple[Key, str]:
    """Says where in the job `data` the error is, and what to tell the user. It may be from a user's `own` config."""
    key, kind, given = error["loc"], error["type"], error["input"]
    algorithm: type[BaseModel] = KINDS["ppo"]
    if own:
        algorithm, key = own, ("algorithm", *key)
    elif key[0] == "algorithm" and len(key) > 1:  # pydantic puts the algorithm's name in the path
        algorithm, key = KINDS[str(key[1])], (key[0], *key[2:])
    if kind in ("extra_forbidden", "invalid_key"):
        return key, _unknown_key(key, algorithm)
    if kind == "missing":
        example = ", as in `env: CartPole-v1`" if key == ("env",) else ""
        return key, f"{dotted(key)} is required{example}"
    if kind == "union_tag_invalid":
        name = "" if given["name"] is None else error["ctx"]["tag"]
        advice = f"; {_VARIANTS[name]}." if name in _VARIANTS else _offer(name, [*ALGORITHMS, "auto"])
        return (*key, "name"), f"unknown algorithm {name!r:.60}{advice} Valid: {', '.join(KINDS)}"
    if key[-1] in ("start", "end") and not isinstance(_lookup(data, key[:-1]), dict):
        key = key[:-1]  # a schedule that was given as a bare number
    cause = wording(error)
    if kind == "value_error" and isinstance(given, dict) and _section(key, algorithm):
        return key, f"{dotted(key)}: {cause}"
    hint = ""
    if kind == "literal_error" and isinstance(given, str):
        hint = _offer(given, error["ctx"]["expected"].split("'")[1::2])
    return key, f"{dotted(key)} {cause}, not {_show(given)}{hint}"


def wording(error: ErrorDetails) -> str:
    """What must be so of a value."""
    return _WORDING[error["type"]].format(**error.get("ctx", {})) if error["type"] in _WORDING else error["msg"]


def without_repeats(messages: Iterable[str]) -> Iterator[str]:
    """Each message once, and each section's keys only in the first that lists them."""
    listed = set[str]()
    for message in dict.fromkeys(messages):
        start, listing, keys = message.rpartition(f" {_LISTING} ")
        yield start if listing and keys in listed else message
        listed.add(keys)


def _unknown_key(key: Key, algorithm: type[BaseModel]) -> str:
    parent, name = key[:-1], str(key[-1])
    section = _section(parent, algorithm)
    valid = list(section.model_fields) if section else []
    name_of_config = next((name for name, model in KINDS.items() if model is algorithm), algorithm.__name__)
    owner = name_of_config if parent == ("algorithm",) else dotted(parent) or "a job"
    start, listing = f"unknown key {dotted(key)!r:.80}", f"{_LISTING} {owner} are: {', '.join(valid)}"
    if "\u00a0" in name:
        return f"{start}; replace its no-break spaces with ordinary ones"
    if "." in name.strip("."):
        return f"{start}; in a file, write `{name.split('.')[0]}:` and indent the rest under it. {listing}"
    if owner == "auto":
        return f"{start}; `auto` takes only gamma, so name the algorithm that you mean"
    if others := [other for other, model in ALGORITHMS.items() if name in model.model_fields and owner in KINDS]:
        start += f", which is a setting of {others[0]}"
    candidates = {
        spelling: dotted(place)
        for place in (*_places(Job, (), algorithm), *((*parent, sibling) for sibling in valid))
        for spelling in (str(place[-1]), *_KNOWN_AS.get(str(place[-1]), ()))
    }
    nearby = [spelling for spelling, place in candidates.items() if place in {dotted((*parent, v)) for v in valid}]
    if not (meant := nearest(name, nearby) or nearest(name, candidates)):
        return f"{start}. {listing}" if valid else start
    mistaken = meant.endswith("batch_size") and candidates[meant] == "algorithm.minibatches"
    caveat = " It is their number, not their size." if mistaken else ""
    return f"{start}; did you mean {candidates[meant]}?{caveat} {listing}"


def _offer(given: str, valid: Iterable[str]) -> str:
    return suggest(given, valid) or "."


def _show(value: Any) -> str:
    if value is None:
        return "empty"
    return str(value).lower() if isinstance(value, bool) else f"{value!r:.60}"


def _lookup(data: Any, key: Key) -> Any:
    for part in key:
        data = data.get(part) if isinstance(data, dict) else None
    return data


def _child(model: type[BaseModel], name: str | int, algorithm: type[BaseModel]) -> type[BaseModel] | None:
    if model is Job and name == "algorithm":
        return algorithm
    annotation = field.annotation if (field := model.model_fields.get(str(name))) else None
    return next(_models_in(annotation), None)


def _models_in(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for inner in typing.get_args(annotation):
        yield from _models_in(inner)


def _section(key: Key, algorithm: type[BaseModel]) -> type[BaseModel] | None:
    model: type[BaseModel] | None = Job
    for depth, part in enumerate(key):
        # An index leads into a list of such sections, and so does a policy's name.
        if model and isinstance(part, str) and key[:depth] != ("policies",):
            model = _child(model, part, algorithm)
    return model


def _places(model: type[BaseModel], key: Key, algorithm: type[BaseModel]) -> Iterator[Key]:
    """Every key of a job, the shallower after the deeper."""
    for name in model.model_fields:
        if (
            (child := _child(model, name, algorithm))
            and child is not Schedule
            and name not in ("wrappers", "shards", "policies", "callbacks")
        ):
            yield from _places(child, (*key, name), algorithm)
    yield from ((*key, name) for name in model.model_fields)
