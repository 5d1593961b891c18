import { randomBytes } from 'node:crypto';
import { MemoryStore, type IdempotencyOptions, type IdempotencyStore } from 'nestjs-idempotency';
import { startContext } from '../support/apps.js';
import { until } from '../support/servers/process.js';
import { down, failureOf, gate, tampered } from '../support/tools.js';

export const AT = { from: 'ref' } as const;
export const PAY = { process: 'pay', onAbandoned: 'reject', onConflict: 'reject' } as const;
export const LEASE = 150;
export const ORDER = { ...PAY, fingerprint: { amount: 5 } };
export const SEALED = { encryption: { keys: [randomBytes(32)] } };
export const daysLeft = async (service) =>
  Math.round(((await service.inspect('key', PAY)).expiresAt - Date.now()) / 86_400_000);

export async function collect<T>(items: AsyncIterable<T>) {
  const all: T[] = [];
  for await (const item of items) all.push(item);
  return all;
}

/** `store` as a process sees it that is about to be killed: after `die()`, none of its calls arrive. */
export function mortal(store: IdempotencyStore) {
  let isDead = false;
  const guarded = (name) => [name, (...args) => (isDead ? down() : store[name](...args))];
  const methods = Object.fromEntries(['claim', 'renew', 'complete', 'release'].map(guarded));
  return { store: tampered(store, methods), die: () => void (isDead = true) };
}

/** A live instance, and a way to have another one die in the middle of its work. */
export async function onCall(
  store: IdempotencyStore = new MemoryStore(),
  module: IdempotencyOptions = {},
) {
  const live = await startContext({ module: { ...module, store } });

  /** `work` calls `hang()` where the process dies. Resolves once the key is abandoned. */
  async function abandon(key, work: (given) => unknown = ({ hang }) => hang(), options = {}) {
    const victim = mortal(store);
    const { service } = await startContext({ module: { ...module, store: victim.store } });
    const end = gate();
    const hang = () => (victim.die(), end.pass());
    const given = { ...PAY, ...options };
    const dying = { lease: LEASE, maxRunTime: 1, ...given };
    void failureOf(service.execute(key, (attempt) => work({ attempt, hang }), dying)).catch(
      () => undefined,
    );
    await end.reached;
    await until(
      'the lease to lapse',
      async () => (await live.service.inspect(key, given))?.state === 'abandoned',
    );
  }
  return { ...live, store, abandon };
}

export const RESUME = { ...PAY, ifState: 'abandoned', keepSteps: true } as const;
export const never = () => Promise.reject(new Error('It ran again.'));
export const codeOf = async (promise) => (await failureOf(promise)).code;

/** Dies inside its second step. */
export async function halfway({ attempt, hang }) {
  await attempt.step('charge', () => 'ch_1');
  await attempt.step('ship', hang);
}

/** Throws after its first step, which gives `'ch_1'`. */
export const fail = (service, key = 'key', options = {}) =>
  failureOf(
    service.execute(key, (attempt) => attempt.step('charge', () => 'ch_1').then(down), {
      ...PAY,
      ...options,
    }),
  );

export const NOTHING_LEFT = { running: 0, unreadable: 0, unknownOwner: 0, followUps: 0 };

/** Runs the same steps, and says which of them really ran. */
export async function rerun(service, key = 'key') {
  const ran: string[] = [];
  const work = async (attempt) => {
    for (const name of ['charge', 'ship']) await attempt.step(name, () => ran.push(name));
  };
  await service.execute(key, work, PAY);
  return ran;
}
