import { hash } from 'node:crypto';

/** A number from 0 up to 1 that depends on its arguments alone, so on no order of events. */
export function chance(...seed: unknown[]): number {
  return parseInt(hash('sha256', seed.join(' ')).slice(0, 12), 16) / 2 ** 48;
}
