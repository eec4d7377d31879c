"""Has the real Codex, Claude Code and opencode each finish a tool round trip against Baton. Run it by hand, on Linux:

    npm install --prefix AGENTS @openai/codex @anthropic-ai/claude-code opencode-ai
    python -m tests.clients.coding_agents AGENTS [--overflow] [--window] [codex] [claude] [opencode]

With --overflow, the model first reads a long file again and again, until the agent asks it for a summary. With
--window, the agent is told the context's size; without, only Baton's reply can tell it to compact its history.

A scripted model with SmolLM2's tokenizer, which must be in the hub's cache, and Qwen3's template plays the answers.
Everything runs in a new network namespace that has only loopback, and each agent in an empty environment and home.
"""

import json
import os
import re
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support import scripted
from tests.support.servers import Process, Server
from tests.support.tokenizers import SMOL

MODULE = "tests.clients.coding_agents"
KEY, MODEL, CONTEXT = "sk-agents", "scripted", 32768
TASK, SECRET = "Tell me what note.txt says.", "PLUM-7"
# Two calls in turn, so that there are two later prompts to find in the cache.
COMMANDS = ["ls", "cat note.txt"]
LONG_TASK, SUMMARY = f"Study long.txt first. {TASK}", "SUMMARY: long.txt has been studied."
SHELL_TOOLS = {"exec_command": "cmd", "shell_command": "command", "Bash": "command", "bash": "command"}


class Player(scripted.ScriptedRunner):
    """A model that runs COMMANDS with the agent's shell tool, and then repeats the secret if it has seen it."""

    def launch(self, step, work):
        for _, entry in work:
            if (
                entry.request
                and TASK in (prompt := self.tokenizer.decode(entry.request.prompt))
                and "<tools>" in prompt
            ):
                print(f"turn: {entry.span.start} cached of {len(entry.request.prompt)}", flush=True)
        return super().launch(step, work)

    def script(self, request):
        prompt = self.tokenizer.decode(request.prompt)
        tool = next((name for name in SHELL_TOOLS if f'{{"name": "{name}"' in prompt), None)
        done = prompt.count("<tool_response>")
        command = COMMANDS[done] if done < len(COMMANDS) else None
        if SUMMARY in prompt:
            command = None if SECRET in prompt else COMMANDS[-1]
        elif LONG_TASK in prompt:
            command = f"head -n {200 + done} long.txt"  # agents stop a model that repeats a call
        if "summar" in prompt.rpartition("<|im_start|>user")[2] and "Line 0" in prompt and SUMMARY not in prompt:
            print("asked for a summary", flush=True)
            answer = f"<summary>{SUMMARY}</summary>"
        elif tool and command:
            call = {"name": tool, "arguments": {SHELL_TOOLS[tool]: command}}
            answer = f"<tool_call>\n{json.dumps(call)}\n</tool_call>"
        else:
            answer = f"The note says {SECRET}." if SECRET in prompt else "A note"
        thought = "" if prompt.rstrip().endswith("</think>") else "<think>\nOne step at a time.\n</think>\n\n"
        return [*self.encode(thought + answer), self.tokenizer.eos_token_id]


def play(folder):
    tokenizer = scripted.AutoTokenizer.from_pretrained(SMOL)
    tokenizer.chat_template = scripted.family_tokenizer("qwen3").chat_template
    tokenizer.save_pretrained(folder)
    scripted.CONTEXT, scripted.ScriptedRunner = CONTEXT, Player
    scripted.main("0", folder)


def codex(url, home, task, window):
    (home / ".codex").mkdir()
    (home / ".codex/config.toml").write_text(f"""
model = "{MODEL}"
model_provider = "baton"
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
{f"model_context_window = {CONTEXT}" if window else ""}

[model_providers.baton]
name = "Baton"
base_url = "{url}/v1"
env_key = "BATON_API_KEY"
""")
    return "@openai/codex-linux-*/vendor/*/*/codex", ["exec", "--skip-git-repo-check", task], {"BATON_API_KEY": KEY}


def claude(url, home, task, window):
    quiet = ("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "DISABLE_TELEMETRY", "DISABLE_AUTOUPDATER")
    env = {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_AUTH_TOKEN": KEY, "ANTHROPIC_MODEL": MODEL}
    env |= {"CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(CONTEXT), "CLAUDE_CODE_MAX_OUTPUT_TOKENS": "4096"} if window else {}
    return "@anthropic-ai/claude-code-linux-*/claude", ["-p", task], env | dict.fromkeys(quiet, "1")


def opencode(url, home, task, window):
    model = {"limit": {"context": CONTEXT, "output": 4096}} if window else {}
    provider = {"options": {"baseURL": f"{url}/v1", "apiKey": KEY}, "models": {MODEL: model}}
    config = {"model": f"baton/{MODEL}", "provider": {"baton": provider}, "autoupdate": False, "share": "disabled"}
    (home / "opencode.json").write_text(json.dumps(config))
    quiet = ("OPENCODE_DISABLE_AUTOUPDATE", "OPENCODE_DISABLE_MODELS_FETCH", "OPENCODE_DISABLE_DEFAULT_PLUGINS")
    env = {"OPENCODE_CONFIG": str(home / "opencode.json")} | dict.fromkeys(quiet, "1")
    return "opencode-linux-*/bin/opencode", ["run", task], env


AGENTS = {each.__name__: each for each in (codex, claude, opencode)}


def run(name, installed, server, task, window):
    """Whether the agent came to say the secret, which only a tool's result can have brought to the model."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        home, project = Path(folder, "home"), Path(folder, "project")
        home.mkdir(), project.mkdir()
        (project / "note.txt").write_text(SECRET)
        (project / "long.txt").write_text("".join(f"Line {at} has only words in it.\n" for at in range(300)))
        pattern, arguments, env = AGENTS[name](server.url, home, task, window)
        program = min(Path(installed, "node_modules").resolve().glob(pattern))
        env |= {"HOME": str(home), "PATH": os.defpath, "DO_NOT_TRACK": "1"}
        logged = len(server.log)
        done = subprocess.run(
            [program, *arguments], cwd=project, env=env, input="", capture_output=True, text=True, timeout=600
        )
    # After an overflow opencode goes on to the end, and then exits with 1.
    passed = f"says {SECRET}" in done.stdout and (done.returncode == 0 or task == LONG_TASK)
    print(f"{name}: {'passed' if passed else f'FAILED{os.linesep}{done.stdout}{done.stderr}'}, exit {done.returncode}")
    print(server.log[logged:])
    return passed


def report_cache(name, worker_log):
    turns = [tuple(map(int, found)) for found in re.findall(r"turn: (\d+) cached of (\d+)", worker_log)]
    if later := turns[1:]:
        share = sum(cached for cached, _ in later) / sum(length for _, length in later)
        print(f"{name}: the first prompt has {turns[0][1]} tokens, and {share:.1%} of the later ones' were cached\n")


def main(installed, *arguments):
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        inside = ["sh", "-c", 'ip link set lo up && exec "$@"', "sh", sys.executable, "-m", MODULE, installed]
        return subprocess.run(["unshare", "--map-root-user", "--net", *inside, *arguments]).returncode
    task, results = LONG_TASK if "--overflow" in arguments else TASK, []
    with (
        tempfile.TemporaryDirectory() as folder,
        Process(MODULE, "--play", folder, env={"HF_HUB_OFFLINE": "1"}) as worker,
        Server("gateway", "--worker", worker.wait_for(r"(http://\S+)\n")[1], env={"BATON_API_KEY": KEY}) as server,
    ):
        for name in [name for name in arguments if not name.startswith("--")] or AGENTS:
            logged = len(worker.log)
            results.append(run(name, installed, server, task, "--window" in arguments))
            if task == LONG_TASK:
                print(f"{name}: asked for {worker.log[logged:].count('asked for a summary')} summaries\n")
            else:
                report_cache(name, worker.log[logged:])
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(play(sys.argv[2]) if sys.argv[1] == "--play" else main(*sys.argv[1:]))
