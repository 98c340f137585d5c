"""The job's schema, composed from each part's own settings."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    ModelWrapValidatorHandler,
    PlainSerializer,
    PlainValidator,
    PrivateAttr,
    SerializationInfo,
    TypeAdapter,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from trouper.algorithms.configs import KINDS, OWN, AlgorithmSettings, kind_of
from trouper.algorithms.configs.exploration import ExplorationSettings
from trouper.arrays import mapped
from trouper.datasets.settings import DatasetSettings
from trouper.envs.settings import EnvOverlay, EnvSettings
from trouper.league.settings import LeagueSettings, PolicySettings, Script
from trouper.machine import usable_cpus
from trouper.networks.settings import InitSettings, NetworkSettings, NormalizeSettings
from trouper.objects import Objects
from trouper.replay.settings import ReplaySettings
from trouper.settings import (
    AnyCase,
    BoolOrAuto,
    Count,
    CountOrAuto,
    Kwargs,
    NamedSection,
    Positive,
    Real,
    Section,
    ShareOrAuto,
    Switch,
    Whole,
    WholeOrAuto,
    as_list,
    can_be_imported,
)
from trouper.spec.python_data import plain
from trouper.telemetry.settings import TrackingSettings

ARRIVAL_LAG = 16


class ShardGroup(Section):
    count: Annotated[Count, Field(le=4096)] = 1
    """The number of shards in the group."""
    envs: Annotated[Count, Field(le=2**20)] | None = None
    """The number of envs in each shard; `rollout.envs_per_shard` by default."""
    device: Annotated[Literal["auto", "cpu", "cuda"], AnyCase] = "auto"
    """The device of the policy and of a tensor env. `auto` is the learner's for a tensor env, and otherwise `cpu`."""
    env: EnvSettings | None = None
    """The group's env, which is the job's by default. It must have the spaces of the job's `env`, whose `action_bounds`
    and `action_clip` it takes. It is not evaluated."""


_COUNT: TypeAdapter[Any] = TypeAdapter(CountOrAuto)
_POLICIES: TypeAdapter[Any] = TypeAdapter(dict[str, PolicySettings])
_GROUPS: TypeAdapter[Any] = TypeAdapter(tuple[ShardGroup, ...])


def _count_or_groups(value: Any) -> Any:
    if not isinstance(value, list | tuple | dict):
        return _COUNT.validate_python(value)
    groups = _GROUPS.validate_python(as_list(value))
    if not 1 <= sum(group.count for group in groups) <= 4096:
        raise ValueError("must hold from 1 to 4096 shards, in groups such as {count: 4, envs: 16}")
    return groups


def _mapping_or_rule(value: Any) -> Any:
    if isinstance(value, str) and (rule := value.strip().lower()) in ("shared", "separate"):
        return rule
    if not isinstance(value, dict | None) or any(not str(name) or "/" in str(name) for name in value or ()):
        raise ValueError("must be shared, separate, or a section for each policy, under a name without a slash")
    return _POLICIES.validate_python({str(name): policy for name, policy in (value or {}).items()})


def _sections_as_data(value: Any, info: SerializationInfo) -> Any:
    data = mapped(lambda part: part.model_dump(mode=info.mode) if isinstance(part, Section) else part, value)
    return list(data) if isinstance(data, tuple) else data


class RolloutSettings(Section):
    """`Job` fills in the sizes and the lag, whose defaults depend on the algorithm."""

    shards: Annotated[
        int | Literal["auto"] | tuple[ShardGroup, ...],
        PlainValidator(_count_or_groups),
        PlainSerializer(_sections_as_data),
    ] = 4
    """The number of batches of envs, and so the most actors that can be used. `auto` is one for each CPU here. A list
    gives [groups](gpus.md#groups-of-shards) of other sizes, devices and envs."""
    envs_per_shard: Annotated[Count, Field(le=2**20)]
    """The number of envs that are stepped, and acted for, as one batch."""
    length: Annotated[Count, Field(le=2**20)]
    """The number of steps of each env in a fragment. A small `replay.capacity` lowers the default, down to 25."""
    lag: Annotated[Whole, Field(le=256)]
    """How many rounds old the acting weights may be. Above 0, acting overlaps learning. With `order: arrival` the
    default is 16."""
    order: Annotated[Literal["fixed", "arrival"], AnyCase] = "fixed"
    """`arrival` learns from whichever shards are quickest, and gives up [reproducibility](reproducibility.md)."""
    inference: Annotated[Literal["actors", "central"], AnyCase] = "actors"
    """Where the policy acts for envs on a CPU. With [`central`](gpus.md#central-inference), actors only step envs, and
    one server on the learner's kind of device runs it for them all."""
    timeout_s: Annotated[Positive, Field(le=1e6)] = 300.0
    """How long one fragment may take, before [its actor is replaced](reproducibility.md#when-something-fails). Building
    an env gets 15 s more."""

    @property
    def groups(self) -> tuple[ShardGroup, ...]:
        """Each with its `envs`."""
        shards = usable_cpus() if self.shards == "auto" else self.shards
        groups = shards if isinstance(shards, tuple) else (ShardGroup.model_construct(count=shards),)
        return tuple(group.model_copy(update={"envs": group.envs or self.envs_per_shard}) for group in groups)

    @property
    def sizes(self) -> tuple[int, ...]:
        """Of each shard."""
        return tuple(group.envs or 0 for group in self.groups for _ in range(group.count))


class StopSettings(Section):
    mean_return: Real | None = None
    """Stops when the mean return of the last 100 training episodes reaches this."""
    eval_return: Real | None = None
    """Stops when an evaluation's mean return reaches this. It turns `evaluation` on."""
    minutes: Positive | None = None
    """Stops after this many minutes of training, counted across resumes."""
    at_step: Count | None = None
    """Stops at this env step, with schedules that still span `steps`."""


class EvaluationSettings(Section):
    every_steps: Count = 100_000
    """The env steps between evaluations. The last round is evaluated too."""
    episodes: Annotated[Count, Field(le=10**6)] = 20
    """The number of episodes. They have the same starts each time, apart from training's."""
    env: EnvOverlay | None = None
    """For [held-out data](own-envs.md#train-and-test-splits): keys that are laid over the job's `env`."""
    envs: CountOrAuto = "auto"
    """The number of copies of the env that play. 1 plays the episodes in turn, as a loop over one env does. `auto` is
    1, or a shard's number for a tensor env and for a [stock env](own-envs.md#what-is-examined)."""
    deterministic: bool = True
    """Takes the most likely action."""
    max_length: Count = 30_000
    """The time limit for an episode that the env doesn't end."""
    opponent: Script = "random"
    """The [script](agents.md#policies) that a league's `main` plays against, on both sides. Training never meets it."""

    @property
    def protocol(self) -> str:
        """The same for two sections whose scores can be compared."""
        return self.model_dump_json(exclude={"every_steps"}, warnings=False)


def _callback_name(name: str) -> str:
    if not can_be_imported(name := name.strip()):
        raise ValueError("must be module:name, such as trouper.callbacks:Curriculum or my_code:Logger")
    return name


class CallbackSettings(NamedSection):
    name: Annotated[str, AfterValidator(_callback_name)]
    """A class or a function, as `module:name`."""
    kwargs: Kwargs = Field({})
    """Its arguments."""


class CheckpointSettings(Section):
    every_steps: Count = 100_000
    """The env steps between checkpoints. The last round is saved too."""
    every_minutes: Positive = 5.0
    """A run that has saved nothing for this long saves after its next round. The next checkpoint replaces that one."""
    keep: Count = 3
    """The number of newest checkpoints to keep, besides the best."""


def _graphs(given: Any) -> Any:
    try:
        return given if given == "rollouts" else TypeAdapter(BoolOrAuto).validate_python(given)
    except ValidationError:
        raise ValueError("must be true, false, auto or rollouts") from None


class ResourceSettings(Section):
    actors: WholeOrAuto = "auto"
    """The number of processes that step envs. `auto` is one for each CPU, within a container's quota and the number of
    shards, but a [short job](runs.md#short-jobs) needs none. 0 is one process, without Ray. It never changes the
    result."""
    learners: Annotated[Count, Field(le=256)] = 1
    """The number of [data-parallel learners](gpus.md#several-learners)."""
    device: Annotated[Literal["auto", "cpu", "cuda"], AnyCase] = "auto"
    """The learner's device. `auto` is `cuda` where there is a GPU that torch can use, and the job is [large enough to
    gain from it](gpus.md#which-jobs-get-a-gpu)."""
    gpu_share: ShareOrAuto = "auto"
    """The fraction of a GPU that a job books, if its one learner is all that uses a GPU. `auto` is 0.25 for [a small
    one](gpus.md#which-jobs-get-a-gpu), and otherwise 1."""
    precision: Annotated[Literal["auto", "fp32", "tf32", "bf16"], AnyCase] = "auto"
    """The precision of the networks' arithmetic. `auto` is `tf32` on a GPU and `fp32` on a CPU. `bf16`, on either, is
    for encoders and hidden layers; weights, last layers and recurrent cores stay float32."""
    graphs: Annotated[BoolOrAuto | Literal["rollouts"], PlainValidator(_graphs)] = "auto"
    """CUDA graphs for updates and rollouts, or only for `rollouts`. `auto` is the latter with several learners or a
    network of your own, and off with several agents."""
    kernels: bool = True
    """Whether a CPU runs networks and updates as [compiled kernels](algorithms.md#speed). `false` is plain PyTorch and
    NumPy, which are slower, round differently, and need no executable memory."""
    colocate: BoolOrAuto = "auto"
    """Whether tensor shards [live in the learner's process](gpus.md#placement)."""
    gpus_per_actor: ShareOrAuto = "auto"
    """The fraction of a GPU that each actor with a GPU shard asks Ray for."""
    threads: CountOrAuto = 1
    """The number of torch's threads in the learner. `auto` is one for each CPU here."""
    move_shards: bool = True
    """Whether shards move [on a cluster](runs.md#an-existing-ray-cluster), or [to give way](scheduling.md)."""


def algorithm_long_form(value: Any) -> Any:
    """`algorithm: PPO`, and a section with no name, as {"name": "ppo", ...}."""
    section = {"name": value} if isinstance(value, str) else {} if value is None else value
    if not isinstance(section, dict):
        return section
    if isinstance(name := section.get("name", "ppo"), str):
        name = name.strip() if ":" in name else name.strip().lower()
    return {**section, "name": name}


def _env_for(dataset: Any, env: Any) -> Any:
    """One that isn't named is the dataset's."""
    if not isinstance(env, dict) or env.keys() & {"id", "factory"}:
        return env
    try:
        return {"source": "minari", "id": DatasetSettings.model_validate(dataset).names[0], **env}
    except ValidationError:  # which its own key reports
        return {"source": "minari", "id": "?", **env}


class Job(Section):
    """A run's whole description. It takes a job file's keys, as in `Job(env="CartPole-v1", steps=1e5)`."""

    env: EnvSettings
    """The env, as an id or a section. With a `dataset`, the default is the env that it names."""
    algorithm: AlgorithmSettings
    """The algorithm, as a name or a section with `name` and its hyperparameters. The default is `ppo`, or in
    [self-play](leagues.md#the-defaults) `mmd`. `auto` [picks one](choosing.md#letting-trouper-pick), `mappo` is PPO
    with a central critic, and `module:name` is [your own](algorithms.md)."""
    steps: Count = 1_000_000
    """The number of env steps to train for, over all envs. A run that only learns from a `dataset` counts them without
    taking them."""
    stop: StopSettings = StopSettings()
    """Ways to end before `steps`."""
    seed: Whole = 0
    """The seed of every random choice."""
    continue_from: InitSettings | None = None
    """A run to [branch off from](runs.md#branching-off), with its optimiser, envs and replay."""
    network: NetworkSettings = NetworkSettings()
    """The policy's and the critics' [networks](networks.md)."""
    normalize: NormalizeSettings = NormalizeSettings()
    """What happens to observations and rewards before they are learned from."""
    rollout: RolloutSettings
    """How steps are collected. A round is `shards` x `envs_per_shard` x `length` steps."""
    exploration: ExplorationSettings = ExplorationSettings()
    """Ways to [explore further](exploration.md) than the algorithm does."""
    replay: ReplaySettings | None = None
    """The [replay buffer](replay.md) of an off-policy algorithm."""
    dataset: DatasetSettings | None = None
    """[Recorded episodes](offline.md) to learn from."""
    policies: Annotated[
        dict[str, PolicySettings] | Literal["shared", "separate"],
        PlainValidator(_mapping_or_rule),
        PlainSerializer(_sections_as_data),
    ] = Field({})
    """Which of [several agents](agents.md#policies) share a policy, and which are frozen or scripted."""
    league: Annotated[LeagueSettings | None, Switch] = None
    """[Self-play](leagues.md), for a game with two sides. `league: {}` takes every default, and `league: fictitious`
    names the scheme."""
    evaluation: Annotated[EvaluationSettings | None, Switch] = None
    """`true`, or any of its keys, turns on evaluation and keeps the best checkpoint."""
    callbacks: Annotated[tuple[CallbackSettings, ...], BeforeValidator(as_list), Field(max_length=64)] = ()
    """[Code that is called between rounds](callbacks.md), in this order."""
    tracking: TrackingSettings = TrackingSettings()
    """Where metrics go, besides the run folder."""
    checkpoint: CheckpointSettings = CheckpointSettings()
    """How often the run is saved."""
    resources: ResourceSettings = ResourceSettings()
    """The processes and devices that the run uses."""
    module_paths: tuple[str, ...] = ()
    """More folders to find your modules in, relative to the job file."""

    _objects: Objects = PrivateAttr(default_factory=Objects)

    @model_validator(mode="wrap")
    @classmethod
    def _with_the_algorithms_defaults(
        cls, value: Any, validate: ModelWrapValidatorHandler[Self], info: ValidationInfo
    ) -> Self:
        """The validation's context holds any objects that the data has placeholders for already."""
        if not isinstance(value, dict):
            return validate(value)
        objects = dict(info.context or {})
        data = plain(value, (), objects)
        is_named = isinstance(section := data.get("algorithm"), str) or (
            isinstance(section, dict) and "name" in section
        )
        algorithm = data["algorithm"] = algorithm_long_form(section)
        if isinstance(algorithm, dict) and algorithm["name"] == "mappo":  # which is PPO with a central critic
            algorithm["name"] = "ppo"
            if isinstance(network := data.get("network") or {}, dict):
                data["network"] = {"central_critic": True, **network}
        if isinstance(rollout := data.get("rollout"), dict) and str(rollout.get("order")).strip().lower() == "arrival":
            data["rollout"] = {"lag": ARRIVAL_LAG, **rollout}
        if isinstance(stop := data.get("stop"), dict) and stop.get("eval_return") is not None:
            data["evaluation"] = True if data.get("evaluation") is None else data["evaluation"]
        if data.get("dataset"):
            data["env"] = _env_for(data["dataset"], data.get("env") or {})
        sections = KINDS.get(kind_of(algorithm) or "", KINDS["ppo"]).section_defaults
        given = {name: data.get(name) or {} for name in sections if isinstance(data.get(name), dict | None)}
        job = validate(data | {name: sections[name] | keys for name, keys in given.items()})
        for name, keys in given.items():  # They stay defaults, which later ones may replace.
            getattr(job, name).model_fields_set.intersection_update(keys)
        if not is_named:
            job.algorithm.model_fields_set.discard("name")
        job._objects = Objects(objects)
        return job

    @field_validator("evaluation")
    @classmethod
    def _evaluation_fits(cls, evaluation: EvaluationSettings | None, info: ValidationInfo) -> EvaluationSettings | None:
        if not evaluation and "stop" in info.data and info.data["stop"].eval_return is not None:
            raise ValueError("is off, and stop.eval_return needs it; turn it on, or remove that key")
        if evaluation and evaluation.env and "env" in info.data:
            try:
                info.data["env"].under(evaluation.env)
            except ValidationError as error:
                problem = error.errors()[0]["msg"].removeprefix("Value error, ")
                raise ValueError(f"has an env that can't be laid over the job's: {problem}") from None
        return evaluation

    @property
    def objects(self) -> Objects:
        """What its placeholders stand for. A job that was read from a file has none."""
        return self._objects

    @property
    def names_its_algorithm(self) -> bool:
        """If it doesn't, that is PPO, unless a league replaces it."""
        return "name" in self.algorithm.model_fields_set or self.algorithm.name != "ppo"

    @property
    def evaluated_env(self) -> EnvSettings:
        return self.env.under(self.evaluation.env) if self.evaluation and self.evaluation.env else self.env

    @property
    def has_own_learner_code(self) -> bool:
        return bool(self.network.own_modules or self.algorithm.named_symmetry) or kind_of(self.algorithm) == OWN

    @property
    def names_modules(self) -> bool:
        envs = (self.env, self.evaluated_env, *(group.env for group in self.rollout.groups))
        scripts = [policy.scripted for policy in self.policies.values()] if isinstance(self.policies, dict) else []
        scripted = any(":" in name for name in (*scripts, self.evaluation and self.evaluation.opponent) if name)
        in_an_env = any(env.names_modules for env in envs if env)
        return self.has_own_learner_code or scripted or in_an_env or bool(self.callbacks)


def changed(job: Job, section: str, **keys: Any) -> Job:
    """A copy with these keys of one section replaced, by values that are already of the right type."""
    return job.model_copy(update={section: getattr(job, section).model_copy(update=keys)})
