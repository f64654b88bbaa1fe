const all = (selector, root = document) => [...root.querySelectorAll(selector)];

// Numbers sort from the largest at first, and text from A. A second click turns the order round.
function sortBy(heading) {
  const table = heading.closest("table");
  const isNumeric = heading.classList.contains("numeric");
  const was = heading.getAttribute("aria-sort");
  const descends = was ? was === "ascending" : isNumeric;
  const compare = isNumeric ? (a, b) => a.dataset.number - b.dataset.number
    : (a, b) => a.textContent.trim().localeCompare(b.textContent.trim(), "en", { numeric: true });
  const cell = (row) => row.cells[heading.cellIndex];
  for (const row of all("tbody tr", table).sort((a, b) => compare(cell(a), cell(b)) * (descends ? -1 : 1))) {
    table.tBodies[0].append(row);
  }
  for (const other of all("th", table)) other.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", descends ? "descending" : "ascending");
}

for (const heading of all("th")) heading.addEventListener("click", () => sortBy(heading));
