"""TorchRL. Switches: `vector` or `envpool`, `compile` (the losses, or collect_vmas's policy), `loop` or `vectorised`.

TorchRL is a kit of parts, so the training loops here are the shortest that use its collector, losses and buffer.
Its envpool wrapper refuses the current envpool's spaces, so a thin env here does that job. Adam is fused.
gae gives each form the memory layout that it reads in order. collect_vmas leaves clipping the actions to VMAS.
"""

from functools import partial
from typing import Any

import torch
from batched import Batched
from protocol import SAC_WORKS, Result, SacWork, Setting, Updates, Window, run
from tensordict import TensorDict
from tensordict.nn import AddStateIndependentNormalScale, NormalParamExtractor, TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.collectors import Collector
from torchrl.data import Bounded, Categorical, Composite, LazyTensorStorage, TensorDictReplayBuffer, Unbounded
from torchrl.envs import EnvBase, ExplorationType, VmasEnv
from torchrl.modules import (
    MLP,
    EGreedyModule,
    IndependentNormal,
    ProbabilisticActor,
    QValueActor,
    TanhNormal,
    ValueOperator,
)
from torchrl.objectives import ClipPPOLoss, DQNLoss, HardUpdate, SACLoss, SoftUpdate
from torchrl.objectives.value import GAE
from torchrl.objectives.value.functional import generalized_advantage_estimate, vec_generalized_advantage_estimate


class BatchedEnv(EnvBase):
    def __init__(self, envs: Batched) -> None:
        count, actions = envs.count, envs.action_space
        super().__init__(batch_size=[count])
        self.envs = envs
        self.observation_spec = Composite(observation=Unbounded((count, *envs.observation_space.shape)), shape=[count])
        self.action_spec = Bounded(-1, 1, (count, *actions.shape)) if actions.shape else Categorical(actions.n, [count])
        self.reward_spec = Unbounded((count, 1))

    def _reset(self, tensordict: TensorDict | None) -> TensorDict:
        return TensorDict({"observation": torch.from_numpy(self.envs.reset()).float()}, self.batch_size)

    def _step(self, tensordict: TensorDict) -> TensorDict:
        observations, rewards, terminated, truncated = self.envs.step(tensordict["action"].numpy())
        outcome = {
            "observation": torch.from_numpy(observations).float(),
            "reward": torch.from_numpy(rewards[:, None]).float(),
            "terminated": torch.tensor(terminated[:, None]),
            "done": torch.from_numpy((terminated | truncated)[:, None]),
        }
        return TensorDict(outcome, self.batch_size)

    def step_and_maybe_reset(self, tensordict: TensorDict) -> tuple[TensorDict, TensorDict]:
        """The envs reset themselves."""
        stepped = self.step(tensordict)
        return stepped, self.step_mdp(stepped)

    def _set_seed(self, seed: int | None) -> None:
        pass


def small_mlp(inputs: int, outputs: int) -> MLP:
    return MLP(inputs, outputs, num_cells=[64, 64], activation_class=nn.Tanh)


def relu_mlp(inputs: int, outputs: int, width: int) -> MLP:
    return MLP(inputs, outputs, num_cells=[width, width], activation_class=nn.ReLU)


def make_collector(env: EnvBase, policy: nn.Module, length: int, **options: Any) -> Collector:
    frames = env.batch_size.numel() * length
    return Collector(env, policy, frames_per_batch=frames, track_traj_ids=False, return_same_td=True, **options)


def ppo_cartpole(setting: Setting, seconds: float) -> Result | None:
    policy = ProbabilisticActor(
        TensorDictModule(small_mlp(4, 2), ["observation"], ["logits"]),
        in_keys=["logits"],
        distribution_class=torch.distributions.Categorical,
        return_log_prob=True,
        default_interaction_type=ExplorationType.RANDOM,
    )
    critic = ValueOperator(small_mlp(4, 1), ["observation"])
    advantage = GAE(gamma=0.99, lmbda=0.95, value_network=critic, vectorized=False, deactivate_vmap=True)
    loss = ClipPPOLoss(policy, critic, normalize_advantage=True, functional=False, log_explained_variance=False)
    losses_of = torch.compile(loss) if setting.has("compile") else loss
    optimiser = torch.optim.Adam(loss.parameters(), 3e-4, fused=True)
    collector = make_collector(BatchedEnv(Batched("CartPole-v1", 64, setting)), policy, 128)
    window, updates, steps = Window(seconds), Updates(optimiser), 0
    for rollout in collector:
        with torch.no_grad():
            batch = advantage(rollout.copy())
        batch = batch.select("observation", "action", "action_log_prob", "advantage", "value_target").reshape(-1)
        for _ in range(4):
            for rows in torch.randperm(len(batch)).chunk(4):
                losses = losses_of(batch[rows])
                optimiser.zero_grad()
                (losses["loss_objective"] + losses["loss_critic"] + losses["loss_entropy"]).backward()
                nn.utils.clip_grad_norm_(optimiser.param_groups[0]["params"], 0.5)
                optimiser.step()
        steps += len(batch)
        if window.finished(steps, updates.count):
            break
    collector.shutdown()
    return window.result


def sac(work: SacWork, setting: Setting, seconds: float) -> Result | None:
    env = BatchedEnv(envs := Batched(work.env, 4, setting))
    (features,), (actions,) = envs.observation_space.shape, envs.action_space.shape
    network = nn.Sequential(relu_mlp(features, 2 * actions, work.width), NormalParamExtractor())
    policy = ProbabilisticActor(
        TensorDictModule(network, ["observation"], ["loc", "scale"]),
        in_keys=["loc", "scale"],
        distribution_class=TanhNormal,
        default_interaction_type=ExplorationType.RANDOM,
    )
    critic = ValueOperator(relu_mlp(features + actions, 1, work.width), ["observation", "action"])
    loss = SACLoss(policy, critic, num_qvalue_nets=2, target_entropy=-float(actions), loss_function="l2")
    loss.make_value_estimator(gamma=0.99)
    targets, collector = SoftUpdate(loss, tau=0.005), make_collector(env, policy, 1)
    return off_policy(
        collector, loss, targets, setting, seconds, lr=3e-4, batch_size=work.batch_size, steps_per_update=1
    )


def dqn_cartpole(setting: Setting, seconds: float) -> Result | None:
    env = BatchedEnv(Batched("CartPole-v1", 8, setting))
    network = QValueActor(relu_mlp(4, 2, 256), in_keys=["observation"], action_space="categorical")
    exploration = EGreedyModule(env.action_spec, eps_init=0.05, eps_end=0.05)
    loss = DQNLoss(network, delay_value=True, action_space="categorical")
    loss.make_value_estimator(gamma=0.99)
    targets = HardUpdate(loss, value_network_update_interval=250)
    collector = make_collector(env, TensorDictSequential(network, exploration), 8)
    return off_policy(collector, loss, targets, setting, seconds, lr=5e-4, batch_size=128, steps_per_update=4)


def off_policy(
    collector: Any,
    loss: Any,
    targets: Any,
    setting: Setting,
    seconds: float,
    *,
    lr: float,
    batch_size: int,
    steps_per_update: int,
) -> Result | None:
    """Trains from a replay buffer, on the sum of the module's losses."""
    losses_of = torch.compile(loss) if setting.has("compile") else loss
    optimiser = torch.optim.Adam(loss.parameters(), lr, fused=True)
    replay = TensorDictReplayBuffer(storage=LazyTensorStorage(1_000_000), batch_size=batch_size)
    window, updates, steps = Window(seconds), Updates(optimiser), 0
    for rollout in collector:
        replay.extend(rollout.select("observation", "action", "next").reshape(-1))
        steps += rollout.numel()
        if steps <= 500:
            continue
        for _ in range(rollout.numel() // steps_per_update):
            losses = losses_of(replay.sample())
            optimiser.zero_grad()
            sum(value for name, value in losses.items() if name.startswith("loss")).backward()
            optimiser.step()
            targets.step()
        if window.finished(steps, updates.count):
            break
    collector.shutdown()
    return window.result


def gae(setting: Setting, seconds: float) -> Result | None:
    values, next_values, rewards = torch.randn(3, 1000, 1000, 1)
    ends = torch.rand(1000, 1000, 1) < 0.01
    estimate, time_dim = vec_generalized_advantage_estimate, 1
    if setting.has("loop"):
        estimate, time_dim = generalized_advantage_estimate, 0
    gamma, lmbda = torch.tensor(0.99), torch.tensor(0.95)
    window, elements = Window(seconds), 0
    while not window.finished(elements, 0):
        estimate(gamma, lmbda, values, next_values, rewards, ends, ends, time_dim=time_dim)
        elements += rewards.numel()
    return window.result


def collect_vmas(setting: Setting, seconds: float) -> Result | None:
    env = VmasEnv(
        "simple_spread", num_envs=20_000, continuous_actions=True, max_steps=100, clamp_actions=True, n_agents=3, seed=0
    )
    network = small_mlp(env.observation_spec["agents", "observation"].shape[-1], 2)
    parameters = {"loc": ("agents", "loc"), "scale": ("agents", "scale")}
    policy = ProbabilisticActor(
        TensorDictModule(
            nn.Sequential(network, AddStateIndependentNormalScale(2)),
            [("agents", "observation")],
            list(parameters.values()),
        ),
        in_keys=parameters,
        out_keys=[("agents", "action")],
        distribution_class=IndependentNormal,
        return_log_prob=True,
        default_interaction_type=ExplorationType.RANDOM,
    )
    collector = make_collector(env, policy, 16, compile_policy=setting.has("compile"))
    window, steps = Window(seconds), 0
    for rollout in collector:
        steps += rollout.numel()
        if window.finished(steps, 0):
            break
    collector.shutdown()
    return window.result


if __name__ == "__main__":
    works = {name: partial(sac, work) for name, work in SAC_WORKS.items()}
    run({"ppo_cartpole": ppo_cartpole, **works, "dqn_cartpole": dqn_cartpole, "gae": gae, "collect_vmas": collect_vmas})
