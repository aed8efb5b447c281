// A table whose labels stay in view. `texts` has an item for each cell, row after row.
function addTable(texts, cellWidth, isUpright, describe) {
  const header = (scope) => (label) => make("th", { scope, title: label }, make("span", {}, spaced(label)));
  const [rows, columns] = [data.rows.map(header("row")), data.columns.map(header("col"))];
  const cells = texts.map((text) => make("td", {}, text ? make("span", {}, spaced(text)) : []));
  const cellsOf = (row) => cells.slice(row * columns.length, (row + 1) * columns.length);
  const lines = rows.map((label, row) => make("tr", {}, label, cellsOf(row)));
  const top = make("thead", { className: isUpright ? "upright" : "" }, make("tr", {}, make("th"), columns));
  const table = make("table", { role: "grid", ariaLabel: data.title }, top, make("tbody", {}, lines));
  table.style.setProperty("--cell", `${cellWidth}px`);
  element("main").append(make(
    "div",
    { className: "tabled" },
    make("h2", { className: "across" }, data.columnTitle),
    make("h2", { className: "down" }, data.rowTitle),
    make("div", { className: "scroller" }, table),
  ));

  let lit = [];
  navigable(table, cells, (index) => {
    const [row, column] = [Math.floor(index / columns.length), index % columns.length];
    lit.forEach((label) => label.classList.remove("lit"));
    lit = [rows[row], columns[column]];
    lit.forEach((label) => label.classList.add("lit"));
    say(describe(index, row, column));
  });
  return cells;
}
