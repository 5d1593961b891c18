import { setTimeout as sleep } from 'node:timers/promises';
import { setFlagsFromString } from 'node:v8';
import { runInNewContext } from 'node:vm';
import { now } from './history.js';

/** Megabytes. */
export interface Memory {
  heap: number;
  external: number;
}

/** The heap also holds compiled code, and the paths that only a fault takes are compiled late. */
const MARGIN: Memory = { heap: 6, external: 1 };
/** A larger program has more of those: with TypeORM on MySQL, 7 MB on top of 45 after only 300 keys. */
const CODE_SHARE = 0.2;
/** Longer than any timer that the library sets for a finished call. */
const PATIENCE = 20_000;

/** This process's memory, after a forced garbage collection. */
export async function measureMemory(): Promise<Memory> {
  setFlagsFromString('--expose-gc');
  const collect = runInNewContext('gc') as () => void;
  // Buffers are freed a moment after the collection that finds them.
  collect();
  await sleep(50);
  collect();
  const { heapUsed, external } = process.memoryUsage();
  return { heap: heapUsed / 1e6, external: external / 1e6 };
}

export function hasReturned(base: Memory, end: Memory): boolean {
  const heapMargin = Math.max(MARGIN.heap, base.heap * CODE_SHARE);
  return end.heap <= base.heap + heapMargin && end.external <= base.external + MARGIN.external;
}

/** Waits for an idle process's memory to return to `base`, but not for long. */
export async function waitForMemory(base: Memory, read: () => Promise<Memory>): Promise<Memory> {
  for (const limit = now() + PATIENCE; ; await sleep(1000)) {
    const memory = await read();
    if (hasReturned(base, memory) || now() > limit) return memory;
  }
}
