"""What the learner does alike with one agent's model and with a team's."""

from dataclasses import replace

from trouper.arrays import Tree, on_host
from trouper.batches.trajectories import Trajectories
from trouper.learner.plan import LearnerPlan
from trouper.networks.model import Model
from trouper.networks.policy_model import PolicyModel
from trouper.networks.team_layout import ACTING
from trouper.networks.team_model import TeamModel
from trouper.networks.torch_policy import new_model
from trouper.spaces import ACHIEVED_GOAL, DESIRED_GOAL
from trouper.weights import Weights

_REWARD_SCALES = ("reward_size.", "return_bound.", "return_moments.")

AnyModel = Model | TeamModel


def new_trained_model(plan: LearnerPlan) -> AnyModel:
    """Makes what the algorithm is given."""
    return TeamModel(plan.team) if plan.team else new_model(plan.setup.model_config)


def policies_of(model: AnyModel) -> dict[str, Model]:
    """Gives those that act, by the start of their arrays' names in a version of the weights."""
    if isinstance(model, TeamModel):
        return {f"{name}/": policy for name, policy in model.by_name().items()}
    return {"": model}


def parts_of(model: AnyModel) -> dict[str, Model]:
    """Gives the policies, and a team's own normalisers. No policy's name begins with a slash, as theirs does."""
    return policies_of(model) | ({f"/{model.layout.name}/": model.central} if isinstance(model, TeamModel) else {})


def central_of(model: AnyModel) -> Model:
    """Gives the part that normalises all that a critic sees."""
    return model.central if isinstance(model, TeamModel) else model


def take_earlier_weights(model: AnyModel, weights: Weights) -> None:
    """Gives it another run's. A team of another size starts its own normalisers anew."""
    for start, policy in policies_of(model).items():
        policy.take(_with_a_critic(policy, _with_own_reward_scale(policy, weights.part(start).unpack())))
    if isinstance(model, TeamModel):
        given, own = weights.part(f"/{model.layout.name}/").unpack(), model.central.state_dict()
        if {name: array.shape for name, array in given.items()} == {name: x.shape for name, x in own.items()}:
            model.central.take(given)
        first, *others = model.by_name().values()  # which may have learned apart, each with a reward scale of its own
        scale = {name: x for name, x in first.state_dict().items() if name.startswith(_REWARD_SCALES)}
        for other in others:
            other.load_state_dict(scale, strict=False)


def _with_a_critic(model: Model, given: Tree) -> Tree:
    """A critic of states and a critic of actions can't start from each other, so then none is given."""
    if any(name.startswith("critic.") for name in given):
        return given
    own: Tree = on_host({name: x for name, x in model.state_dict().items() if name.startswith("critic.")})
    return given | own


def _with_own_reward_scale(model: Model, given: Tree) -> Tree:
    """The run that gave these arrays may have scaled its rewards in another way."""
    own: Tree = on_host(dict(model.state_dict()))
    # A bound never falls, so it starts anew. The critics' values are relative to it, and so fit any scale.
    anew = ("return_bound.",) if model.config.normalize.rewards is True else ("return_bound.", "return_moments.")
    kept = {name: array for name, array in given.items() if name in own or not name.startswith(_REWARD_SCALES)}
    fresh = [name for name in own if name.startswith(anew) or (name.startswith(_REWARD_SCALES) and name not in given)]
    return kept | {name: own[name] for name in fresh}


def fit_observations(model: Model, steps: Trajectories) -> None:
    model.fit_observations({name: values[:-1] for name, values in steps.observations.items()}, steps.valid.flatten())


def fit_goals_to_both(model: Model, steps: Trajectories) -> None:
    """In hindsight, any achieved goal may be a desired one. So each goal's normaliser also counts the other."""
    if {ACHIEVED_GOAL, DESIRED_GOAL} <= (seen := steps.observations).keys():
        swapped = seen | {ACHIEVED_GOAL: seen[DESIRED_GOAL], DESIRED_GOAL: seen[ACHIEVED_GOAL]}
        fit_observations(model, replace(steps, observations=swapped))


def fit_normalisers(model: AnyModel, steps: Trajectories, gamma: float) -> None:
    """Counts each step once, as it arrives. A replay buffer holds raw values, so none goes stale."""
    fit_observations(central_of(model), steps)
    if isinstance(model, TeamModel):
        for position, agent in enumerate(model.agents):
            seen = model.layout.observations_at(position, steps.observations)
            acted = steps.valid & steps.observations[ACTING][:-1, :, position]
            fit_observations(agent, replace(steps, observations=seen, valid=acted))
        # Every policy counts every agent's rewards, so that they all have one scale.
        flags = {name: getattr(steps, name) for name in ("valid", "terminated", "truncated")}
        steps = replace(steps, **{name: own[..., None].expand_as(steps.rewards) for name, own in flags.items()})
    for policy in policies_of(model).values():
        assert isinstance(policy, PolicyModel)
        _fit_rewards(policy, steps, gamma)


def _fit_rewards(model: PolicyModel, steps: Trajectories, gamma: float) -> None:
    model.fit_rewards(steps.running_returns, steps.valid)
    rewards, valid = steps.rewards.flatten(), steps.valid.flatten()
    if model.reward_size:
        model.reward_size.update(rewards, valid)
    if model.return_bound:
        truncated = (steps.truncated & ~steps.terminated).flatten()
        model.return_bound.update(steps.running_returns.flatten(), truncated, valid, gamma)
    if model.return_range:
        endings = steps.terminated.flatten(), steps.truncated.flatten()
        model.return_range.update(rewards, steps.running_returns.flatten(), *endings, valid, gamma)
        model.fit_support()
