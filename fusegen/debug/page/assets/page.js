// A "work" is what the right pane shows: a kernel or a call.
const byId = (id) => document.getElementById(id);
const tabs = all("[role=tab]");
const lists = all("[role=listbox]");
const rows = all("[role=option]");
const nodes = new Map(all("[data-node]").map((row) => [row.dataset.node, row]));
const worksOf = (row) => row.dataset.works.split(" ").filter(Boolean);
const chipOf = (work) => byId(`work-${work}`).querySelector(".chip");
const tabOf = (key) => tabs.find((tab) => tab.getAttribute("aria-controls") === key);
const NO_WORK = "Nothing runs for this: it makes a view or a size, or its result is not needed.";

let marked = null;

// Each list is one stop for the Tab key, and the arrow keys move within it.
function makeTabStop(item, items) {
  for (const other of items) other.tabIndex = other === item ? 0 : -1;
}

// Brings the selection into view in each list, except the one that the user is in, with as many lit rows as fit.
function reveal(except) {
  for (const list of lists.filter((list) => !list.contains(except))) {
    const chosen = list.querySelector("[aria-selected=true].lit") ?? list.querySelector("[aria-selected=true]");
    const lit = all(".lit", list);
    const first = chosen ?? lit[0] ?? list.querySelector("[role=option]");
    if (!first) continue;
    makeTabStop(first, all("[role=option]", list));
    const origin = list.getBoundingClientRect().top - list.scrollTop;
    const span = (row) => ["top", "bottom"].map((side) => row.getBoundingClientRect()[side] - origin);
    const [spans, needed] = [lit.map(span), span(first)];
    const shows = (top, [start, stop]) => start >= top && stop <= top + list.clientHeight;
    const score = (top) => (chosen && !shows(top, needed) ? -1 : spans.filter((each) => shows(top, each)).length);
    const tops = [list.scrollTop, needed[0] - list.clientHeight / 3, ...spans.map(([start]) => start - 4)];
    list.scrollTop = tops.reduce((best, top) => (score(top) > score(best) ? top : best));
  }
}

function openTab(tab) {
  for (const other of tabs) {
    other.setAttribute("aria-selected", other === tab);
    byId(other.getAttribute("aria-controls")).hidden = other !== tab;
  }
  makeTabStop(tab, tabs);
  reveal(null);
}

function show(work) {
  for (const article of all("article")) article.hidden = article.id !== `work-${work}`;
  for (const chip of all("#choices .chip")) chip.setAttribute("aria-current", chip.dataset.work === work);
  for (const row of all("tbody tr")) row.setAttribute("aria-current", all(".chip", row).some((chip) => chip.dataset.work === work));
  for (const row of rows) row.classList.toggle("lit", worksOf(row).includes(work));
  if (work) byId("program").style.setProperty("--lit", getComputedStyle(chipOf(work)).getPropertyValue("--tint"));
  byId("work").scrollTo(0, 0);
}

// Marks a row, or none, with its counterparts in the other list, and offers every work that computes it.
function mark(row) {
  marked = row;
  const isMarked = (other) => other === row || (Boolean(row?.dataset.line) && other.dataset.line === row.dataset.line
    && !(row.dataset.node && other.dataset.node));
  for (const other of rows) other.setAttribute("aria-selected", isMarked(other));
  const chips = row ? worksOf(row).flatMap((work) => [chipOf(work).cloneNode(true), " "]) : [];
  const message = chips.length ? "Computed in: " : row ? NO_WORK : "Pick a line, a node or a kernel.";
  byId("choices").replaceChildren(message, ...chips);
}

function pick(row) {
  mark(row);
  show(row.dataset.first);
  makeTabStop(row, all("[role=option]", row.closest("[role=listbox]")));
  reveal(row);
}

function follow(link) {
  const isPlace = link.classList.contains("place");
  if (!link.closest("#choices")) mark(nodes.get(link.dataset.to));
  show(link.dataset.work);
  reveal(null);
  if (isPlace) {
    openTab(tabOf("program"));
    document.querySelector("#source [aria-selected=true]")?.focus({ preventScroll: true });
  }
}

// The address holds the tab, the work, and the marked node or line, so that reload and Back keep them.
function remember(replaces) {
  const place = marked?.dataset.node ? { node: marked.dataset.node } : marked ? { line: marked.dataset.line } : {};
  const address = `#${new URLSearchParams({
    tab: document.querySelector("[role=tab][aria-selected=true]").getAttribute("aria-controls"),
    work: document.querySelector("article:not([hidden]) .chip")?.dataset.work ?? "",
    ...place,
  })}`;
  if (address !== location.hash) history[replaces ? "replaceState" : "pushState"](null, "", address);
}

function restore() {
  const asked = new URLSearchParams(location.hash.slice(1));
  const line = all("#source [role=option]").find((row) => row.dataset.line === asked.get("line"));
  const slowest = document.querySelector("#time .chip")?.dataset.work;
  mark(nodes.get(asked.get("node")) ?? line ?? null);
  show(asked.get("work") === "" ? undefined : byId(`work-${asked.get("work")}`) ? asked.get("work") : slowest);
  openTab(tabOf(asked.get("tab")) ?? tabs[0]);
}

const ACTIONS = { "[role=tab]": openTab, "[role=option]": pick, "[data-work]": follow };

document.addEventListener("click", (event) => {
  for (const [selector, act] of Object.entries(ACTIONS)) {
    const target = event.target.closest(selector);
    if (!target || event.ctrlKey || event.metaKey) continue;
    event.preventDefault();
    act(target);
    remember(!event.isTrusted); // the arrow keys leave no trail
  }
});

const MOVES = {
  tablist: { ArrowLeft: -1, ArrowRight: 1, Home: -Infinity, End: Infinity },
  listbox: { ArrowUp: -1, ArrowDown: 1, Home: -Infinity, End: Infinity, Enter: 0, " ": 0 },
};

document.addEventListener("keydown", (event) => {
  const group = event.target.closest("[role=tablist], [role=listbox]");
  const move = MOVES[group?.getAttribute("role")]?.[event.key];
  if (move === undefined || event.altKey || event.ctrlKey || event.metaKey) return;
  event.preventDefault();
  const items = all("[role=tab], [role=option]", group);
  const next = items[Math.max(0, Math.min(items.length - 1, items.indexOf(event.target) + move))];
  next?.focus({ preventScroll: true });
  next?.click();
  const left = group.scrollLeft;
  next?.scrollIntoView({ block: "nearest" });
  group.scrollLeft = left;
});

window.addEventListener("popstate", restore);
restore();
