"""The course of a pre-emption, as a client of any server sees it."""

import time

from rig import wait_until


def give_way_twice(client, job_id, cpus, urgent, patience=120):
    """Has a job that fills a pool of 4 or 5 CPUs shrink, be suspended, resume and grow, for two jobs of 2 CPUs.

    It prints how long each of those took from its submission to its first step.
    """

    def until(own_id, condition):
        def check():
            job = client.get(own_id)
            assert job["state"] in ("QUEUED", "RUNNING"), (job, list(client.logs(own_id)))
            return condition(job) and job

        return wait_until(check, patience, pause=0.2)

    def train_on(cpus):
        steps = until(job_id, lambda job: job["cpus"] == cpus and job["progress"])["progress"]["env_steps"]
        return until(job_id, lambda job: job["progress"]["env_steps"] > steps and job["runner"])

    def submit_urgent():
        started, own_id = time.monotonic(), client.submit(urgent, priority=10)
        until(own_id, lambda job: job["progress"] and job["progress"]["env_steps"])
        print(f"an urgent job took its first step after {time.monotonic() - started:.1f} s")
        return own_id

    train_on(cpus)
    first = submit_urgent()
    shrunk = train_on(cpus - 2)
    assert (shrunk["attempts"], f"for job {first}" in shrunk["reason"]) == (1, True), shrunk
    second = submit_urgent()
    suspended = until(job_id, lambda job: job["state"] == "QUEUED")
    assert f"suspended for job {second}" in suspended["reason"]
    client.cancel(second)
    train_on(cpus - 2)
    client.cancel(first)
    history = [note["text"].split()[0] for note in train_on(cpus)["history"]]
    assert history == ["submitted", "started", "shrunk", "suspended", "queued", "resumed", "grown"]
