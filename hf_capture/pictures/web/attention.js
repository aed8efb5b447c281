// The attention page's controls, which switch between the grid and one head.
for (const layer of data.layers) {
  for (const head of layer.heads) Object.assign(head, { layer: layer.number, id: `${layer.number}.${head.name}` });
}
const heads = data.layers.flatMap((layer) => layer.heads).filter((head) => head.name !== "mean");
const grid = makeGrid(heads, (head) => openHead(head).then(one.focus));
const one = makeHeadView();
let [opened, gridScroll] = [null, 0];

function orderOption([value, { name, score, lack = "" }]) {
  const disabled = Boolean(score) && heads.every((head) => score(head) === undefined);
  return make("option", { value, disabled }, disabled ? name + lack : name);
}

const select = (id, text, onchange, options) => make("label", {}, `${text} `, make("select", { id, onchange }, options));
const button = (id, text, onclick) => make("button", { id, onclick }, text);
const gridControls = [select("order", "Sort by", rearrange, Object.entries(ORDERS).map(orderOption))];
const headControls = [
  button("back", "← All heads", openGrid),
  select("layer", "Layer", openPicked, data.layers.map((layer) => new Option(layer.number))),
  select("head", "Head", openPicked, []),
  make("span", {}, button("earlier", "Previous", () => step(-1)), " ", button("later", "Next", () => step(1))),
];
element("controls").append(...gridControls, ...headControls, make("label", {}, skip, " Leave out the first token"));
element("main").append(grid.node, one.node);

function showOnly(view) {
  for (const node of [grid.node, ...gridControls]) node.hidden = view !== grid;
  for (const node of [one.node, ...headControls]) node.hidden = view !== one;
}

function redraw() {
  grid.draw();
  one.draw();
}

function rearrange() {
  grid.arrange();
  redraw();
  if (!opened) element("main").scrollTop = 0;
}

function openGrid() {
  const tile = opened?.tile ?? heads.find((head) => head.layer === opened?.layer)?.tile;
  opened = null;
  showOnly(grid);
  grid.draw();
  element("main").scrollTop = gridScroll;
  tile?.focus();
  document.body.dataset.shown = "grid";
}

async function openHead(head) {
  if (!opened) gridScroll = element("main").scrollTop;
  opened = head;
  const layer = data.layers.find(({ number }) => number === head.layer);
  element("layer").value = head.layer;
  element("head").replaceChildren(...layer.heads.map(({ name }) => new Option(name, name, false, name === head.name)));
  const levels = await unpack(head);
  // The reader may have moved on meanwhile.
  if (opened !== head) return;
  if (one.node.hidden) element("main").scrollTop = 0;
  showOnly(one);
  one.show(head, levels);
  document.body.dataset.shown = head.id;
}

function openPicked() {
  const held = data.layers[element("layer").selectedIndex].heads;
  openHead(held.find((head) => head.name === element("head").value) ?? held[0]);
}

// In the grid's order, so that the best heads for a score can be looked through.
function step(direction) {
  openHead(grid.sorted.at((grid.sorted.indexOf(opened) + direction) % heads.length));
}

skip.addEventListener("change", rearrange);
document.addEventListener("keydown", (event) => event.key === "Escape" && opened && openGrid());
showOnly(grid);
grid.arrange();
inEachTheme(redraw);
if (heads.length === 1) openHead(heads[0]);
else openGrid();
grid.load().then(() => { document.body.dataset.loaded = ""; });
