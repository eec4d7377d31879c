"""Baton and the installed peers in turn, on the same weights, cores and workloads."""

import json
import statistics
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

import click

from benchmarks import chart
from benchmarks.peers import entrants
from benchmarks.servers import SMOL, machine
from gateway.bench.load import BenchError

NAMES = ("single", "batch", "agent")


@click.command(help=__doc__)
@click.argument("model", default=SMOL)
@click.option("--only", multiple=True, help="Run only the entrants with these names.")
@click.option("--workload", "workloads", multiple=True, type=click.Choice(NAMES), default=NAMES)
@click.option("--requests", type=int, help="Requests for each client of single and batch, for a slow model.")
@click.option("--llama", "llamas", multiple=True, default=["llama-server"], help="Builds of llama-server to try.")
@click.option(
    "--openvino", metavar="PYTHON", help="That of an environment with openvino-genai, optimum-intel and nncf."
)
@click.option("--rounds", default=1, help="Go through all entrants this many times, and take medians.")
@click.option("--chart", "chart_path", type=click.Path(path_type=Path), help="Draw the result here, as SVG.")
def main(
    model: str,
    only: list[str],
    workloads: list[str],
    llamas: list[str],
    openvino: str | None,
    requests: int | None,
    rounds: int,
    chart_path: Path | None,
) -> None:
    speeds: dict[tuple[str, str, str], list[float]] = defaultdict(list)
    with tempfile.TemporaryDirectory() as scratch:
        for entrant in rounds * list(entrants(model, Path(scratch), requests, llamas, openvino)):
            names = [name for name in workloads if name in entrant.workloads]
            if not names or (only and entrant.name not in only):
                continue
            try:
                with entrant.start() as measure:
                    for name in names:
                        result: dict[str, Any] = measure(name)
                        speeds[entrant.name, entrant.settings, name].append(result["tokens_per_s"])
                        print(
                            json.dumps({"name": entrant.name, "settings": entrant.settings, "workload": name} | result),
                            flush=True,
                        )
            except BenchError as error:
                click.echo(f"{entrant.name} ({entrant.settings}) failed, and is left out: {error}", err=True)

    best: dict[str, dict[str, float]] = defaultdict(dict)
    for (name, _, workload), values in speeds.items():
        best[name][workload] = max(best[name].get(workload, 0), statistics.median(values))
    print(f"\nTokens/s: {model} on {machine()}\n\n| | {' | '.join(workloads)} |\n|---|{'--:|' * len(workloads)}")
    for name, row in best.items():
        print(f"| {name} | {' | '.join(f'{row[each]:.1f}' if each in row else '' for each in workloads)} |")
    if chart_path:
        chart_path.write_text(chart.draw(best, workloads, f"{model} on {machine()}"), encoding="utf-8")


if __name__ == "__main__":
    main()
