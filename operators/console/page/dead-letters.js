import { button, get, post } from "./api.js";
import { badge, card, count, empty, facts, h, heading, json, labelled, link, notice, table, taskLink, when, words } from "./dom.js";

async function redrive(which) {
  const { replays, ...counts } = await post("/dead-letters/redrive", which);
  if (replays.length) location.hash = `/replays/${replays[0]}`;
  return Object.entries(counts).filter(([, n]) => n).map(([name, n]) => `${n} ${words(name)}`).join(", ") || "Nothing to redrive.";
}

export async function deadLetters() {
  const groups = await get("/dead-letters");
  return [h("h1", "Dead letters"), groups.length ? groups.map(group) : empty("No dead letters", "Events that cannot be read, and tasks that failed, wait here to be redriven.")];
}

function group({ agent, cause, count: total, can_redrive: canRedrive, letters }) {
  const all = () => confirm(`Redrive all ${total} to ${agent}?`) && redrive({ agent, cause });
  const rows = letters.map((letter) => [
    link(`/dead-letters/${letter.id}`, letter.event_id ?? letter.id), letter.reason, when(letter.at),
    canRedrive && button("button", "Redrive", "operator", () => redrive({ ids: [letter.id] })),
  ]);
  return card(
    h(".row", h("h2", words(cause)), badge("failed", count(total)), h("span.soft.grow", agent), canRedrive && total > 1 && button("button", "Redrive all", "operator", all)),
    table(["Letter", "Reason", "When", ""], rows),
    total > letters.length && h("p.soft", `The newest ${letters.length} of ${count(total)}.`));
}

export async function deadLetter({ id }) {
  const letter = await get(`/dead-letters/${id}`);
  const { topic, partition, offset } = letter.position;
  return [
    heading("h1", words(letter.cause), letter.is_open ? button("button.primary", "Redrive", "operator", () => redrive({ ids: [letter.id] })) : badge("done", "redriven")),
    notice("bad", letter.reason),
    card(
      facts({ Agent: letter.agent, When: when(letter.at), Position: `${topic}:${partition}:${offset}`, Task: letter.task_id && taskLink(letter.task_id) }),
      labelled("The original record", letter.omitted ?? json(letter.record))),
  ];
}
