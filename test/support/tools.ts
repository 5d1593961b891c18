import { describe, it } from '@jest/globals';
import { findProgram, within } from './servers/process.js';

/** Every line that Nest has logged in this test, as `level: text`. */
export const logs: string[] = [];

const logAt = (level) => (message) => void logs.push(`${level}: ${message}`);
export const logger = { log: logAt('log'), warn: logAt('warn'), error: logAt('error') };

export const logged = (level) => logs.filter((line) => line.startsWith(level));

const cleanUps: (() => unknown)[] = [];
const gates: (() => void)[] = [];

/** Runs after the test, in reverse order. */
export function afterTest(action: () => unknown) {
  cleanUps.unshift(action);
}

/** An action that fails or hangs fails the test. The rest still run, so that nothing stays open. */
export async function cleanUp() {
  for (const open of gates.splice(0)) open();
  const errors: unknown[] = [];
  for (const action of cleanUps.splice(0)) {
    await within(`the clean-up ${String(action)}`, action, 20_000).catch((error) =>
      errors.push(error),
    );
  }
  if (errors.length > 0) throw errors[0];
}

/** Holds code at `pass()` until the test opens it. `reached` resolves when something first waits there. */
export function gate() {
  let open!: () => void;
  let arrive!: () => void;
  const opened = new Promise<void>((resolve) => (open = resolve));
  const reached = new Promise<void>((resolve) => (arrive = resolve));
  gates.push(open);
  const pass = () => {
    arrive();
    return opened;
  };
  return { open, reached, pass };
}

/** A suite that needs programs. Without them it is skipped, or under `CI=true` fails. */
export function describeWith(programs: string[], name: string, suite: () => void) {
  const missing = programs.filter((program) => !findProgram(program));
  if (missing.length === 0) return describe(name, suite);

  const advice = `${name}: install ${missing.join(' and ')} to run this (.ci/install does).`;
  if (process.env.CI === 'true') return it(name, () => Promise.reject(new Error(advice)));
  process.stderr.write(`Skipped ${advice}\n`);
  describe.skip(name, suite);
}

/** The error that a promise rejects with. */
export function failureOf(promise: Promise<unknown>) {
  return promise.then(
    (value) => Promise.reject(new Error(`Expected a failure, but got ${JSON.stringify(value)}.`)),
    (error) => error,
  );
}

/** An operation or a store method that fails. */
export const down = () => Promise.reject(new Error('down'));

export const STORE_METHODS = ['claim', 'renew', 'complete', 'release', 'get', 'delete'];

export const TRANSACTION_METHODS = [
  'completeIn',
  'insertIn',
  'commitStatus',
  'checkTransaction',
  'canJoin',
  'abortTransaction',
  'transaction',
];

/** The messages of a store's check at boot. */
export const warningsOf = async (store): Promise<string[]> =>
  (await store.check()).map(({ message }) => message);

/** `store`, with some of its methods replaced. */
export function tampered(store, replacements) {
  const methods = [...STORE_METHODS, ...TRANSACTION_METHODS].filter((name) => store[name]);
  return {
    ...Object.fromEntries(methods.map((name) => [name, store[name].bind(store)])),
    ...replacements,
  };
}

export function pretendProduction() {
  process.env.NODE_ENV = 'production';
  afterTest(() => (process.env.NODE_ENV = 'test'));
}

/** Stops the event loop as computing would, and takes no CPU from the other tests. */
export function block(milliseconds: number) {
  Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, milliseconds);
}
