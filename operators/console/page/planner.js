// Plans a replay, and starts exactly the plan that was shown.

import { button, money, post, say } from "./api.js";
import { card, choice, count, counted, facts, field, form, h, notice, plain, table, when, words } from "./dom.js";
import { useRef, useState } from "./preact/hooks.js";

const LOCAL_TIME = /^(\d{4}-\d\d-\d\d)(?:[T ](\d\d?)(:\d\d(?::\d\d(?:\.\d+)?)?))?$/;
const ZONE = Intl.DateTimeFormat().resolvedOptions().timeZone;

// A time without a zone is the reader's own. A date alone is its whole day.
function place(text, isEnd) {
  const [, day, hour, rest] = text.trim().match(LOCAL_TIME) ?? [];
  const time = new Date(`${day}T${hour ? hour.padStart(2, "0") + rest : isEnd ? "23:59:59.999" : "00:00"}`);
  if (day && Number.isNaN(+time)) throw new Error(`“${text}” is no time. Write it as 2026-01-31 09:00.`);
  return day ? time.toISOString() : text.trim();
}

const placeShown = (text) => (/^\d{4}-.*T/.test(text) ? when(text) : /^\d+[mhd]$/.test(text) ? `${text} ago` : /^\d+$/.test(text) ? `offset ${text}` : text);

export function Planner({ agents }) {
  const [chosen, setChosen] = useState({ agent: agents[0]?.agent, mode: "shadow" });
  const [shown, setShown] = useState(null);
  const turn = useRef(0);
  async function submit({ from = "earliest", to = "latest", ...others }) {
    const own = ++turn.current;
    setShown({});
    try {
      const selection = { ...others, from: place(from), to: place(to, true) };
      const answer = await post("/replays", { selection, only_plan: true });
      if (own === turn.current) setShown({ selection, ...answer });
    } catch (error) {
      if (own === turn.current) setShown(null);
      say(error.message, true);
    }
  }
  function onInput({ target }) {
    turn.current++;
    setShown(null);
    setChosen({ ...chosen, [target.name]: target.value });
  }
  async function start() {
    const { id } = await (shown.plan_id ? post(`/replays/${shown.plan_id}/start`) : post("/replays", { selection: shown.selection }));
    if (id) location.hash = `/replays/${id}`;
    return id ? "Started." : "Redis is rebuilt.";
  }

  const versions = agents.find(({ agent }) => agent === chosen.agent)?.versions.toSorted((a, b) => a.is_deployed - b.is_deployed) ?? [];
  const versionText = (name) => `${name} (${versions.find(({ version }) => version === name).is_deployed ? "deployed" : "shadow worker"})`;
  const text = (name, defaultValue, placeholder) => h("input", { name, defaultValue, placeholder, size: 15 });
  const { plan, selection } = shown ?? {};
  return card(h("h2", "Plan a replay"),
    form("form.row", submit, { onInput },
      field("Agent", choice("agent", agents.map(({ agent }) => agent), null, null, String)),
      field("Mode", choice("mode", ["shadow", "recover", "rerun"])),
      chosen.mode === "shadow" && versions.length > 0 && field("Version", choice("version", versions.map(({ version }) => version), null, null, versionText)),
      field("From", text("from", "1d", "earliest")),
      field("To", text("to", "", "latest")),
      field("Key", text("key", "", "any")),
      field("Status", choice("status", ["completed", "insufficient_information", "failed", "cancelled"], "", "any")),
      h("button", "Show plan")),
    h("p.soft", `Give an age such as 30m, 12h or 7d, an offset, or a time such as 2026-01-31 09:00. Times are in ${ZONE}.`),
    shown && !plan && h("p.soft", "Reading the range…"),
    plan && h(".stack",
      versions.some(({ version, is_deployed: isDeployed }) => isDeployed && version === plan.version)
        && notice("", "This is the deployed version, so tasks that it ran are compared with themselves. To try a new prompt, start a shadow worker with it."),
      planned(plan, { Range: [placeShown(selection.from), " to ", placeShown(selection.to)] }),
      (plan.to_run > 0 || plan.rebuilds_redis) && h(".row", button("button.primary", "Start", "operator", start))));
}

export function planned(plan, more) {
  const [first, last] = plan.event_times ?? [];
  const fate = (text) => plain(text).replace("--key or --status", "the key or status");
  return [
    plan.rebuilds_redis && notice("bad", "Redis has lost data, and is first rebuilt from the agent's topics."),
    plan.warnings.map((warning) => notice("warn", plain(warning))),
    facts({ ...more, "Events to run": first && [when(first), " to ", when(last)], Version: plan.version }),
    plan.events.length > 0 && table(["Events", "Kind", "What happens"], plan.events.map((e) => [count(e.count), words(e.kind), fate(e.fate)])),
    h("p", plan.to_run ? `${counted(plan.to_run, "task")}, about ${count(plan.estimated_tokens)} tokens, cost ${money(plan.estimated_cost)}. ${plan.writes}` : "No event needs to run."),
  ];
}
