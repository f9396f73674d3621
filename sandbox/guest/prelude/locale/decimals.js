// Rounding in decimal. A number's shortest decimal form is what is rounded, so 1.005 gives 1.01.
// A decimal is {digits, point}: its digits with no zero at either end, and how many of them lie before the point.

const ZERO = { digits: "", point: 1 };

function trimmed(digits, point) {
  let start = 0;
  let end = digits.length;
  while (digits[start] === "0") start++;
  while (end > start && digits[end - 1] === "0") end--;
  return start === end ? ZERO : { digits: digits.slice(start, end), point: point - start };
}

// The text is a finite number as JavaScript writes one. Its sign is passed over.
export function toDecimal(text) {
  const mark = text.indexOf("e");
  const plain = text.slice(text[0] === "-" || text[0] === "+" ? 1 : 0, mark < 0 ? text.length : mark);
  const point = plain.indexOf(".");
  const exponent = mark < 0 ? 0 : Number(text.slice(mark + 1));
  return trimmed(plain.replace(".", ""), (point < 0 ? plain.length : point) + exponent);
}

export const shifted = ({ digits, point }, places) => (digits ? { digits, point: point + places } : ZERO);

// `dropped` is what follows the last digit kept. It is never all zeros.
function roundsAway(mode, isNegative, lastKept, dropped) {
  const isToNearest = mode.startsWith("half");
  if (isToNearest && dropped !== "5") return dropped > "5";
  const direction = isToNearest ? mode.slice(4).toLowerCase() : mode;
  if (direction === "even") return lastKept % 2 === 1;
  return direction === "expand" || direction === (isNegative ? "floor" : "ceil");
}

// Keeps `places` digits after the point, which may be fewer than none. `mode` is a value of `roundingMode`.
export function rounded(decimal, places, mode, isNegative) {
  const { digits, point } = decimal;
  const count = point + places;
  if (count >= digits.length || !digits) return decimal;
  const kept = digits.slice(0, Math.max(count, 0));
  if (!roundsAway(mode, isNegative, kept.at(-1), count < 0 ? "01" : digits.slice(count))) return trimmed(kept, point);
  const raised = `${kept.length < 16 ? Number(kept) + 1 : BigInt(kept) + 1n}`;
  return trimmed(raised, raised.length - places);
}

// Gives [the digits before the point, those after it], each padded with zeros to its least length.
export function spelled({ digits, point }, leastWhole, leastFraction) {
  const whole = point > 0 ? digits.slice(0, point).padEnd(point, "0") : "";
  const fraction = point < 0 ? "0".repeat(-point) + digits : digits.slice(point);
  return [whole.padStart(leastWhole, "0"), fraction.padEnd(leastFraction, "0")];
}
