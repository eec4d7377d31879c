"""A chat in the terminal. Answers go to standard output and all else to standard error, so that it can be piped."""

import contextlib
import sys
import time

import click

from gateway.cli.remote import Json, Remote, RemoteError, printable

HELP = "/new forgets the chat, /retry asks again, and /quit or Ctrl-D leaves. Ctrl-C stops an answer."


class Conversation:
    """The history of a chat in the terminal."""

    def __init__(self, remote: Remote, request: Json, system: str | None) -> None:
        self._remote = remote
        self._request = request  # all but the messages
        self._system = [{"role": "system", "content": system}] if system else []
        self._turns: list[tuple[str, str]] = []

    def interact(self) -> None:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  gives input() editing and history

        _note(f"{self._request['model']} at {self._remote.url}\n{HELP}")
        while True:
            try:
                if (line := input("\n> " if sys.stdout.isatty() else "").strip()) in ("/quit", "/exit"):
                    return
                self._obey(line)
            except EOFError:
                _note("")
                return
            except KeyboardInterrupt:
                _note("\nStopped. /quit or Ctrl-D leaves.")
            except RemoteError as error:
                error.show()

    def ask(self, prompt: str) -> None:
        """Print the answer as it comes. What has come stays in the history, even if it is stopped."""
        messages = list(self._system)
        for question, reply in self._turns:
            if reply:  # many templates insist that roles alternate
                messages += [{"role": "user", "content": question}, {"role": "assistant", "content": reply}]
        messages.append({"role": "user", "content": _whole(prompt)})
        answer = _Printer()
        try:
            for chunk in self._remote.chat(self._request | {"messages": messages}):
                answer.take(chunk)
        finally:
            self._turns.append((_whole(prompt), answer.text))
            answer.end_line()
        answer.sum_up()

    def _obey(self, line: str) -> None:
        if line == "/new":
            self._turns.clear()
            _note("This is a new chat.")
        elif line == "/retry" and self._turns:
            self.ask(self._turns.pop()[0])
        elif line.startswith("/") and line[1:].isalpha():
            _note(HELP)
        elif line:
            self.ask(line)


class _Printer:
    """The terminal's view of an answer as it comes."""

    def __init__(self) -> None:
        self.text = ""
        self._reasoning = False  # its last line is still open
        self._finish: str | None = None
        self._counts: list[tuple[float, int]] = []  # when each chunk came, and the tokens by then

    def take(self, chunk: Json) -> None:
        for choice in chunk["choices"]:
            if thought := choice["delta"].get("reasoning_content"):
                self._reasoning = True
                click.secho(printable(thought), dim=True, nl=False, err=True)
            if text := choice["delta"].get("content"):
                self._end_reasoning()
                self.text += text
                click.echo(printable(text), nl=False)
            self._finish = choice["finish_reason"] or self._finish
        if tokens := (chunk.get("usage") or {}).get("completion_tokens"):
            self._counts.append((time.monotonic(), tokens))

    def end_line(self) -> None:
        self._end_reasoning()
        if self.text and not self.text.endswith("\n"):
            click.echo()

    def sum_up(self) -> None:
        if self._finish == "length":
            _note("The answer reached the token limit.")
        if self._counts and sys.stdout.isatty():
            (began, first), (ended, tokens) = self._counts[0], self._counts[-1]
            speed = f", {(tokens - first) / (ended - began):.1f} tokens/s" if ended - began > 0.05 else ""
            _note(f"{tokens} token{'s' * (tokens != 1)}{speed}")

    def _end_reasoning(self) -> None:
        if self._reasoning:
            self._reasoning = False
            _note("")


def _note(text: str) -> None:
    click.secho(printable(text), dim=True, err=True)


def _whole(text: str) -> str:
    """The text as JSON can carry it: Python keeps an argument's undecodable bytes as half pairs."""
    return text.encode(errors="replace").decode()
