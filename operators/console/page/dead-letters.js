import { button, get, post } from "./api.js";
import { address, badge, card, count, empty, facts, h, heading, json, labelled, link, notice, pager, plain, reload, searchForm, table, taskLink, when, words } from "./dom.js";

async function redrive(which) {
  const { replays, ...counts } = await post("/dead-letters/redrive", which);
  if (replays.length) location.hash = `/replays/${replays[0]}`;
  return Object.entries(counts).filter(([, n]) => n).map(([name, n]) => `${n} ${words(name)}`).join(", ") || "Nothing to redrive.";
}

const dismiss = (which) => post("/dead-letters/dismiss", which).then(({ dismissed }) => `${count(dismissed)} dismissed.`);

// A row that has been dealt with stays, so that the next one does not slide under the pointer.
export async function deadLetters({ query, kept }) {
  const found = await get("/letters", query);
  const { letters, next } = (kept.page ??= found);
  const top = h("h1", "Dead letters");
  if (!letters.length && !found.groups.length) return [top, empty("No dead letters", "Events that cannot be read, and tasks that failed, wait here to be redriven.")];
  const rows = letters.map((letter) => {
    const act = (text, work, ending) => button("button", text, "operator", async () => {
      const result = await work({ ids: [letter.id] });
      letter.ending = ending;
      return result;
    }, Boolean(letter.ending));
    return [
      link(`/dead-letters/${letter.id}`, letter.event_id ?? letter.id), words(letter.cause), plain(letter.reason), when(letter.at),
      h(".actions", letter.can_redrive && act("Redrive", redrive, "redriven"), act("Dismiss", dismiss, "dismissed"), h("span.soft", letter.ending)),
    ];
  });
  const summary = `${count(found.matching)} ${query.cause ? `of the cause “${words(query.cause)}”` : "open"}, newest first`;
  return [
    top,
    card(table(["Cause", "Agent", "Letters", ""], (kept.groups ??= found.groups).map((known) => group(known, found.groups)))),
    searchForm("/dead-letters", query, "Event ID, key or words of the reason"),
    rows.length ? card(table(["Letter", "Cause", "Reason", "When", ""], rows, letters.map(({ id }) => id))) : empty("No letter matches", "It may have been redriven or dismissed."),
    pager("/dead-letters", query, summary, next),
  ];
}

function group({ agent, cause, can_redrive: canRedrive }, now) {
  const total = now.find((own) => own.agent === agent && own.cause === cause)?.count ?? 0;
  const all = (text, work) => button("button", `${text} all`, "operator",
    () => confirm(`${text} all “${words(cause)}” letters of ${agent}? There are ${count(total)}.`) && work({ agent, cause }).finally(reload), !total);
  return [link(address("/dead-letters", { agent, cause }), words(cause)), agent, count(total), h(".actions", canRedrive && all("Redrive", redrive), all("Dismiss", dismiss))];
}

export async function deadLetter({ id }) {
  const letter = await get(`/dead-letters/${id}`);
  const which = { ids: [letter.id] };
  return [
    heading("h1", words(letter.cause),
      letter.is_redriven && badge("done", "redriven"),
      letter.dismissed_by && badge("", `dismissed by ${letter.dismissed_by}`),
      letter.can_redrive && !letter.is_redriven && button("button.primary", "Redrive", "operator", () => redrive(which)),
      letter.is_open && button("button", "Dismiss", "operator", () => dismiss(which))),
    notice("bad", plain(letter.reason)),
    card(
      facts({ Agent: letter.agent, When: when(letter.at), Position: Object.values(letter.position).join(":"), Task: letter.task_id && taskLink(letter.task_id) }),
      labelled("The original record", letter.omitted ?? json(letter.record))),
  ];
}
