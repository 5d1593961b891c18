import { setTimeout as sleep } from 'node:timers/promises';
import { send } from '../../support/client.js';
import { now } from '../history.js';
import type { Reading, Usage } from './memory-gauge.js';

export const MEGABYTE = 1e6;
/** The heap also holds compiled code, and the paths that only a fault takes are compiled late. */
export const MARGIN: Usage = { heap: 6 * MEGABYTE, external: MEGABYTE };
/** Longer than any timer that the library sets for a finished call. */
const PATIENCE = 20_000;

export interface Memory {
  base: Usage;
  peak: Usage;
  end: Usage;
}

export async function readMemory(port: number): Promise<Reading> {
  return JSON.parse((await send(port, { method: 'GET', path: '/memory', key: null })).text);
}

export function hasReturned({ base, end }: Memory): boolean {
  return end.heap <= base.heap + MARGIN.heap && end.external <= base.external + MARGIN.external;
}

/** Waits for an idle process's memory to return to `base`, but not for long. */
export async function memoryAtRest(port: number, base: Usage): Promise<Memory> {
  const { live, peak } = await readMemory(port);
  const memory = { base, peak, end: live };
  for (const limit = now() + PATIENCE; !hasReturned(memory) && now() < limit;) {
    await sleep(1000);
    memory.end = (await readMemory(port)).live;
  }
  return memory;
}
