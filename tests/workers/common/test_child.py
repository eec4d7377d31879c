"""A child process and its parent."""

import pytest

from workers.common.child import Child, ChildExited
from workers.common.errors import StartupError

PROGRAM = """
import sys
from workers.common.child import Parent
parent = Parent()
while (message := parent.receive()) != "exit":
    print('{"stray": true}', flush=True)
    parent.report(**message)
sys.exit(3)
"""


@pytest.fixture
def child(tmp_path, monkeypatch):
    (tmp_path / "program.py").write_text(PROGRAM)
    (decoy := tmp_path / "here" / "workers").mkdir(parents=True)
    (decoy / "__init__.py").write_text("raise SystemExit(9)")
    monkeypatch.chdir(decoy.parent)
    with Child("program", env={"PYTHONPATH": str(tmp_path)}) as child:
        yield child


def test_reports_errors_and_the_exit_come_back_and_what_is_printed_does_not(child):
    assert child.ask(b'{"port": 1}') == {"port": 1}
    with pytest.raises(StartupError, match="No such model"):
        child.ask(b'{"error": "No such model."}')
    with pytest.raises(ChildExited) as exited:
        child.ask(b'"exit"')
    assert exited.value.code == 3


def test_a_message_to_a_dead_child_tells_how_it_died(child):
    child.process.kill()
    child.process.wait()
    with pytest.raises(ChildExited) as exited:
        child.ask(b"{}")
    assert exited.value.code == -9
