"""What can be checked of `deploy/` without a container engine."""

import json
import re

from ruamel.yaml import YAML

from stepline import App
from stepline.consumers.telemetry.metrics import Metrics
from stepline.operators.local.processes import free_ports
from stepline.schemas.definitions.app import WorkerOptions
from tests.manual.pages import text_of
from tests.support.apps import app
from tests.support.handlers import echo
from tests.support.stage import ROOT
from tests.support.waiting import until

DEPLOY = ROOT / "deploy"


def test_alerts_dashboard_and_manual_name_the_metrics_that_exist():
    endings = {"counter": "_total", "histogram": "_bucket", "gauge": ""}
    families = Metrics(App.model_validate(app(handler=echo))).registry.collect()
    served = {
        family.name + endings[family.type]
        for family in families
        if family.name.startswith("stepline")
    }
    for file in (DEPLOY / "prometheus/alerts.yaml", DEPLOY / "grafana/dashboard.json"):
        named = set(re.findall(r"stepline_\w+", file.read_text()))
        assert (len(named) > 5, named - served) == (True, set())
    assert set(re.findall(r"stepline_\w+", text_of("monitor"))) == served


def test_the_grace_periods_fit_the_drain():
    deployment, _ = YAML(typ="safe").load_all(DEPLOY / "kubernetes/worker.yaml")
    in_compose = YAML(typ="safe").load(DEPLOY / "compose.yaml")["services"]["worker"][
        "stop_grace_period"
    ]
    in_kubernetes = deployment["spec"]["template"]["spec"]["terminationGracePeriodSeconds"]
    assert min(in_kubernetes, int(in_compose[:-1])) >= WorkerOptions().drain_seconds + 10


async def test_the_commands_of_the_image_and_of_compose_run_natively(stage, monkeypatch):
    monkeypatch.setenv("WEBHOOK_TOKEN", "only-for-trying-it")
    services = YAML(typ="safe").load(DEPLOY / "compose.yaml")["services"]
    await stage.cli("init", ".")
    sample = (DEPLOY / "app.yaml").read_text().replace("topic: tickets", f"topic: {stage.topic}")
    (stage.folder / "app.yaml").write_text(sample.replace("[tickets]", f"[{stage.topic}]"))
    publish, _, *rest = services["tickets"]["command"]
    assert (await stage.cli(publish, stage.topic, *rest))[0] == 0
    commands = [json.loads(re.search("^CMD (.*)", (DEPLOY / "Dockerfile").read_text(), re.M)[1])]
    commands += [services[name]["command"] for name in ("ingest", "console")]
    ports = free_ports(3)
    processes = [
        stage.command(*c, "--host", "127.0.0.1", "--port", p)
        for c, p in zip(commands, ports, strict=True)
    ]
    await processes[1].logs("listening")
    ticket = {"id": "m", "ticket": "T-3", "order": "A-100"}
    login = {"Authorization": "Bearer only-for-trying-it"}
    await stage.http.post(
        f"http://127.0.0.1:{ports[1]}/webhooks/tickets", json=ticket, headers=login
    )
    await stage.requests(3)
    await until(lambda: "#token=" in processes[2].log.read_text())
    assert [await process.terminate() for process in processes] == [0, 0, 0]
