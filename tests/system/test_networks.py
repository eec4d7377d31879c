"""DNS and partitions. Each story runs in private network and mount namespaces, where nothing outside can be reached."""

import contextlib
import socket
import socketserver
import struct
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from gateway.supervisor.discovery import parse_source
from tests.support.alphabet import ENDLESS, recital
from tests.support.fleets import AlphabetWorker, Recital, Traffic, unshare
from tests.support.programs import program
from tests.support.servers import Server, environment, eventually
from workers.common.errors import StartupError

pytestmark = pytest.mark.slow

SECRET = {"BATON_WORKER_SECRET": "between us"}
SERVFAIL, NXDOMAIN = 2, 3


def run(command):
    subprocess.run(command.split(), check=True)


class NameServer(socketserver.BaseRequestHandler):
    """RFC 1035, as far as the C library's resolver needs it. `records` is a list of addresses, or an error's code."""

    records = NXDOMAIN

    def handle(self):
        (query, sender), records = self.request, self.records
        question = query[12 : query.index(0, 12) + 5]
        code = records if isinstance(records, int) else 0
        addresses = records if not code and question[-4:-2] == b"\0\1" else []
        answers = [struct.pack("!HHHIH", 0xC00C, 1, 1, 0, 4) + socket.inet_aton(each) for each in addresses]
        head = query[:2] + struct.pack("!5H", 0x8580 | code, 1, len(answers), 0, 0)
        sender.sendto(head + question + b"".join(answers), self.client_address)


def records_change(folder):
    for name, text in (("resolv.conf", "nameserver 127.0.0.1\n"), ("nsswitch.conf", "hosts: dns\n")):
        (folder / name).write_text(text)
        subprocess.run(["mount", "--bind", folder / name, f"/etc/{name}"], check=True)
    threading.Thread(target=socketserver.UDPServer(("127.0.0.1", 53), NameServer).serve_forever, daemon=True).start()

    def shows(*numbers):
        expected = [(f"127.0.0.{number}:8001", "ready") for number in numbers]
        eventually(lambda: sorted((each["id"], each["state"]) for each in server.workers) == expected)

    with (
        AlphabetWorker(host="127.0.0.2", port=8001) as first,
        AlphabetWorker(host="127.0.0.3", port=8001) as second,
        AlphabetWorker("upper", host="127.0.0.4", port=8001) as third,
        Server("gateway", "--worker", "dns+http://workers.test:8001", wait=False) as server,
    ):
        server.wait_for("has no addresses")
        assert server.http.get("/ready").status_code == 503 and first.url and second.url and third.url
        NameServer.records = ["127.0.0.2"]
        shows(2)
        moving = Recital(server, ENDLESS)
        with Traffic(server) as traffic:
            NameServer.records = ["127.0.0.2", "127.0.0.3"]
            shows(2, 3)
            NameServer.records = SERVFAIL
            server.wait_for("could not be looked up")
            shows(2, 3)
            NameServer.records = ["127.0.0.3"]
            shows(3)
        assert set(traffic.texts) == {recital(30)} and first.health["stats"]["running"] == 0

        NameServer.records = ["127.0.0.4"]  # another model, which can't take the answer
        eventually(lambda: "finishing" in (server.workers[0]["reason"] or ""))
        assert Recital(server, 9).finish() == recital(9, "upper")
        assert moving.is_reciting()
        moving.close()
        shows(4)


def partition(folder):
    run("mount -t tmpfs none /run")  # for `ip netns`
    with contextlib.ExitStack() as stack:
        workers = []
        for n in (1, 2):
            run(f"ip netns add worker{n}")
            run(f"ip link add link{n} type veth peer name eth0 netns worker{n}")
            run(f"ip address add 10.0.{n}.1/24 dev link{n}")
            run(f"ip link set link{n} up")
            run(f"ip -n worker{n} address add 10.0.{n}.2/24 dev eth0")
            run(f"ip -n worker{n} link set eth0 up")
            run(f"ip -n worker{n} link set lo up")
            under = ["ip", "netns", "exec", f"worker{n}"]
            workers.append(stack.enter_context(AlphabetWorker(under=under, host=f"10.0.{n}.2", abandon=4, env=SECRET)))
        urls = [f"--worker={worker.url}" for worker in workers]
        server = stack.enter_context(Server("gateway", *urls, "--worker-timeout", 2, env=SECRET))
        server.wait_for_workers()
        answer = Recital(server, ENDLESS)
        n, victim = next((n, each) for n, each in enumerate(workers, 1) if each.health["stats"]["running"])
        sockets = Path(f"/proc/{victim.process.pid}/net/tcp")

        with Traffic(server) as traffic:
            run(f"ip link set link{n} down")
            eventually(lambda: server.workers[n - 1]["state"] == "down")
            assert answer.is_reciting()
            # No reset can reach the worker, and it must still let go of the connections.
            eventually(lambda: [line.split()[3] for line in sockets.read_text().splitlines()[1:]] == ["0A"])
            run(f"ip link set link{n} up")
            server.wait_for_workers()
        assert set(traffic.texts) == {recital(30)}
        eventually(lambda: (stats := victim.health["stats"])["running"] == stats["kv_usage"] == 0)

        run(f"ip link set link{3 - n} down")  # and the answer goes back
        eventually(lambda: server.workers[n - 1]["running"])
        assert answer.is_reciting()


@pytest.mark.parametrize("story", [records_change, partition])
def test_in_a_private_network(story, tmp_path):
    under = unshare("--net", "--mount")
    program("ip")
    outside = str(Path("/proc/self/ns/net").readlink())
    command = [*under, sys.executable, __file__, story.__name__, tmp_path, outside]
    result = subprocess.run(command, env=environment(), capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize(
    ("text", "complaint"),
    [("dns+https://name", "dns\\+http"), ("http://me:pw@host", "no password"), ("dns+http://a..b", "not a worker's")],
)
def test_a_source_that_could_never_work_is_refused(text, complaint):
    with pytest.raises(StartupError, match=complaint):
        parse_source(text)


if __name__ == "__main__":
    story, folder, outside = sys.argv[1:]
    assert str(Path("/proc/self/ns/net").readlink()) != outside, "this changes mounts and links, so it needs unshare"
    run("ip link set lo up")
    globals()[story](Path(folder))
