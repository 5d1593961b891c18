/** Student's t for a 95% interval, by degrees of freedom from 1. */
const T_95 = [
  12.71, 4.3, 3.18, 2.78, 2.57, 2.45, 2.36, 2.31, 2.26, 2.23, 2.2, 2.18, 2.16, 2.14, 2.13,
];

export function sum(values: number[]): number {
  return values.reduce((total, value) => total + value, 0);
}

export function mean(values: number[]): number {
  return sum(values) / values.length;
}

export function median(values: number[]): number {
  const sorted = values.toSorted((a, b) => a - b);
  const middle = (sorted.length - 1) / 2;
  return ((sorted[Math.floor(middle)] ?? NaN) + (sorted[Math.ceil(middle)] ?? NaN)) / 2;
}

/** The mean of independent samples and its 95% confidence interval, as `1.25 ± 0.02`. */
export function meanWithInterval(samples: number[], digits: number): string {
  const center = mean(samples);
  const freedom = samples.length - 1;
  if (freedom === 0) return center.toFixed(digits);
  const variance = sum(samples.map((sample) => (sample - center) ** 2)) / freedom;
  // Past the table its last value stands in, which errs on the wide side.
  const t = T_95[Math.min(freedom, T_95.length) - 1] ?? NaN;
  const margin = t * Math.sqrt(variance / samples.length);
  return `${center.toFixed(digits)} ± ${margin.toFixed(digits)}`;
}
