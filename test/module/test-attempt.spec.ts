import { expect, it } from '@jest/globals';
import { createTestAttempt } from 'nestjs-idempotency/testing';
import { of } from 'rxjs';
import { resumesAfterTheCharge } from '../../docs/snippets/unit-test.js';
import { startIdempotency } from '../support/plain.js';
import { down, failureOf } from '../support/tools.js';

it("passes the guide's unit test", resumesAfterTheCharge);

it('has the key, takeover and transaction that it was given, and defaults for the rest', () => {
  const fieldsOf = ({ key, takeover, tx, signal }: ReturnType<typeof createTestAttempt>) => ({
    key,
    takeover,
    tx,
    aborted: signal.aborted,
  });
  expect({
    bare: fieldsOf(createTestAttempt()),
    given: fieldsOf(createTestAttempt({ key: 'order-1', takeover: true, tx: 'tx' })),
    keyless: fieldsOf(createTestAttempt({ key: null })),
  }).toEqual({
    bare: { key: 'test-key', takeover: false, tx: undefined, aborted: false },
    given: { key: 'order-1', takeover: true, tx: 'tx', aborted: false },
    keyless: { key: undefined, takeover: false, tx: undefined, aborted: false },
  });
});

it('runs only the steps that have not finished, even if a value is undefined', async () => {
  const attempt = createTestAttempt({ steps: { charge: 'ch_1', email: undefined } });
  expect({
    charge: await attempt.step('charge', down),
    email: await attempt.step('email', down, { transactional: true }),
    inherited: await attempt.step('constructor', () => 'ran'),
  }).toEqual({ charge: 'ch_1', email: undefined, inherited: 'ran' });
});

it('gives its transaction to a transactional step alone, and refuses a step that does not say', async () => {
  const tx = { name: 'tx' };
  const attempt = createTestAttempt({ tx });
  const args = (...given: unknown[]) => given;
  expect({
    inside: await attempt.step('a', args, { transactional: true }),
    outside: await attempt.step('b', args, { transactional: false }),
    completed: await attempt.completeIn(attempt.tx, 'value'),
  }).toEqual({ inside: [tx], outside: [], completed: undefined });
  await expect(attempt.step('c', args)).rejects.toThrow('would outlive a rollback');
});

it.each<[string, (attempt) => Promise<unknown>, RegExp]>([
  ['a name used twice', (a) => a.step('a', Date).then(() => a.step('a', Date)), /used twice/],
  ['a step with no name', (a) => a.step('', Date), /takes a name/],
  ['an Observable', (a) => a.step('a', () => of(1)), /An Observable was returned/],
  ["a step's own error", (a) => a.step('a', down), /down/],
])('fails on %s, as a real attempt does', async (_name, use, message) => {
  expect({
    real: (await failureOf(startIdempotency().execute('key', use, { process: 'default' }))).message,
    test: (await failureOf(use(createTestAttempt()))).message,
  }).toEqual({ real: expect.stringMatching(message), test: expect.stringMatching(message) });
});

it('derives the key that a real attempt does, which differs by key and by name', async () => {
  const real = await startIdempotency().execute('a', (attempt) => attempt.deriveKey('charge'), {
    process: 'default',
  });
  const derive = (key, name) => createTestAttempt({ key }).deriveKey(name);
  expect(derive('a', 'charge')).toBe(real);
  expect(new Set([real, derive('b', 'charge'), derive('a', 'refund')]).size).toBe(3);
});
