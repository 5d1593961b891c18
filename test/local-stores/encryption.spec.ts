import { randomBytes } from 'node:crypto';
import { expect, it } from '@jest/globals';
import { MemoryStore } from 'nestjs-idempotency';
import { expectReplay, startContext, startRoute } from '../support/apps.js';
import { failureOf, tampered } from '../support/tools.js';

const [OLD, NEW] = [randomBytes(32), randomBytes(32)];
const UNREADABLE = { code: 'IDEMPOTENCY_RECORD_UNREADABLE' };

const instance = async (store, encryption?) =>
  (await startContext({ module: { store, encryption } })).service;

it('seals responses, values and steps, each with a nonce of its own', async () => {
  const store = new MemoryStore();
  const written: Buffer[] = [];
  const complete = (key, claim, record) => (
    written.push(record),
    store.complete(key, claim, record)
  );
  const app = await startRoute('Express', ({ attempt }) => attempt.step('secret', () => 'secret'), {
    module: { store: tampered(store, { complete }), encryption: { keys: [NEW] } },
  });
  expectReplay(await app.send(), await app.send());
  expect(Buffer.concat(written).toString('latin1')).not.toMatch(/secret|content-type/);
  expect(new Set(written.map((record) => record.toString('hex', 2, 14))).size).toBe(3);
});

it('refuses a record that was moved to another key, changed in any byte, cut short or planted in the clear', async () => {
  const store = new MemoryStore();
  const service = await instance(store, { keys: [NEW] });
  await service.execute('mine', () => 'secret', { process: 'default' });
  await (await instance(store)).execute('clear', () => 'planted', { process: 'default' });
  const sealed = ((await store.get(':default:mine')) as { record: Buffer }).record;
  const plant = async (key, record) => {
    await store.delete(`:default:${key}`);
    await store.complete(
      `:default:${key}`,
      { token: 't', fingerprint: '', lease: 1, ttl: 60_000, mayTakeOver: false },
      record,
    );
    return service.execute(key, () => 'rerun', { process: 'default' });
  };
  await expect(plant('theirs', sealed)).rejects.toMatchObject(UNREADABLE);
  for (const index of sealed.keys()) {
    await expect(
      plant('mine', Buffer.from(sealed).fill(sealed[index] ^ 1, index, index + 1)),
    ).rejects.toMatchObject(UNREADABLE);
    await expect(plant('mine', sealed.subarray(0, index))).rejects.toMatchObject(UNREADABLE);
  }
  await expect(
    service.execute('clear', () => 'rerun', { process: 'default' }),
  ).rejects.toMatchObject(UNREADABLE);
  expect(await plant('mine', sealed)).toBe('secret');
});

it('can be turned on and rotated while neighbouring releases run side by side', async () => {
  const store = new MemoryStore();
  const releases = [
    undefined,
    { keys: [OLD], plaintext: 'write' },
    { keys: [OLD.toString('hex')], plaintext: 'read' },
    { keys: [`${OLD.toString('base64')}\n`] },
    { keys: [OLD, NEW] },
    { keys: [NEW.toString('base64url'), OLD] },
    { keys: [NEW] },
  ];
  const services = await Promise.all(releases.map((encryption) => instance(store, encryption)));
  for (const [index, service] of services.entries()) {
    await service.execute(index, () => 'first', { process: 'default' });
    for (const neighbour of [services[index - 1], services[index + 1]].filter(Boolean)) {
      expect(await neighbour.execute(index, () => 'rerun', { process: 'default' })).toBe('first');
    }
  }
  expect(
    (await failureOf(services[6].execute(3, () => 'rerun', { process: 'default' }))).message,
  ).toContain('no configured encryption key');
  expect(
    (await failureOf(services[0].execute(3, () => 'rerun', { process: 'default' }))).message,
  ).toContain('it is encrypted');
});
