"""What tests of usage share."""

import json

from tests.support.servers import Server

ADMIN = {"authorization": "Bearer sk-admin"}
COUNTS = ("requests", "prompt_tokens", "cached_tokens", "completion_tokens")


def keyed_gateway(workers, keys, *flags, **options):
    """A gateway with an admin key. `keys` has each key's limits by its name, and a key's secret is sk-NAME."""
    listed = json.dumps([{"name": name, "key": f"sk-{name}", **limits} for name, limits in keys.items()])
    urls = [f"--worker={worker.url}" for worker in workers]
    return Server("gateway", *urls, *flags, env={"BATON_KEYS": listed, "BATON_ADMIN_KEY": "sk-admin"}, **options)


def key(name):
    return {"authorization": f"Bearer sk-{name}"}


def complete(server, name, **body):
    return server.http.post("/v1/completions", json={"prompt": "Count.", "max_tokens": 10} | body, headers=key(name))


def total(server, name):
    """A key's usage, as the administrator sees it."""
    return server.http.get("/admin/usage", params={"key": name}, headers=ADMIN).json()["total"]


def billed(*replies):
    """What the replies' own `usage` comes to."""
    usages = [reply.raise_for_status().json()["usage"] for reply in replies]
    return {
        "requests": len(usages),
        "prompt_tokens": sum(each["prompt_tokens"] for each in usages),
        "cached_tokens": sum(each["prompt_tokens_details"]["cached_tokens"] for each in usages),
        "completion_tokens": sum(each["completion_tokens"] for each in usages),
    }
