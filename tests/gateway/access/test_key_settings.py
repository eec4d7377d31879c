"""Keys in the config file, and what a reload does to them."""

import json

import pytest

from gateway.access import rates
from gateway.access.keys import Keys
from gateway.cli.config import load_config
from gateway.config import ServerSettings
from gateway.errors import ApiError
from tests.support.servers import baton
from workers.common.errors import StartupError

ANN = '[[keys]]\nname = "ann"\nkey = "hush"\n'


def load(tmp_path, text):
    (tmp_path / "baton.toml").write_text(text)
    return load_config(tmp_path / "baton.toml", {}).server


def started(**settings):
    keys = Keys()
    keys.update(ServerSettings(**settings))
    return keys


def sent(secret):
    return {b"authorization": b"Bearer " + secret.encode()}


def refusal(action, *arguments):
    with pytest.raises(ApiError) as caught:
        action(*arguments)
    return caught.value


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('keys = ["hush"]', ["[[keys]]"]),
        ('[keys]\nann = "hush"', ["[[keys]]"]),
        ('[[keys]]\nkey = "hush"', ["key 1", "name", "required"]),
        ('[[keys]]\nname = "ann"', ["key 1", "`key_env`"]),
        ('[[keys]]\nname = "ann"\nkey = ["hush"]', ["key 1", "string"]),
        ('[[keys]]\nname = "ann"\nkey = "hushé"', ["'ann'", "ASCII"]),
        ('[[keys]]\nname = "ann"\nkey_env = "hush"', ["'ann'", "not set"]),
        (ANN + 'key_env = "A"', ["key 1", "either"]),
        (ANN + "weight = 0", ["key 1", "weight"]),
        (ANN + "weight = true", ["key 1", "weight"]),
        (ANN + "request_per_minute = 5", ["Did you mean 'requests_per_minute'"]),
        (ANN + ANN, ["Two keys are named 'ann'"]),
        (ANN + ANN.replace("ann", "bob"), ["'ann' and 'bob' are the same"]),
        ('api_key = "hush"\nadmin_key = "hush"', ["'default' and 'admin' are the same"]),
        ('admin_key = ["hush"]', ["admin_key"]),
        ('host = "0.0.0.0"\nadmin_key = "hush"', ["--api-key", "--allow-keyless"]),
        ('allowed_origins = ["app.example.com"]', ["allowed_origins", "https://"]),
        ('allowed_hosts = ["llm.test:8000"]', ["allowed_hosts", "no port"]),
    ],
)
def test_a_mistake_is_named_and_no_secret_is(tmp_path, text, words):
    with pytest.raises(StartupError) as caught:
        Keys().update(load(tmp_path, text))
    assert all(word in str(caught.value) for word in words) and "hush" not in str(caught.value), caught.value


def test_settings_show_no_secret(tmp_path):
    settings = load(tmp_path, 'api_key = "hush1"\nadmin_key = "hush2"\n' + ANN)
    assert "hush" not in f"{settings!r} {settings} {json.dumps(settings.public())}"
    assert {"api_key": True, "keys": 1, "port": 8000}.items() <= settings.public().items()


def test_a_worker_can_read_the_file_without_the_gateways_secrets(tmp_path):
    assert load(tmp_path, 'host = "0.0.0.0"\n[[keys]]\nname = "ann"\nkey_env = "UNSET_HERE"').keys[0].name == "ann"
    assert load(tmp_path, 'host = "0.0.0.0"').host == "0.0.0.0"


def test_no_key_beyond_loopback_needs_the_flag():
    result = baton("gateway", "--worker", "127.0.0.1:1", "--host", "0.0.0.0", "--port", 0)
    assert result.returncode == 1 and "--allow-keyless" in result.stderr and "Traceback" not in result.stderr
    assert started(host="0.0.0.0", allow_keyless=True).identify({}).name == ""


def test_a_reload_cannot_open_the_server_by_naming_a_host_that_it_is_not_on():
    keys = started(host="0.0.0.0", api_key="old")
    with pytest.raises(StartupError):
        keys.update(ServerSettings(host="127.0.0.1"))
    assert refusal(keys.identify, {}).status == 401 and keys.identify(sent("old")).name == "default"


def test_administration_needs_its_key_unless_the_server_is_local_and_has_none():
    assert started().identify_admin({}).name == ""
    for keys, headers in [
        (started(), {b"origin": b"http://localhost"}),
        (started(), {b"x-forwarded-for": b"192.0.2.1"}),
        (started(allowed_hosts=["llm.test"]), {}),
        (started(host="0.0.0.0", allow_keyless=True), {}),
        (started(api_key="user"), sent("user")),
        (started(admin_key="root"), {}),
        (started(admin_key="root", api_key="user"), sent("user")),
    ]:
        assert "--admin-key" in str(refusal(keys.identify_admin, headers))
    assert started(admin_key="root").identify_admin(sent("root")).name == "admin"


def test_a_new_secret_keeps_its_names_cache_and_debts_and_retry_after_is_exact(monkeypatch):
    now = 0.0
    monkeypatch.setattr(rates.time, "monotonic", lambda: now)
    entry = {"name": "ann", "key": "old", "requests_per_minute": 2, "tokens_per_minute": 600, "weight": 3}
    keys = started(keys=[entry])
    before = keys.identify(sent("old"))
    before.quota.admit()
    before.quota.reserve(100).spend(700)
    keys.update(ServerSettings(keys=[entry | {"key": "new"}]))
    after = keys.identify(sent("new"))
    assert refusal(keys.identify, sent("old")).status == 401
    assert (after.weight, after.cache_salt) == (3, before.cache_salt)

    after.quota.admit()
    assert refusal(after.quota.admit).retry_after == 30
    assert refusal(after.quota.reserve, 200).retry_after == 30  # 100 overdrawn and 200 wanted, at 10 a second
    now = 29.9
    assert refusal(after.quota.reserve, 200).retry_after == 1
    now = 30.0
    assert after.quota.reserve(200) is not None
