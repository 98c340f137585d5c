"""PPO's `symmetry`."""

import numpy as np
import pytest
import torch
from rig import Rig, small_job, tensor, train
from tensor_envs import Mirror

import trouper


def job_with(symmetry="tensor_envs:Mirror", steps=256, **keys):
    return small_job(tensor("lab"), 1, 8, 8, algorithm={"symmetry": symmetry, "epochs": 1, **keys}, steps=steps)


def asymmetry(run):
    policy, places = trouper.load_policy(run), np.random.default_rng(0).uniform(-1, 1, (50, 2)).astype(np.float32)
    signs = np.float32([-1, 1])
    own, mirrored = (np.array([policy.act({"policy": x}) for x in each]) for each in (places, signs * places))
    return np.abs(signs * own - mirrored).mean() / np.abs(own).mean()


def test_an_augmented_minibatch_has_each_steps_mirror_images_with_its_own_numbers():
    rig = Rig(job_with() | {"normalize": {"observations": False}})
    rollout, symmetry = rig.rollout(rig.collect()), rig.learner.algorithm.symmetry
    (batch,) = rollout.minibatches(1, advantages=rollout.rewards, **symmetry.columns(rollout))
    whole, signs = symmetry.augmented(batch), torch.tensor([[1.0, 1.0], *Mirror.SIGNS])[:, None]
    torch.testing.assert_close(whole.inputs.flat, (signs * batch.inputs.flat).flatten(0, 1))
    torch.testing.assert_close(whole.actions, (signs * batch.actions).flatten(0, 1))
    torch.testing.assert_close(whole.inputs.parts["privileged"], batch.inputs.parts["privileged"].repeat(4, 1))
    torch.testing.assert_close(whole.log_probs, batch.log_probs.repeat(4))
    torch.testing.assert_close(whole.mean(whole.advantages), batch.mean(batch.advantages))


def test_the_mirror_loss_is_the_mean_squared_gap_between_mirrored_means():
    rig = Rig(job_with(mirror_weight=1) | {"normalize": {"observations": False}})
    model, symmetry = rig.learner.model, rig.learner.algorithm.symmetry
    with torch.no_grad():
        for parameter in model.policy.parameters():
            parameter.normal_()
    rollout = rig.rollout(rig.collect())
    (batch,) = rollout.minibatches(1, **symmetry.columns(rollout))
    places, signs = batch.inputs.flat, torch.tensor(Mirror.SIGNS)
    gaps = [model.policy(sign * places) - sign * model.policy(places) for sign in signs]
    torch.testing.assert_close(symmetry.loss(batch), torch.stack(gaps).square().mean())


def test_either_term_makes_the_policy_more_symmetric_and_a_resume_is_exact():
    train(job_with(None, 1280), "plain")
    train(job_with(steps=1280, augment=False, mirror_weight=10), "loss")
    whole = train(job_with(steps=1280), "augmented")
    assert max(asymmetry("loss"), asymmetry("augmented")) < asymmetry("plain") / 2
    train(job_with(Mirror, 640))
    resumed = trouper.resume("run", overrides={"steps": 1280, "algorithm.symmetry": Mirror}, progress=False)
    assert resumed.weights_sha256 == whole.weights_sha256


def test_a_class_from_the_caller_may_be_local_and_a_wrong_image_is_named():
    class Short(Mirror):
        def observations(self, observations):
            return observations | {"policy": observations["policy"][:, :1]}

    with pytest.raises(trouper.JobError, match=r"algorithm\.symmetry must give .*policy.* \(3, 2\), not \(3, 1\)"):
        train(job_with(Short))


@pytest.mark.parametrize(
    ("job", "message"),
    [
        (job_with("Mirror"), "module:name"),
        (job_with("builtins:object"), "needs a method named observations"),
        (job_with("tensor_envs:lab"), "a class that takes no arguments"),
        (job_with(augment=False), "no effect"),
        (job_with(None, mirror_weight=1), "mirror_weight needs symmetry"),
        (job_with() | {"network": {"memory": "gru"}}, "can't mirror a hidden state"),
    ],
)
def test_a_symmetry_that_cannot_work_is_refused(job, message):
    with pytest.raises(trouper.JobError, match=message):
        train(job)


def test_a_strangers_job_needs_trust_for_it():
    from trouper.spec import reach

    assert (("algorithm", "symmetry"), "tensor_envs:Mirror") in reach.needing_trust(trouper.Job(**job_with()))
