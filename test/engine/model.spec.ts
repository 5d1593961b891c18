import { afterEach, expect, it, jest } from '@jest/globals';
import fc from 'fast-check';
import { MemoryStore } from 'nestjs-idempotency';
import { startContext } from '../support/apps.js';
import { tampered } from '../support/tools.js';

const [LEASE, TTL] = [1000, 10_000];
const RACE = { onConflict: 'reject', lease: LEASE, ttl: `${TTL}ms` } as const;

/** The diagram in ARCHITECTURE.md, written again as plainly as can be. */
class Model {
  now = 0;
  private slot?: {
    owner?: number;
    fingerprint: string;
    takeover: boolean;
    leaseEnd: number;
    end: number;
    value?: number;
  };

  /** Results that found another attempt running, and try again with backoff. */
  private waiting: { owner: number; fingerprint: string; pause: number; due: number }[] = [];

  pass(milliseconds: number) {
    const end = this.now + milliseconds;
    for (;;) {
      const [next] = this.waiting.sort((a, b) => a.due - b.due);
      if (!next || next.due > end) break;
      this.now = next.due;
      this.waiting.shift();
      this.succeed(next.owner, next.fingerprint, Math.min(next.pause * 2, 1000));
    }
    this.now = end;
  }

  private current() {
    if (this.slot && this.slot.end <= this.now) this.slot = undefined;
    return this.slot;
  }

  get state() {
    const slot = this.current();
    if (!slot) return undefined;
    return slot.value !== undefined
      ? 'completed'
      : this.now < slot.leaseEnd
        ? 'running'
        : 'abandoned';
  }

  claim(owner: number, fingerprint: string, onAbandoned: string) {
    const [slot, state] = [this.current(), this.state];
    if (slot && slot.fingerprint !== fingerprint) return 'IDEMPOTENCY_KEY_REUSED';
    if (state === 'completed') return `replayed ${slot?.value}`;
    if (state === 'running') return 'IDEMPOTENCY_KEY_IN_USE';
    if (state === 'abandoned' && onAbandoned === 'reject') return 'IDEMPOTENCY_OUTCOME_UNKNOWN';
    this.slot = {
      owner,
      fingerprint,
      takeover: Boolean(slot),
      leaseEnd: this.now + LEASE,
      end: this.now + LEASE + TTL,
    };
    return slot ? 'took over' : 'started';
  }

  succeed(owner: number, fingerprint: string, pause = 50) {
    const slot = this.current();
    const isFree = !slot || (this.state === 'abandoned' && slot.fingerprint === fingerprint);
    if (!isFree && slot.owner !== owner) {
      if (this.state === 'running' && slot.fingerprint === fingerprint) {
        this.waiting.push({ owner, fingerprint, pause, due: this.now + pause });
      }
      return 'IDEMPOTENCY_KEY_IN_USE';
    }
    this.slot = {
      owner,
      fingerprint,
      takeover: false,
      leaseEnd: 0,
      end: this.now + TTL,
      value: owner,
    };
    return `returned ${owner}`;
  }

  fail(owner: number) {
    const slot = this.current();
    if (slot?.owner === owner) {
      this.slot = slot.takeover ? { ...slot, owner: undefined, leaseEnd: 0 } : undefined;
    }
    return 'failed';
  }
}

const command = fc.oneof(
  {
    weight: 4,
    arbitrary: fc.record({
      fingerprint: fc.constantFrom('a', 'a', 'a', 'b'),
      onAbandoned: fc.constantFrom('retry', 'retry', 'reject'),
    }),
  },
  { weight: 3, arbitrary: fc.record({ end: fc.nat(3), succeeds: fc.boolean() }) },
  { weight: 3, arbitrary: fc.record({ pass: fc.constantFrom(LEASE - 1, LEASE, LEASE, TTL) }) },
);

afterEach(() => void jest.useRealTimers());

it('follows the state diagram through any order of claim, lapse, takeover, complete and release', async () => {
  // No renewal lands, as if each attempt were in a paused process.
  const store = tampered(new MemoryStore(), { renew: () => Promise.reject(new Error('paused')) });
  const { service } = await startContext({ module: { store, ...RACE } });
  jest.useFakeTimers();
  const seen = new Set<string>();
  let keys = 0;

  const property = fc.asyncProperty(
    fc.array(command, { minLength: 10, maxLength: 40 }),
    async (commands) => {
      const [key, model] = [`key-${keys++}`, new Model()];
      const live: {
        id: number;
        fingerprint: string;
        end: (succeeds: boolean) => Promise<string>;
      }[] = [];

      const start = (id, options) =>
        new Promise<string>((started) => {
          const operation = ({ takeover }) =>
            new Promise((resolve, reject) => {
              const end = (succeeds) => (succeeds ? resolve(id) : reject(new Error()), outcome);
              live.push({ id, fingerprint: options.fingerprint, end });
              started(takeover ? 'took over' : 'started');
            });
          const outcome = service.run(key, operation, { process: 'default', ...options }).then(
            ({ value, replayed }) => `${replayed ? 'replayed' : 'returned'} ${String(value)}`,
            (error) => error.code ?? 'failed',
          );
          void outcome.then(started);
        });

      for (const [id, step] of commands.entries()) {
        if ('pass' in step) {
          model.pass(step.pass);
          await jest.advanceTimersByTimeAsync(step.pass);
        } else if ('fingerprint' in step) {
          const expected = model.claim(id, step.fingerprint, step.onAbandoned);
          expect(await start(id, { ...step })).toBe(expected);
          seen.add(expected.replace(/ \d+/, ''));
        } else if (live.length > 0) {
          const [attempt] = live.splice(step.end % live.length, 1);
          const expected = step.succeeds
            ? model.succeed(attempt.id, attempt.fingerprint)
            : model.fail(attempt.id);
          expect(await attempt.end(step.succeeds)).toBe(expected);
          seen.add(`end: ${expected.replace(/ \d+/, '')}`);
        }
        expect((await service.inspect(key))?.state).toBe(model.state);
      }
      await Promise.all(live.map(({ end }) => end(false)));
      await jest.advanceTimersByTimeAsync(2 * LEASE);
    },
  );

  await fc.assert(property, { seed: 20_261_225, numRuns: 150 });
  // Six answers to a claim and three ends, so the runs reached every move.
  expect(seen.size).toBe(9);
});
