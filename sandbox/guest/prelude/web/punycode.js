// Punycode (RFC 3492), in which a host's label that is not ASCII is written.

const DIGITS = "abcdefghijklmnopqrstuvwxyz0123456789";

const thresholdAt = (k, bias) => Math.min(Math.max(k - bias, 1), 26);

function nextBias(step, count, isFirst) {
  let delta = Math.floor(step / (isFirst ? 700 : 2));
  delta += Math.floor(delta / count);
  let bias = 0;
  for (; delta > 455; bias += 36) delta = Math.floor(delta / 35);
  return bias + Math.floor((36 * delta) / (delta + 38));
}

export function toPunycode(label) {
  const points = Array.from(label, (character) => character.codePointAt(0));
  const basic = label.replace(/\P{ASCII}/gu, "");
  let [result, done, last, delta, bias] = [basic && `${basic}-`, basic.length, 128, 0, 72];
  for (const wanted of new Set(points.filter((point) => point > 127).sort((a, b) => a - b))) {
    delta += (wanted - last) * (done + 1);
    for (const point of points) {
      if (point < wanted) delta++;
      if (point !== wanted) continue;
      let rest = delta;
      for (let k = 36, threshold; rest >= (threshold = thresholdAt(k, bias)); k += 36) {
        result += DIGITS[threshold + ((rest - threshold) % (36 - threshold))];
        rest = Math.floor((rest - threshold) / (36 - threshold));
      }
      result += DIGITS[rest];
      bias = nextBias(delta, done + 1, done === basic.length);
      done++;
      delta = 0;
    }
    delta++;
    last = wanted + 1;
  }
  return `xn--${result}`;
}

// Gives undefined for a label that is not valid.
export function fromPunycode(label) {
  const [, basic = "", encoded] = /^xn--(?:(.+)-)?([a-z\d]+)$/.exec(label) ?? [];
  if (!encoded) return;
  const characters = [...basic];
  for (let [at, point, place, bias] = [0, 128, 0, 72]; at < encoded.length; place++) {
    let delta = 0;
    for (let k = 36, weight = 1; ; k += 36) {
      const [digit, threshold] = [DIGITS.indexOf(encoded[at++]), thresholdAt(k, bias)];
      if (digit < 0) return;
      delta += digit * weight;
      if (digit < threshold) break;
      weight *= 36 - threshold;
    }
    const count = characters.length + 1;
    point += Math.floor((place + delta) / count);
    if (!(point <= 0x10ffff)) return;
    place = (place + delta) % count;
    bias = nextBias(delta, count, characters.length === basic.length);
    characters.splice(place, 0, String.fromCodePoint(point));
  }
  return characters.join("");
}
