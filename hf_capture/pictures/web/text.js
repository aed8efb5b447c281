// Text coloured by a number for each token.
const tokens = data.texts.flatMap((text) => text.tokens.map((token, position) => ({ token, position })));
const values = data.texts.flatMap((text) => text.values.map(Number));
const spans = [];

for (const text of data.texts) {
  const paragraph = make("p", { className: "text" });
  for (const token of text.tokens) {
    spans.push(paragraph.appendChild(make("span", { className: "token" }, token)));
    if (token.includes("↵")) paragraph.append(make("br"));
  }
  if (text.label) element("main").append(make("h2", {}, text.label));
  element("main").append(paragraph);
}
navigable(element("main"), spans, (index) => {
  say(`${quoted(tokens[index].token)} (${tokens[index].position}): ${written(values[index])}`);
});
element("status").className = "short";
say("Point at a token, or use Tab and the arrow keys, to read its value.");
inEachTheme(() => paintValues(spans, values, data.limit));
