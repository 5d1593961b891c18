import { setTimeout as sleep } from 'node:timers/promises';
import { setFlagsFromString } from 'node:v8';
import { runInNewContext } from 'node:vm';

/** Bytes. */
export interface Usage {
  heap: number;
  external: number;
}

export interface Reading {
  /** After a forced garbage collection. */
  live: Usage;
  /** The highest since the last reading, garbage included. */
  peak: Usage;
}

/** Gives a way to read this process's memory. */
export function openGauge(): () => Promise<Reading> {
  setFlagsFromString('--expose-gc');
  const collect = runInNewContext('gc') as () => void;
  let peak = usage();
  setInterval(() => {
    const { heap, external } = usage();
    peak = { heap: Math.max(peak.heap, heap), external: Math.max(peak.external, external) };
  }, 250).unref();

  return async () => {
    // Buffers are freed a moment after the collection that finds them.
    collect();
    await sleep(50);
    collect();
    const reading = { live: usage(), peak };
    peak = reading.live;
    return reading;
  };
}

function usage(): Usage {
  const { heapUsed, external } = process.memoryUsage();
  return { heap: heapUsed, external };
}
