// Attention weights: unpacking a head, and drawing it. A level is a weight's square root, as a byte.
const keyTokens = data.keys ?? data.queries;
const [queryCount, keyCount] = [data.positions.length, keyTokens.length];
const skip = make("input", { id: "skip", type: "checkbox" });
const skipsFirst = () => skip.checked;
const isWeight = (level) => level <= data.full;
const weightOf = (level) => (level / data.full) ** 2;

async function unpack(head) {
  const text = atob(head.packed);
  const bytes = new Uint8Array(text.length);
  for (let index = 0; index < text.length; index++) bytes[index] = text.charCodeAt(index);
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
  return new Uint8Array(await new Response(stream).arrayBuffer());
}

// At most `side` pixels each way. Each keeps the largest level that it covers, so a thin line survives.
// `peak` is the level that gets the full colour.
function shrink(levels, side, withoutFirst) {
  const [down, across] = [Math.ceil(queryCount / side), Math.ceil(keyCount / side)];
  const [height, width] = [Math.ceil(queryCount / down), Math.ceil(keyCount / across)];
  const pixels = new Uint8Array(width * height);
  let peak = withoutFirst ? 1 : data.full;
  for (let row = 0; row < queryCount; row++) {
    const start = Math.floor(row / down) * width;
    for (let key = withoutFirst ? 1 : 0; key < keyCount; key++) {
      const level = levels[row * keyCount + key];
      if (!level) continue;
      const pixel = start + Math.floor(key / across);
      if (level > pixels[pixel]) pixels[pixel] = level;
      if (level > peak && isWeight(level)) peak = level;
    }
  }
  return { pixels, width, height, peak };
}

function drawPixels(canvas, { pixels, width, height, peak }) {
  const image = new ImageData(width, height);
  pixels.forEach((level, index) => {
    image.data.set(isWeight(level) ? colours.positive : colours.invalid, 4 * index);
    image.data[4 * index + 3] = (255 * level) / peak;
  });
  Object.assign(canvas, { width, height }).getContext("2d").putImageData(image, 0, 0);
}

// The ramp is even in weight, and so shows that the colour follows the square root.
function weightLegend(high, hasInvalid) {
  const strengths = Array.from({ length: 21 }, (_, index) => Math.sqrt(index / 20));
  legend("weight 0%", high, strengths, ...(hasInvalid ? invalidNote("NaN, or not from 0 to 1", "") : []));
}
