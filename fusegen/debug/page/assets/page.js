// A "work" is what the right pane shows: a kernel or a call.
const byId = (id) => document.getElementById(id);
const tabs = all("[role=tab]");
const lists = all("[role=listbox]");
const rows = all("[role=option]");
const nodes = new Map(all("[data-node]").map((row) => [row.dataset.node, row]));
const worksOf = (row) => row.dataset.works.split(" ").filter(Boolean);
const chipOf = (work) => byId(`work-${work}`).querySelector(".chip");
const NO_WORK = "Nothing runs for this: it makes a view or a size, or its result is not needed.";

// Each list is one stop for the Tab key, and the arrow keys move within it.
function makeTabStop(item, items) {
  for (const other of items) other.tabIndex = other === item ? 0 : -1;
}

// Brings the selection into view in each list, except the one that the user is in.
function reveal(except) {
  for (const list of lists.filter((list) => !list.contains(except))) {
    const choices = ["[aria-selected=true].lit", "[aria-selected=true]", ".lit", "[role=option]"];
    const row = choices.map((selector) => list.querySelector(selector)).find(Boolean);
    if (!row) continue;
    makeTabStop(row, all("[role=option]", list));
    const [inner, outer] = [row.getBoundingClientRect(), list.getBoundingClientRect()];
    if (inner.top < outer.top || inner.bottom > outer.top + list.clientHeight) {
      list.scrollTop += inner.top - outer.top - list.clientHeight / 3;
    }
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
  for (const row of rows) row.classList.toggle("lit", worksOf(row).includes(work));
  if (work) byId("program").style.setProperty("--lit", getComputedStyle(chipOf(work)).getPropertyValue("--tint"));
  byId("work").scrollTo(0, 0);
}

// Marks a row, or none, with its counterparts in the other list, and offers every work that computes it.
function mark(row) {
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
    openTab(tabs[0]);
    document.querySelector("#source [aria-selected=true]")?.focus({ preventScroll: true });
  }
}

const ACTIONS = { "[role=tab]": openTab, "[role=option]": pick, "[data-work]": follow };

document.addEventListener("click", (event) => {
  for (const [selector, act] of Object.entries(ACTIONS)) {
    const target = event.target.closest(selector);
    if (!target) continue;
    event.preventDefault();
    act(target);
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

mark(null);
show(document.querySelector("article .chip")?.dataset.work);
openTab(tabs[0]);
