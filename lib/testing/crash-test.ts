import { randomUUID } from 'node:crypto';
import { setTimeout as sleep } from 'node:timers/promises';
import type { Call } from '../engine/call.js';
import type { HeldClaim } from '../engine/held-claim.js';
import { misuse, refuse } from '../errors.js';
import { isRunning, type Change, type Row } from '../follow-ups/entries.js';
import type { IdempotencyService } from '../idempotency.service.js';
import type { Runtime } from '../runtime.js';
import { backoffDelays, untilLapse } from '../time.js';

/** Options of `crashTest`. */
export interface CrashTestOptions {
  /** Makes one call with this key, through HTTP or the service, and does not retry it. After a crash it may reject. Required. */
  run(key: string): unknown;
  /** Throws if the app is not as it should be, whether this key's work has happened or not. Required. */
  check(key: string): unknown;
}

/** One crash that `crashTest` has tried. */
export interface CrashScenario {
  /** Such as `after the effect of the step "charge"`. */
  readonly point: string;
  readonly ending: 'the client retries' | 'the client never returns';
  readonly key: string;
}

const ENDINGS: CrashScenario['ending'][] = ['the client retries', 'the client never returns'];
/** Enough for a follow-up that throws now and then. */
const MAX_ROUNDS = 5;
const END_WAIT = 5000;

/**
 * Makes an operation die at each point where that matters, and checks what is left, once after a retry and once
 * with none. It rejects at the first crash that `check` finds fault with, and otherwise gives the `scenarios`
 * that it has tried.
 *
 * - The points are before and after each step's effect, after its value is stored, and around the commit. It calls
 *   `run` once to learn them, and then with new keys for each, so every run must take the same path.
 * - The app must be in the test's process, and get no other traffic meanwhile.
 * - It stands in for a death by throwing, so your `catch` and `finally` blocks still run.
 *
 * @example
 * ```ts
 * await crashTest(app.get(IdempotencyService), {
 *   run: (key) => post('/checkout', key),
 *   check: (key) => expectBalanced(key),
 * });
 * ```
 */
export async function crashTest(
  service: IdempotencyService,
  options: CrashTestOptions,
): Promise<{ scenarios: CrashScenario[] }> {
  const runtime = (service as unknown as { runtime?: Runtime } | undefined)?.runtime;
  if (!runtime || typeof options?.run !== 'function' || typeof options.check !== 'function') {
    throw misuse('crashTest() takes the IdempotencyService of the app, and { run, check }.');
  }
  const finish = async (call: Call, key: string, when: string): Promise<void> => {
    try {
      await runFollowUpsNow(runtime, call);
      await options.check(key);
    } catch (cause) {
      const reason = cause instanceof Error ? cause.message : String(cause);
      throw new Error(`The check fails ${when} (key ${key}).\n${reason}`, { cause });
    }
  };

  const firstKey = randomUUID();
  const { call, points } = await watch(runtime, () => options.run(firstKey));
  await finish(call, firstKey, 'with no crash');

  const scenarios: CrashScenario[] = [];
  for (const point of points) {
    for (const ending of ENDINGS) {
      const key = randomUUID();
      const send = (): Promise<unknown> =>
        Promise.allSettled([Promise.resolve(key).then((own) => options.run(own))]);
      const crashed = await watch(runtime, send, point);
      if (ending === 'the client retries') await send();
      await finish(crashed.call, key, `if the process dies ${point}, and ${ending}`);
      scenarios.push({ point, ending, key });
    }
  }
  return { scenarios };
}

/**
 * Follows the first attempt that `send` starts, and gives the points that it has passed. From `crashPoint` on,
 * each point throws, the attempt can record nothing, and its key is left abandoned.
 */
async function watch(
  runtime: Runtime,
  send: () => unknown,
  crashPoint?: string,
): Promise<{ call: Call; points: Set<string> }> {
  const { crashes } = runtime;
  if (crashes.at) throw misuse('Another crashTest() is running on this app. Run one at a time.');
  const points = new Set<string>();
  let followed: HeldClaim | undefined;
  crashes.at = (point, attempt, step): void => {
    if ((followed ??= attempt) !== attempt) return;
    points.add(point);
    if (point !== crashPoint && !attempt.isDead) return;
    attempt.isDead = true;
    if (step) step.isDead = true;
    throw refuse.claimLost(attempt.call.policy.retryAfter);
  };
  try {
    await send();
    if (followed) await waitForEnd(runtime, followed.call);
  } finally {
    crashes.at = undefined;
  }
  if (!followed) {
    throw misuse(
      'The run function of crashTest() did not reach a step, or the end of a protected handler, in this app. ' +
        'Check that it sends the key, that the call succeeds, and that it waits for the answer.',
    );
  }
  if (crashPoint !== undefined && !followed.isDead) {
    throw misuse(
      `A run of crashTest() never came to the point ${crashPoint}. Each run must take the same path, so check that earlier runs use up nothing that it needs, such as stock.`,
    );
  }
  return { call: followed.call, points };
}

async function waitForEnd({ storeClient }: Runtime, call: Call): Promise<void> {
  for (const pause of backoffDelays({ ...untilLapse(END_WAIT), interval: 2 })) {
    if ((await storeClient.get(call))?.state !== 'running') return;
    await sleep(pause);
  }
}

/** Skips `undoAfter`, and the pause after a follow-up has thrown. */
async function runFollowUpsNow({ entries, followUps, hub }: Runtime, call: Call): Promise<void> {
  const isPending = ({ entry }: Row): boolean =>
    entry.stage === 'waiting' || entry.stage === 'ready';
  const now = (row: Row): Change | undefined =>
    isPending(row) && !isRunning(row) ? { dueIn: 0 } : undefined;
  let cause: unknown;
  const failures = hub.events.subscribe((event) => {
    if (event.type === 'follow-up-failed') cause = event.cause;
  });
  try {
    for (let round = 0; followUps.isInUse; round++) {
      await followUps.runDue();
      const pending = (await entries.read(call)).filter(isPending);
      if (!pending[0]) return;
      if (round === MAX_ROUNDS) {
        const reason = cause instanceof Error ? ` ${cause.message}` : '';
        throw new Error(
          `The follow-up ${JSON.stringify(pending[0].name)} does not succeed.${reason}`,
          { cause },
        );
      }
      // Another instance has it.
      if (pending.some(isRunning)) await sleep(END_WAIT / MAX_ROUNDS);
      await entries.changeAll(call, pending, now);
    }
  } finally {
    failures.unsubscribe();
  }
}
