// Numbers, as people read them.

export const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;

export const percent = (share) => (share > 0 && share < 0.01 ? "<1%" : `${Math.round(share * 100)}%`);

export const rate = (number) => number.toLocaleString("en", { maximumFractionDigits: number < 100 ? 1 : 0 });

export const duration = (seconds) => (seconds < 1 ? `${rate(seconds * 1000)} ms` : `${rate(seconds)} s`);

export function size(bytes) {
  if (bytes >= 2 ** 30) return `${(bytes / 2 ** 30).toFixed(1)} GiB`;
  return bytes >= 2 ** 20 ? `${Math.round(bytes / 2 ** 20)} MiB` : `${Math.round(bytes / 2 ** 10)} KiB`;
}
