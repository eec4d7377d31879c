"""Prometheus's files, by promtool. Each alert's case is in alerts_test.yml."""

import subprocess
from pathlib import Path

import pytest
import yaml

from tests.support.programs import program
from tests.support.servers import ROOT

CASES = Path(__file__).with_name("alerts_test.yml")


def promtool(*args):
    done = subprocess.run([program("promtool"), *args], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("folder", ["prometheus", "kubernetes/monitoring"])
def test_the_config_and_its_rules_are_valid(folder, tmp_path):
    config = (ROOT / "deploy" / folder / "prometheus.yml").read_text()
    (tmp_path / "prometheus.yml").write_text(config.replace("/secrets", str(tmp_path)))
    (tmp_path / "api-key").write_text("key")
    (tmp_path / "alerts.yml").symlink_to(ROOT / "deploy/prometheus/alerts.yml")
    promtool("check", "config", tmp_path / "prometheus.yml")


def test_each_alert_fires_when_it_should_and_no_other_does():
    promtool("test", "rules", CASES)
    (group,) = yaml.safe_load((ROOT / "deploy/prometheus/alerts.yml").read_text())["groups"]
    assert [rule["alert"] for rule in group["rules"] if f'alertname="{rule["alert"]}"' not in CASES.read_text()] == []
