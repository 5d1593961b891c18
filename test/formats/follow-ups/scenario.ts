// A shop that leaves each kind of outbox row, and each kind of record that follow-ups write.
import { ConflictException } from '@nestjs/common';
import type { FollowUpCall } from 'nestjs-idempotency';
import { startRoute } from '../../support/apps.js';
import { until } from '../../support/servers/process.js';
import { collect } from '../../support/shop.js';
import { down } from '../../support/tools.js';
import { ttl } from '../frozen/attempts.js';
import type { Database, Fixture, Rows } from '../frozen/fixture.js';

export type Ran = FollowUpCall & { name: string };

export interface FollowUpFixture extends Fixture {
  /** What each scenario's follow-ups were given, when the release that wrote them ran them. */
  ran: Record<string, Ran[]>;
}

export const MODULES = {
  plain: { tenant: () => 'acme' },
  encrypted: { tenant: () => 'acme', encryption: { keys: ['01'.repeat(32)] } },
};

const MAX_RESPONSE_SIZE = 200;
const soldOut = () => Promise.reject(new ConflictException('Sold out.'));
/** Only its "failed" mark is kept. */
const tooLarge = (_attempt, res) => (res.status(409), 'x'.repeat(MAX_RESPONSE_SIZE + 1));

/** What each key's work does after its charge. The runner has dealt with these. */
const CLOSED = {
  undone: down,
  'refund-failed': down,
  'closed-failure': soldOut,
  'closed-mark': tooLarge,
  held: (attempt) => attempt.step('ship', () => 1, { transactional: false }).then(down),
};

/** The runner has not seen these. */
const OPEN = {
  committed: (attempt) => attempt.afterCommit('paid', { id: 1n, at: new Date(0) }).then(() => 'ok'),
  thrown: down,
  'no-value': down,
  failure: soldOut,
  mark: tooLarge,
};

const WORK = { ...CLOSED, ...OPEN };
export const KEYS = Object.keys(WORK);
export const CLOSED_KEYS = Object.keys(CLOSED).filter((key) => key !== 'held');

export async function startShop(database: Database, module, { isRefundDown = false } = {}) {
  const checkout = async ({ attempt, res }) => {
    const charge = () => (attempt.key === 'no-value' ? down() : { for: attempt.key });
    await attempt.step('charge', charge, { transactional: false, undo: 'refund' });
    return WORK[attempt.key](attempt, res);
  };
  // The check at boot would leave its trial rows in a dump.
  const store = Object.assign(database.newStore(), { check: async () => [] });
  const app = await startRoute('Express', checkout, {
    options: { transactional: true, maxResponseSize: MAX_RESPONSE_SIZE },
    module: { ...module, store, ttl, undoAfter: 1, storeTimeout: '20s' },
  });
  const ran: Ran[] = [];
  for (const name of ['refund', 'paid']) {
    app.service.followUp<{ for: string }>(name, async (call) => {
      if (isRefundDown && call.data.for === 'refund-failed') await down();
      ran.push({ name, ...call });
    });
  }
  return Object.assign(app, { ran });
}

/** Gives the rows that the shop leaves in an empty database. */
export async function writeShop(database: Database, module): Promise<Rows> {
  await database.load({});
  const { app, send, service, ran, events } = await startShop(database, module, {
    isRefundDown: true,
  });
  for (const key of Object.keys(CLOSED)) await send({ key });
  await until('the keys to be closed', async () => {
    await service.runFollowUps();
    const hasFailed = events.some(({ type }) => type === 'follow-up-failed');
    const isHeld = events.some(({ type }) => type === 'no-return');
    return hasFailed && isHeld && ran.length === CLOSED_KEYS.length - 1;
  });
  // As if the instance had died after each answer.
  service['runtime'].followUps.stop();
  for (const key of Object.keys(OPEN)) await send({ key });
  await app.close();
  return database.dump();
}

/** Loads the rows, and runs their follow-ups. */
export async function runShop(database: Database, module, rows: Rows) {
  await database.load(rows);
  const shop = await startShop(database, module);
  await until('every follow-up', async () => {
    await shop.service.runFollowUps();
    return (await collect(shop.service.listFollowUps())).every(({ key }) => key === 'held');
  });
  shop.ran.sort((a, b) => a.key.localeCompare(b.key));
  return shop;
}

/** `data` may hold what JSON cannot, so the fixture has the rest. */
export const withoutData = (ran: Ran[]) => ran.map((call) => ({ ...call, data: null }));
