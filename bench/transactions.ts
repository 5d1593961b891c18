// `transactional: true` and steps, beside a hand-written inbox and DBOS.
import { fork } from 'node:child_process';
import { once } from 'node:events';
import { startMongo } from '../test/support/servers/mongodb.js';
import { MYSQL, startMysql } from '../test/support/servers/mysql.js';
import { startPostgres, type Database } from '../test/support/servers/postgres.js';
import { startProxy } from '../test/support/servers/proxy.js';
import type { CONTENDERS } from './caller/contenders.js';
import type { Turn } from './caller/main.js';
import { median } from './statistics.js';
import { printTable, type Row } from './subject.js';

/** The first of its contenders is what the others are compared with. */
type Race = [app: string, ...contenders: (keyof typeof CONTENDERS)[]];

/** The servers run with their default durability. */
const RACES: Record<string, { start(): Promise<Database>; races: Race[] }> = {
  postgres: {
    start: () => startPostgres([]),
    races: [
      ['PostgreSQL, Knex', 'inbox', 'transactional', 'unprotected'],
      ['PostgreSQL, Prisma', 'inbox', 'transactional', 'DBOS transaction'],
      ['PostgreSQL, Knex', 'DBOS steps', 'steps'],
    ],
  },
  mysql: {
    start: () => startMysql(MYSQL, []),
    races: [
      ['MySQL, Knex', 'inbox', 'transactional'],
      ['MySQL, Knex', 'steps'],
    ],
  },
  mongodb: {
    start: startMongo,
    races: [
      ['MongoDB', 'inbox', 'transactional'],
      ['MongoDB', 'steps'],
    ],
  },
};

const WARM_UP: Turn = { callers: 32, milliseconds: 3000 };
const TURN = 400;

/** `latency` is the milliseconds that a proxy adds to each round trip. With 0 there is none. */
export async function compareTransactions(
  databases: string[],
  latencies: number[],
  rounds: number,
): Promise<void> {
  for (const name of databases) {
    const rows: Row[] = [];
    const database = RACES[name];
    if (!database) throw new Error(`Write a database: ${Object.keys(RACES).join(', ')}.`);
    const server = await database.start();
    for (const latency of latencies) {
      for (const race of database.races) rows.push(...(await hold(race, server, latency, rounds)));
    }
    await server.stop();
    printTable(`Transactions and steps on ${name}`, rows);
  }
}

/** Each ratio is taken within its round, so that drift cancels out. */
async function hold(
  [app, ...names]: Race,
  server: Database,
  latency: number,
  rounds: number,
): Promise<Row[]> {
  const proxy = await startProxy(server.port);
  proxy.delay = (_bytes, forward): void => void setTimeout(forward, latency);
  const url = latency ? server.url.replace(`${server.port}`, `${proxy.port}`) : server.url;
  const contenders = [];
  for (const name of names) contenders.push(await startContender(name, app, url));

  const rows: Row[] = [];
  for (const callers of [32, 1]) {
    const results = contenders.map(() => [] as number[]);
    // The first round warms up, and opens the connections.
    for (let round = -1; round < rounds; round++) {
      for (const [index, contender] of contenders.entries()) {
        const rate = await contender.take({ callers, milliseconds: latency ? 2 * TURN : TURN });
        if (round >= 0) results[index]?.push(rate);
      }
    }
    for (const [index, own] of results.entries()) {
      const ratios = own.map((rate, round) => rate / (results[0]?.[round] ?? NaN));
      rows.push({
        App: app,
        'Added ms': latency,
        Callers: callers,
        Contender: names[index] as string,
        'Calls/s': Math.round(median(own)),
        'Of the first': `${median(ratios).toFixed(2)} (${Math.min(...ratios).toFixed(2)}–${Math.max(...ratios).toFixed(2)})`,
      });
    }
  }
  await Promise.all(contenders.map((each) => each.stop()));
  proxy.close();
  return rows;
}

async function startContender(
  ...args: string[]
): Promise<{ take(turn: Turn): Promise<number>; stop(): Promise<unknown> }> {
  const child = fork(new URL('caller/main.js', import.meta.url), args);
  const exited = once(child, 'exit');
  const failure = async (): Promise<never> => {
    await exited;
    throw new Error(`The contender ${args[0]} has failed.`);
  };
  const answer = async (): Promise<number> =>
    (await Promise.race([once(child, 'message'), failure()]))[0] as number;
  const take = (turn: Turn): Promise<number> => (child.send(turn), answer());
  await answer();
  await take(WARM_UP);
  return { take, stop: () => (child.disconnect(), exited) };
}
