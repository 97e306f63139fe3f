import pytest

from stepline import Agent, App, SteplineError, load_app, tool
from stepline.testing import simulate

APP = """\
allowed_hosts: [erp.example]
agents:
  triage:
    topics: [tickets]
    instructions: Costs $${PRICE}.
    model: {name: "openai:${MODEL_NAME:-small}", api_key: sk-in-the-file}
    tools: [stock]
tools:
  stock:
    effect: read
    http: GET https://erp.example/stock/{sku}
    parameters: {type: object, required: [sku]}
    contract:
      fields: {sku: /sku}
"""


def load(tmp_path, text, encoding="utf-8"):
    (tmp_path / "app.yaml").write_bytes(text.encode(encoding))
    return load_app(tmp_path / "app.yaml")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_reads_the_environment_however_it_was_saved(tmp_path, monkeypatch, encoding):
    monkeypatch.setenv("MODEL_NAME", "large")
    agent = load(tmp_path, APP.replace("\n", "\r\n"), encoding).agents["triage"]
    assert (agent.model.name, agent.instructions) == ("openai:large", "Costs ${PRICE}.")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            "topics:",
            "topcs:",
            "app.yaml:4: agents.triage.topcs: unknown key; did you mean 'topics'",
        ),
        (
            "fields:",
            "feilds:",
            "app.yaml:14: tools.stock.contract.feilds: unknown key; did you mean",
        ),
        ("/sku}", "{path: /sku, optinal: true}}", "did you mean 'optional'"),
        ("    effect: read\n", "", "app.yaml:9: tools.stock.effect: this key is required"),
        (
            ":-small",
            "",
            "app.yaml:6: agents.triage.model.name: the environment variable MODEL_NAME",
        ),
        ("openai:", "", "openai:MODEL, anthropic:MODEL"),
        ("[erp.example]", "[]", "calls erp.example; add it to allowed_hosts"),
        ("[stock]", "[stok]", "lists the tool 'stok'; defined: stock"),
        ("required: [sku]", "required: []", "'parameters' must require it"),
        ("type: object", "type: thing", "not a valid JSON Schema"),
        ("type: object", "$ref: 'https://erp.example/x'", "not a valid JSON Schema"),
        ("sku: /sku", "sku: sku", "expected a JSON Pointer, such as /sku"),
        ("    contract:\n      fields: {sku: /sku}\n", "", "or write 'contract: unchecked'"),
        (
            "effect: read",
            "effect: read\n    idempotent: true",
            "'idempotent' applies only to writes",
        ),
        ("tools: [stock]", "filter: evnt.open", "the rule uses 'evnt'"),
        ("tools: [stock]", "handler: nowhere:handle", "cannot import 'nowhere:handle'"),
        ("tools: [stock]", "start: yesterday", "expected earliest, latest, or a time"),
        (
            "api_key: sk-in-the-file",
            "api_key: sk-in-the-file, api_key: x",
            'duplicate key "api_key"',
        ),
        ("    topics", "\ttopics", "app.yaml:4: invalid YAML"),
    ],
)
def test_a_mistake_is_reported_with_its_place_and_fix(tmp_path, old, new, message):
    with pytest.raises(SteplineError) as caught:
        load(tmp_path, APP.replace(old, new))
    assert message in str(caught.value)
    assert "sk-in-the-file" not in str(caught.value)


@pytest.mark.parametrize(
    "text",
    [
        "",
        "a: &a [*a]",
        "a: " + "[" * 5000,
        "a0: &a0 [x]\n"
        + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}]\n" for n in range(40)),
        "#" * 1_100_000,
    ],
    ids=["empty", "circular", "deep", "expanding", "large"],
)
def test_a_file_past_the_limits_is_refused(tmp_path, text):
    with pytest.raises(SteplineError, match=r"app\.yaml"):
        load(tmp_path, text)


def test_the_limit_on_nesting_is_named(tmp_path):
    with pytest.raises(SteplineError, match="deeper than 64 levels"):
        load(tmp_path, "a: " + "[" * 70 + "]" * 70)


def test_a_python_tool_without_types_is_refused():
    agents = {"a": Agent(topics=["t"], instructions="Go.", model="openai:x")}
    with pytest.raises(SteplineError, match="needs a return type"):
        simulate(App(agents=agents, tools=[tool(effect="read", name="t")(lambda: 1)]), {})
