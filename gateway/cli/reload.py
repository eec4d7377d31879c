"""`baton reload`"""

from typing import Any

import click
import httpx
import orjson

from gateway.cli.remote import RemoteError, printable
from gateway.reload import summary
from workers.protocol.transport import clean_secret, is_loopback

SILENCE_SECONDS = 60  # the server sends a comment every few seconds


@click.command()
@click.option("--url", default="http://127.0.0.1:8000", envvar="BATON_URL", show_default=True, help="Or BATON_URL.")
@click.option("--admin-key", envvar="BATON_ADMIN_KEY", help="The one that the server has now, or BATON_ADMIN_KEY.")
def reload(url: str, admin_key: str | None) -> None:
    """Make a running server read its config file again, and apply it with no failed request.

    If the config or a model fails to load, the old one goes on serving, and this exits with 1.
    """
    key = clean_secret(admin_key, "The admin key (--admin-key, BATON_ADMIN_KEY)")
    url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
    try:
        outcome = _follow(url, key)
    except (httpx.InvalidURL, httpx.UnsupportedProtocol, OverflowError):
        raise click.ClickException(f"{url!r} is not a server's URL. Write one like http://127.0.0.1:8000.") from None
    except (httpx.ConnectError, httpx.ConnectTimeout) as error:
        raise click.ClickException(f"No server answers at {url} ({error}). Name yours with --url.") from None
    except httpx.HTTPError:
        message = f"The connection to {url} was lost. The reload may go on: see the server's log."
        raise click.ClickException(message) from None
    except (ValueError, TypeError, KeyError):
        raise click.ClickException(f"What answers at {url} is not a Baton gateway. Check --url.") from None
    click.echo(printable(outcome))


def _follow(url: str, key: str | None) -> str:
    with httpx.stream(
        "POST",
        f"{url}/admin/reload",
        json={"stream": True},
        headers={"authorization": f"Bearer {key}"} if key else {},
        timeout=SILENCE_SECONDS,
        trust_env=not is_loopback(httpx.URL(url).host),  # a proxy can't reach this machine's loopback
    ) as response:
        if response.status_code != 200:
            raise _failure(orjson.loads(response.read()))
        for line in response.iter_lines():
            if line.startswith("data: "):
                event = orjson.loads(line.removeprefix("data: "))
                if "error" in event:
                    raise _failure(event)
                if "progress" not in event:
                    return summary(event)
                click.echo(printable(event["progress"]), err=True)
    raise ValueError("it gave no outcome")


def _failure(body: Any) -> RemoteError:
    return RemoteError(body["error"]["message"])
