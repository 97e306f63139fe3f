// One question for a person. Only its reader changes its size, so nothing moves under a pointer.

import { button, get, post, session } from "./api.js";
import { badge, counted, facts, h, json, jsonText, labelled, plain, taskLink, when } from "./dom.js";
import { useEffect, useRef, useState } from "./preact/hooks.js";
import { changedIn, edited, fieldsOf, schemaForm } from "./schema-form.js";

// A card that has just appeared takes no click, since that was meant for something else.
const UNREAD_MS = 400;
// By request. They outlast a change of page.
const drafts = new Map();

export const nameOf = (asked) => `${asked.task_id} ${asked.id} ${asked.asked_at}`;
export const requestCard = (item) => h(RequestCard, { key: nameOf(item.asked), item });

// `items` have the request as it was first `asked`. This adds how it stands `now`, or its `ending`.
export async function follow(items) {
  const open = items.filter((item) => !item.ending);
  if (!open.length) return;
  const tasks = await get("/inbox/standing", { tasks: [...new Set(open.map(({ asked }) => asked.task_id))] });
  for (const item of open) {
    const { requests, decisions, status } = tasks[item.asked.task_id];
    item.now = requests.find((request) => nameOf(request) === nameOf(item.asked)) ?? item.now;
    if (item.asked.id in decisions) item.ending ??= decided(decisions[item.asked.id]);
    else if (!["queued", "ready", "running", "waiting"].includes(status)) item.ending ??= `No longer open: the task is ${status}.`;
  }
}

export function decided(decision) {
  if (!decision) return "Nobody answered in time.";
  const { by, happened, approved, reason, arguments: changes } = decision;
  if (happened != null) return `${by} said that it ${happened ? "happened" : "did not happen"}.`;
  return approved ? `Approved by ${by}${changes ? ", with changes" : ""}.` : `Rejected by ${by}${reason ? `: ${reason}` : "."}`;
}

function warnings({ queued_count: queued, same_write_by: doneBy, same_write_requests: others, task_id: own }) {
  return [
    doneBy && doneBy !== own && [taskLink(doneBy, "Another task"), " has made this write, so approving sends nothing. "],
    others > 0 && !doneBy && `This write is also in ${counted(others, "other request")}. Only the first that is approved is sent. `,
    queued > 0 && `${counted(queued, "newer event")} of this key: read ${queued > 1 ? "them" : "it"} first. `,
  ].filter(Boolean);
}

function RequestCard({ item }) {
  const { asked, ending } = item;
  const [, redraw] = useState();
  const [isFresh, setFresh] = useState(true);
  const element = useRef();
  useEffect(() => void setTimeout(() => setFresh(false), UNREAD_MS), []);
  if (!drafts.has(nameOf(asked))) drafts.set(nameOf(asked), { edits: {}, reason: "" });
  const draft = drafts.get(nameOf(asked));
  const update = (changes) => redraw({ ...Object.assign(draft, changes) });

  const isDoubt = asked.kind === "unknown_write";
  const subject = { approval: "arguments", confirmation: "data", unknown_write: "result" }[asked.kind];
  const value = { arguments: asked.arguments, data: asked.data }[subject] ?? undefined;
  const fields = subject ? fieldsOf(asked.answer_schema ?? {}, value) : [];
  const changed = changedIn(fields, draft.edits);
  const given = () => (changed.length || value === undefined ? { [subject]: edited(fields, draft.edits, value ?? {}) } : {});
  const isForeign = asked.group && session.user.groups && !session.user.groups.includes(asked.group);
  const isLocked = isFresh || Boolean(ending || isForeign);

  const answer = (selector, text, verb, body) => button(selector, text, "approver", async () => {
    try {
      const decision = body();
      await post(`/tasks/${asked.task_id}/${verb}`, { request: asked.id, ...decision });
      item.ending = decided({ ...decision, by: session.user.name, approved: verb === "approve" });
    } catch (error) {
      if (error.status !== 400) throw error;
      await follow([item]); // A colleague may have been quicker.
      if (!item.ending) throw error;
    }
    if (element.current?.contains(document.activeElement)) element.current.focus({ preventScroll: true });
    redraw({});
    return item.ending;
  }, isLocked);

  const reason = h("input.grow.reason", {
    value: draft.reason, placeholder: "Reason for rejecting", "aria-label": "Reason for rejecting", disabled: isLocked,
    onInput: ({ target }) => update({ reason: target.value }),
  });
  const controls = isDoubt
    ? [answer("button.primary", "It happened", "resolve", () => ({ happened: true, ...given() })),
      answer("button", "It did not happen: send it again", "resolve", () => ({ happened: false }))]
    : [answer("button.primary", "Approve", "approve", () => (subject ? given() : {})), reason,
      answer("button", "Reject", "reject", () => ({ reason: draft.reason }))];
  const live = [
    isForeign && `Only the group ${asked.group} may decide this. `,
    changed.length > 0 && value !== undefined && `Changed: ${changed.map((own) => `${own.name} to ${jsonText(draft.edits[own.id]).slice(1, -1).slice(0, 60)}`).join(", ")}. `,
    // An edit may change the business key, and with it which write this is.
    warnings({ ...(item.now ?? asked), ...(changed.length ? { same_write_by: null, same_write_requests: 0 } : {}) }),
    (item.now?.queued_count ?? 0) > asked.queued_count && taskLink(asked.task_id, "Open the task to see what is new."),
  ];

  return h(`section.card.request.${ending ? "ended" : ""}`, { ref: element, tabIndex: -1, id: nameOf(asked).replaceAll(" ", "_"), "aria-label": asked.event_id },
    h(".row", h("h2", asked.tool ?? "Budget"), badge(asked.kind), h("span.soft.grow", asked.agent), taskLink(asked.task_id, asked.event_id)),
    h("p", plain(asked.reason)),
    h(".columns",
      asked.tool && labelled(changed.length && subject === "arguments" ? "Arguments before your changes" : "Exact arguments", json(asked.arguments)),
      asked.data != null && labelled("The reply in doubt", json(asked.data)),
      labelled("Event", json(asked.event)),
      asked.joined_events.length > 0 && labelled("Later events of this task", json(asked.joined_events)),
      asked.queued_events.length > 0 && labelled("Newer events", json(asked.queued_events))),
    facts({ Key: asked.key, Asked: when(asked.asked_at), Expires: when(asked.expires_at), Group: asked.group, "Idempotency key": isDoubt && asked.idempotency_key, "Could arrive until": when(asked.settles_at) }),
    subject && h("details", { open: draft.isOpen ?? value === undefined, onToggle: ({ target }) => (draft.isOpen = target.open) },
      h("summary", isDoubt ? "Look in the other system. If it happened, fill in its result" : `Change the ${subject}`),
      schemaForm(fields, draft.edits, (id, text) => update({ edits: { ...draft.edits, [id]: text } }), Boolean(ending))),
    h(".decision", h(".row", controls), h("p.standing", { role: "status" }, ending ? h("b", ending) : live)));
}

// No key decides by itself: each moves the focus, and Enter then presses the button.
const TARGETS = { a: "button.primary", r: ".reason", e: "details :is(input, textarea, select):enabled" };

addEventListener("keydown", (event) => {
  const current = document.activeElement.closest(".request");
  if (event.key === "Escape") return (current ?? document.querySelector("main")).focus({ preventScroll: true });
  if (event.key === "Enter" && event.target.matches(".reason")) return event.target.nextElementSibling.click();
  if (event.ctrlKey || event.metaKey || event.altKey || event.target.matches("input, textarea, select")) return;
  const cards = [...document.querySelectorAll(".request")].filter((card) => card === current || !card.matches(".ended"));
  const step = { j: 1, k: -1 }[event.key];
  if (current && event.key === "e") current.querySelector("details")?.setAttribute("open", "");
  const target = step ? cards[Math.max(cards.indexOf(current) + step, 0)]
    : event.key === "/" ? document.querySelector("input[type=search]")
    : Object.hasOwn(TARGETS, event.key) && current?.querySelector(TARGETS[event.key]);
  if (!target) return;
  event.preventDefault();
  target.focus();
  target.scrollIntoView({ block: "nearest" });
});
