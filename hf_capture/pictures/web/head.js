// One head: the text, lit by what a token attends to, beside a large labelled map.
const LABEL_HEIGHT = 11;
const hasPromptEnd = data.promptLength > 0 && data.promptLength < data.queries.length;

// A short text gets a label for every token, even if the map then has to scroll.
function cellSize(count) {
  return count <= 80 ? Math.max(LABEL_HEIGHT, Math.min(28, Math.floor(480 / count))) : 480 / count;
}

// A long text gets a label at round positions, with the number, since a lone token does not say where it is.
const labelStep = (cell) => (cell >= LABEL_HEIGHT ? 1 : [5, 10, 20, 50, 100].find((step) => step * cell >= 16));
const labelOf = (tokens, position, cell) => (cell >= LABEL_HEIGHT ? "" : `${position} `) + spaced(tokens[position]);

function makeMap(point) {
  const [high, wide] = [cellSize(queryCount), cellSize(keyCount)];
  const canvas = make("canvas", { id: "map" });
  const ariaLabel = "Map of this head. The arrow keys move.";
  const node = make("div", { id: "plot", tabIndex: 0, role: "application", ariaLabel }, canvas);
  Object.assign(node.style, { height: `${high * queryCount}px`, width: `${wide * keyCount}px` });
  const add = (className, style = {}) => {
    const child = node.appendChild(make("span", { className }));
    Object.assign(child.style, style);
    return child;
  };
  const nameQuery = (label, row) => {
    label.textContent = labelOf(data.queries, data.positions[row], high);
    label.style.top = `${(row + 0.5) * high}px`;
  };
  const nameKey = (label, key) => {
    label.textContent = labelOf(keyTokens, key, wide);
    label.style.left = `${(key + 0.5) * wide}px`;
  };
  for (let row = 0; row < queryCount; row += labelStep(high)) nameQuery(add("label query"), row);
  for (let key = 0; key < keyCount; key += labelStep(wide)) nameKey(add("label key"), key);
  if (hasPromptEnd) {
    const row = data.positions.findIndex((position) => position >= data.promptLength);
    if (row > 0) add("rule", { top: `${row * high}px`, borderTopWidth: "1px" });
    if (!data.keys) add("rule", { left: `${data.promptLength * wide}px`, borderLeftWidth: "1px" });
  }
  const [queryLabel, keyLabel] = [add("label query lit"), add("label key lit")];
  const band = add("band", { left: 0, right: 0, height: `${high}px` });
  const spot = add("band", { width: `${wide}px`, height: `${high}px` });

  let at = { row: 0, key: null };
  const within = (index, count) => Math.max(0, Math.min(count - 1, Math.floor(index)));
  const pointAt = (row, key) => point(within(row, queryCount), within(key, keyCount));
  node.addEventListener("mousemove", (event) => pointAt(event.offsetY / high, event.offsetX / wide));
  node.addEventListener("keydown", (event) => {
    const step = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] }[event.key];
    if (!step || event.altKey || event.metaKey) return;
    event.preventDefault();
    pointAt(at.row + step[0], at.key === null ? 0 : at.key + step[1]);
    spot.scrollIntoView({ block: "nearest", inline: "nearest" });
  });

  return {
    node,
    canvas,
    mark(row, key) {
      at = { row, key };
      nameQuery(queryLabel, row);
      nameKey(keyLabel, key ?? 0);
      band.style.top = spot.style.top = `${row * high}px`;
      spot.style.left = `${key * wide}px`;
      spot.hidden = keyLabel.hidden = key === null;
    },
  };
}

function makeHeadView() {
  const spansOf = (tokens) => tokens.map((token) => make("span", { className: "token" }, token));
  const querySpans = spansOf(data.queries);
  const keySpans = data.keys ? spansOf(data.keys) : querySpans;
  const rowSpans = data.positions.map((position) => querySpans[position]);
  const captured = new Set(rowSpans);
  querySpans.forEach((span) => span.classList.toggle("uncaptured", !captured.has(span)));
  const queries = make("div", { id: "queries", role: "group", ariaLabel: "Tokens" }, querySpans);
  if (hasPromptEnd) querySpans[data.promptLength].before(make("span", { className: "prompt-end" }, "prompt ends"));

  let [head, levels, peak, activeRow] = [null, null, data.full, queryCount - 1];
  const map = makeMap(point);
  const moveTo = navigable(queries, rowSpans, (row) => point(row, null));
  const source = data.keys ? [make("h2", {}, "The encoder's tokens"), make("div", { id: "keys" }, keySpans)] : [];
  const node = make(
    "div",
    { id: "one" },
    make("div", { id: "words" }, make("h2", {}, "Point at a token to see what it attends to"), queries, source),
    make("div", { id: "chart" }, make("h2", {}, "Each row attends to the columns"), map.node),
  );

  function point(row, key) {
    activeRow = row;
    moveTo(rowSpans[row]);
    map.mark(row, key);
    if (!levels) return;
    const own = levels.subarray(row * keyCount, (row + 1) * keyCount);
    const first = Number(skipsFirst());
    const strength = (index) => (isWeight(own[index]) ? own[index] / peak : NaN);
    keySpans.forEach((span, index) => paint(span, index < first ? 0 : strength(index)));
    const share = (index) => (isWeight(own[index]) ? percent(weightOf(own[index])) : "not a weight");
    const attended = [...own.keys()].filter((index) => index >= first && own[index]);
    const named = key === null ? attended.sort((a, b) => own[b] - own[a]).slice(0, 4) : [key];
    const parts = named.map((index) => `${placed(keyTokens, index)} ${share(index)}`);
    if (first && key === null) parts.push(`the first token ${share(0)}`);
    say(`${placed(data.queries, data.positions[row])} attends to ${parts.join(",  ") || "nothing"}\n${summary(head)}`);
  }

  function draw() {
    if (!levels || node.hidden) return;
    const picture = shrink(levels, 480, skipsFirst());
    peak = picture.peak;
    drawPixels(map.canvas, picture);
    keySpans[0].classList.toggle("skipped", skipsFirst());
    weightLegend(percent(weightOf(peak)), !picture.pixels.every(isWeight));
    point(activeRow, null);
  }

  return {
    node,
    draw,
    focus: () => rowSpans[activeRow].focus({ preventScroll: true }),
    show(chosen, unpacked) {
      [head, levels] = [chosen, unpacked];
      draw();
    },
  };
}
