"use strict";
const byId = (id) => document.getElementById(id);
const body = document.querySelector("tbody");
const headers = [...document.querySelectorAll("th")];
const rows = [...body.rows];
const words = new Map(rows.map((row) => [row, [...row.cells].map((c) => c.textContent).join(" ").toLowerCase()]));
const collator = new Intl.Collator("en", { numeric: true });
const numberIn = (row, header) => Number(row.cells[header.cellIndex].dataset.value);

function filter() {
  const wanted = byId("search").value.toLowerCase().split(/\s+/);
  const fate = byId("fate").value;
  for (const row of rows) {
    row.hidden =
      !wanted.every((word) => words.get(row).includes(word)) ||
      (fate !== "" && row.dataset.fate !== fate) ||
      (byId("at-peak").checked && numberIn(row, byId("peak-column")) === 0);
  }
  byId("shown").value = `${rows.filter((row) => !row.hidden).length} of ${rows.length} rows`;
}

// The first click puts the largest numbers, or the first words, on top. The next one turns that round.
function sortBy(header) {
  const isNumber = header.classList.contains("number");
  const before = header.getAttribute("aria-sort");
  const descending = before ? before === "ascending" : isNumber;
  const text = (row) => row.cells[header.cellIndex].textContent;
  const compare = isNumber
    ? (a, b) => numberIn(a, header) - numberIn(b, header)
    : (a, b) => collator.compare(text(a), text(b));
  for (const other of headers) other.removeAttribute("aria-sort");
  header.setAttribute("aria-sort", descending ? "descending" : "ascending");
  body.append(...rows.sort((a, b) => (descending ? compare(b, a) : compare(a, b))));
}

for (const header of headers) header.addEventListener("click", () => sortBy(header));
for (const id of ["search", "fate", "at-peak"]) byId(id).addEventListener("input", filter);
filter();
