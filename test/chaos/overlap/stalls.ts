import { now } from '../history.js';

const TICK = 25;
const SHORTEST = 150;

/** Reports each time that this process has stood still, by a signal or on a busy machine. Returns a way to stop. */
export function watchStalls(onStall: (from: number, to: number) => void): () => void {
  let last = now();
  const timer = setInterval(() => {
    const from = last;
    last = now();
    if (last - from > SHORTEST) onStall(from, last);
  }, TICK).unref();
  return () => clearInterval(timer);
}
