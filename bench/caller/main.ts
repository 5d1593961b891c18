// One contender in a process of its own, since an AsyncLocalStorage slows every promise in its process.
import { equal } from 'node:assert/strict';
import { randomUUID } from 'node:crypto';
import { ORDER } from '../subject.js';
import { CONTENDERS } from './contenders.js';

export interface Turn {
  readonly callers: number;
  readonly milliseconds: number;
}

const [name = '', app = '', url = ''] = process.argv.slice(2);
let runs = 0;
const call = await CONTENDERS[name as keyof typeof CONTENDERS](app, url, () => (runs++, ORDER));

// A contender that is protected must have committed its first call, or it would run this one again.
const key = randomUUID();
await call(key);
await call(key);
equal(runs, name === 'unprotected' ? 2 : 1);

/** Gives the calls a second. */
async function take({ callers, milliseconds }: Turn): Promise<number> {
  let calls = (runs = 0);
  const startedAt = performance.now();
  const caller = async (): Promise<void> => {
    for (; performance.now() - startedAt < milliseconds; calls++) await call(randomUUID());
  };
  await Promise.all(Array.from({ length: callers }, caller));
  equal(runs, calls);
  return (calls / (performance.now() - startedAt)) * 1000;
}

process.on('message', (turn: Turn) => void take(turn).then((rate) => process.send?.(rate)));
process.on('disconnect', () => process.exit());
process.send?.('ready');
