"""What /status tells the console and EasyDeL's clients."""

from gateway.api.status import gpu_summary
from gateway.fleet.worker import Worker
from tests.support.console import KEY, OTHER_KEY
from workers.protocol.deployment import Deployment, Share
from workers.protocol.messages import DeviceUse, Handshake

SERVED = "number_of_served_request_until_last_up_time"


def test_easydels_keys_and_the_totals(pair):
    before = pair.http.get("/status").json()
    pair.post("/v1/completions", prompt="count", max_tokens=9)
    reply = pair.http.get("/status")
    after = reply.json()
    assert after[SERVED] == str(int(before[SERVED]) + 1)
    assert [after[key] for key in ("status", "devices", "device_sharding", "max_memory")] == ["Ready", "0", [], {}]
    assert after["server_config"]["host"] == "127.0.0.1" and KEY not in reply.text and OTHER_KEY not in reply.text
    for name, count in (("first_token", 1), ("between_tokens", 8)):
        assert after["latency"][name]["count"] == before["latency"][name]["count"] + count
        assert after["latency"][name]["seconds"] > before["latency"][name]["seconds"]


def test_a_key_sees_nothing_of_models_that_it_may_not_use(pair):
    pair.post("/v1/completions", prompt="count", max_tokens=2)
    reply = pair.http.get("/status", headers={"authorization": f"Bearer {OTHER_KEY}"})
    status = reply.json()
    assert "scripted" not in reply.text and status["workers"] == status["failovers"] == status["allowed_models"] == []
    assert (status[SERVED], status["latency"]["first_token"]["count"]) == ("0", 0)


def test_the_consoles_route_serves_only_its_own_files(pair):
    paths = ["main.js", "missing.js", "..%2F__init__.py", "%2E%2E"]
    assert [pair.http.get(f"/console/{path}").status_code for path in paths] == [200, 404, 404, 404]


def worker_on(name, devices, local):
    """A worker on described GPUs of 80 GiB, with 30 GiB of each to use."""
    worker = Worker(name, ["model"], "+".join(devices) if local else None)
    shares = [Share(device=each, modules="all", weight_bytes=1, budget_bytes=30 << 30) for each in [*devices, "cpu"]]
    deployment = Deployment(device_map={}, dtype="bfloat16", weight_bytes=1, placement=shares)
    worker.handshake = Handshake.model_construct(deployment=deployment)
    worker.devices = [DeviceUse(device=each, total_bytes=80 << 30) for each in devices]
    return worker


def test_a_shared_gpu_counts_once_and_separate_workers_first_gpus_count_apart():
    shared = [worker_on("a", ["cuda:0", "cuda:1"], local=True), worker_on("b", ["cuda:1"], local=True)]
    limits = {"0": "30GiB", "1": "60GiB"}
    assert gpu_summary(shared) == {"devices": "2", "device_sharding": [80, 80], "max_memory": limits}
    assert gpu_summary([worker_on(name, ["cuda:0"], local=False) for name in "abc"])["devices"] == "3"
