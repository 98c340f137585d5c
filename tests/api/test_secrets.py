"""Credentials reach the code that needs them, and nothing that is published."""

import json
from pathlib import Path

import pytest
from rig import rows, small_job, summary, toy, train

import trouper
from trouper.report.page import write_report
from trouper.secrecy import Secrets
from trouper.sweep.state import SweepState, Trial


@pytest.mark.parametrize(
    ("arguments", "secret"),
    [
        ({"api_key": "abc"}, "abc"),
        ({"apiKey": "hunter22"}, "hunter22"),
        ({"headers": {"X-Api-Key": "hunter22"}}, "hunter22"),
        ({"headers": [["Authorization", "Bearer hunter22"]]}, "hunter22"),
        ({"credentials": {"who": "me", "word": "hunter22"}}, "hunter22"),
        ({"db_password": 987654}, "987654"),
        ({"aws_secret_access_key": "hunter22"}, "hunter22"),
        ({"key": "a1b2c3d4e5f6a7b8c9"}, "a1b2c3d4e5f6a7b8c9"),
        ({"db": "postgres://me:p@ss:w0rd@db.example/x"}, "w0rd"),
        ({"db": "redis://:hunter22@db.example"}, "hunter22"),
        ({"repo": "https://hunter22@git.example/x"}, "hunter22"),
        ({"feed": "https://x.example/a?day=1&access_token=hunter22"}, "hunter22"),
        ({"blob": "https://x.example/a?X-Amz-Signature=hunter22"}, "hunter22"),
        ({"connection": "Server=db;Uid=me;Pwd=hunter22;"}, "hunter22"),
        ({"flags": ["--password=hunter22"]}, "hunter22"),
        ({"flags": ["--password", "hunter22"]}, "hunter22"),
        ({"api_keys": ["hunter22"], "api_key_2": "hunter22", "token_prod": "hunter22"}, "hunter22"),
        ({"password": {"value": "hunter"}}, "hunter"),
        ({"db": "postgres://me:hun/ter22@db.example/x"}, "ter22"),
        ({"settings": '{"password": "hunter22"}'}, "hunter22"),
        ({"note": "see from-the-environment"}, "from-the-environment"),
    ],
)
def test_a_credential_is_found_by_its_key_its_place_or_its_value(monkeypatch, arguments, secret):
    monkeypatch.setenv("SECRET_KEY_BASE", "from-the-environment")
    secrets = Secrets(data=arguments)
    named = secrets.as_variables(arguments)
    assert secret not in json.dumps([secrets.hidden_in(arguments), named])
    assert secrets.as_variables(named) == named


def test_each_secret_gets_a_variable_of_its_own_and_is_hidden_as_python_prints_it():
    arguments = {"password": "back\\slash", "inner": {"password": "abc12"}}
    secrets = Secrets(data=arguments)
    assert secrets.as_variables(arguments) == {
        "password": "${env:PASSWORD}",
        "inner": {"password": "${env:PASSWORD_2}"},
    }
    assert secrets.hidden(repr(arguments)) == repr(secrets.hidden_in(arguments))


def test_ordinary_arguments_are_left_alone(monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", "postgres")
    arguments = {"key": "image", "max_tokens": 5, "pad_token": "<pad>", "secret": 7, "passes": "two", "author": "me"}
    arguments |= {"url": "https://x.example:80/a?day=1", "home": str(Path.cwd()), "api_key": "${env:MINE}"}
    arguments |= {"obs_key": "camera0_rgb_image", "player_token": "X", "render_pass": "shadows", "auth": "none"}
    arguments |= {"db": "postgres://db.example:5432/me@home", "secret_word": "banana", "token_type": "subword2"}
    assert Secrets(data=arguments).hidden_in(arguments) == arguments


def test_an_envs_error_is_stored_without_the_secrets_that_it_quotes(monkeypatch):
    monkeypatch.setenv("SECRET_KEY", "first-secret")
    monkeypatch.setenv("DATABASE_URL", "postgres://me:second-secret@db.example/x")
    monkeypatch.setenv("PLAIN", "third-secret")
    with pytest.raises(trouper.RunError):
        train(small_job(toy("Blabs", login="${env:PLAIN}", password="fourth-secret")))
    assert "postgres://me:[hidden]@db.example/x" in summary("run")["reason"]
    assert "-secret" not in json.dumps([summary("run"), rows("run", "events")])


@pytest.mark.parametrize("actors", [0, 1])
def test_a_variable_that_a_job_names_reaches_the_env_and_is_stored_nowhere(monkeypatch, actors):
    job = small_job(toy("Guarded", url="https://me:${env:LOGIN}@x.example"), resources={"actors": actors})
    with pytest.raises(
        trouper.JobError, match=r"env\.kwargs\.url names the environment variable LOGIN, which is not set"
    ):
        train(job)
    monkeypatch.setenv("LOGIN", "open-sesame")
    train(job)
    assert trouper.resume("run", overrides={"steps": 512}, progress=False).exact
    assert not [path for path in Path("run").rglob("*") if path.is_file() and b"open-sesame" in path.read_bytes()]


def test_a_report_and_a_sweeps_folders_hold_no_credential():
    for seed, word in enumerate(["first-secret", "second-secret"]):
        train(small_job(toy("Guarded", url=f"https://me:open-sesame@{seed}.example", token=word)), f"runs/{word}")
    write_report(["runs"], Path("report.html"), export=Path("files"))
    texts = "".join(path.read_text() for path in [Path("report.html"), *Path("files").glob("*.csv")])
    assert ("https://me:[hidden]@1.example" in texts, "token=[hidden] (2)" in texts) == (True, True)
    assert ("-secret" in texts, "open-sesame" in texts) == (False, False)
    SweepState(fixed={}).add(trial := Trial(cell={"env.kwargs.token": "first-secret"}, seed=0))
    assert trial.name == "000-token=_hidden_-seed=0"
