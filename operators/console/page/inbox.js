import { button, get, may, post } from "./api.js";
import { badge, card, empty, facts, field, h, json, jsonText, labelled, notice, spelt, taskLink, when } from "./dom.js";

// Drawn again only while it is empty, so that no request slides under a pointer that is deciding.
export async function inbox({ live }) {
  const requests = await get("/requests");
  if (!requests.length) live();
  return [
    h(".row", h("h1.grow", "Inbox"), h("button", { onclick: () => dispatchEvent(new Event("changed")) }, "Refresh")),
    !may("approver") && notice("", "You can read these, but deciding needs the role approver."),
    requests.length ? requests.map(request) : empty("Nothing waits for a person", "Writes to approve, and writes whose result is unknown, appear here."),
    requests.length >= 50 && h("p.soft", "These are the oldest 50."),
  ];
}

function request(asked) {
  const exact = JSON.rawJSON ? json(asked.arguments) : h("pre", spelt(asked.arguments_json));
  return card(
    h(".row", h("h2", asked.tool ?? "Budget"), badge(asked.kind), h("span.soft.grow", asked.agent), taskLink(asked.task_id, asked.event_id)),
    h("p", asked.reason),
    asked.queued_count > 0 && notice("warn", `${asked.queued_count} newer event(s) of this key wait behind it. Read them first.`),
    h(".columns",
      asked.tool && labelled("Exact arguments", exact),
      asked.data != null && labelled("The reply in doubt", json(asked.data)),
      labelled("Event", json(asked.event)),
      asked.queued_events.length > 0 && labelled("Newer events", json(asked.queued_events))),
    facts({ Asked: when(asked.asked_at), Expires: when(asked.expires_at), Group: asked.group, "Idempotency key": asked.idempotency_key, "Could arrive until": when(asked.settles_at) }),
    asked.kind === "unknown_write" ? resolving(asked) : deciding(asked));
}

const answer = (asked, verb, body, typed) => post(`/tasks/${asked.task_id}/${verb}`, { request: asked.id, ...body }, typed);

function blank({ answer_schema: schema }) {
  return jsonText(Object.fromEntries((schema.required ?? []).map((name) => [name, null])));
}

function deciding(asked) {
  const name = { approval: "arguments", confirmation: "data" }[asked.kind];
  const original = name === "arguments" ? asked.arguments_json : name && (asked.data == null ? blank(asked) : jsonText(asked.data));
  const edited = h("textarea", { value: original ?? "", spellcheck: false });
  const reason = h("input.grow", { placeholder: "Reason for rejecting", ariaLabel: "Reason for rejecting" });
  const change = name && h("details", { open: name === "data" && asked.data == null }, h("summary", `Change the ${name}`), field("JSON", edited));
  function edits() {
    if (!name || edited.value === original) return {};
    const removed = name === "arguments" && Object.keys(asked.arguments).find((key) => !(key in JSON.parse(edited.value)));
    if (removed) throw new Error(`“${removed}” can be changed, but not removed. Reject the call instead.`);
    return { [name]: edited.value };
  }
  return [
    change,
    h(".row",
      button("button.primary", "Approve", "approver", () => answer(asked, "approve", {}, edits()).then(() => "Approved.")),
      reason,
      button("button", "Reject", "approver", () => answer(asked, "reject", { reason: reason.value }).then(() => "Rejected."))),
  ];
}

function resolving(asked) {
  const result = h("textarea", { value: blank(asked), spellcheck: false });
  return [
    field("Look in the other system. If it happened, fill in its result", result),
    h(".row",
      button("button.primary", "It happened", "approver", () => answer(asked, "resolve", { happened: true }, { result: result.value }).then(() => "Recorded as done.")),
      button("button", "It did not happen: send it again", "approver", () => answer(asked, "resolve", { happened: false }).then(() => "It will be sent again."))),
  ];
}
