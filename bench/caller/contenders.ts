// The ways to do one piece of work. Each counts its runs by calling `work`.
import { createRequire } from 'node:module';
import type { PrismaClient } from '@prisma/client';
import { createIdempotency } from 'nestjs-idempotency/core';
import { APPS, connectPrisma, type App } from './apps.js';

export type Call = (key: string) => Promise<unknown>;
type Start = (app: string, url: string, work: () => object) => Promise<Call>;

/** The members that are used. Only the benchmark's own package has DBOS. */
interface Dbos {
  setConfig(config: object): void;
  launch(): Promise<void>;
  registerWorkflow(fn: () => Promise<unknown>, config: { name: string }): () => Promise<unknown>;
  withNextWorkflowID(id: string, fn: () => Promise<unknown>): Promise<unknown>;
  runStep(fn: () => Promise<unknown>, config: { name: string }): Promise<unknown>;
}

interface DbosOnPrisma {
  readonly client: PrismaClient;
  runTransaction(fn: () => Promise<unknown>, config: { name: string }): Promise<unknown>;
}

const STEPS = ['reserve', 'charge', 'ship'];
const load = createRequire(import.meta.url);

export const CONTENDERS = {
  async unprotected(name, url, work) {
    const app = await open(name, url);
    return () => app.transaction((tx) => app.write(tx).then(work));
  },

  async inbox(name, url, work) {
    const app = await open(name, url);
    return (key) =>
      app.transaction(async (tx) => {
        if (!(await app.receive(tx, key))) return;
        await app.answer(tx, key, JSON.stringify(await app.write(tx).then(work)));
      });
  },

  async transactional(name, url, work) {
    const app = await open(name, url);
    const idempotency = protect(app);
    return (key) =>
      idempotency.execute(key, ({ tx }) => app.write(tx).then(work), {
        process: 'bench',
        transactional: true,
      });
  },

  'DBOS transaction'(_name, url, work) {
    const { PrismaDataSource } = load('@dbos-inc/prisma-datasource') as {
      PrismaDataSource: new (name: string, client: PrismaClient) => DbosOnPrisma;
    };
    const source = new PrismaDataSource('app', connectPrisma(url));
    const write = (): Promise<unknown> =>
      source.client.effect.create({ data: { name: 'payment' } }).then(work);
    return startDbos(url, () => source.runTransaction(write, { name: 'write' }));
  },

  async steps(name, url, work) {
    const idempotency = protect(await open(name, url));
    return (key) =>
      idempotency.execute(
        key,
        async (attempt) => {
          for (const step of STEPS) await attempt.step(step, () => step);
          return work();
        },
        { process: 'bench' },
      );
  },

  'DBOS steps': (_name, url, work) =>
    startDbos(url, async (dbos) => {
      for (const name of STEPS) await dbos.runStep(() => Promise.resolve(name), { name });
      return work();
    }),
} satisfies Record<string, Start>;

async function open(name: string, url: string): Promise<App> {
  const app = await (APPS[name] as (typeof APPS)[string])(url);
  await app.store.migrate();
  return app;
}

function protect({ store, transaction }: App): ReturnType<typeof createIdempotency> {
  return createIdempotency({ store, transactions: { run: transaction } });
}

async function startDbos(url: string, run: (dbos: Dbos) => Promise<unknown>): Promise<Call> {
  const { DBOS } = load('@dbos-inc/dbos-sdk') as { DBOS: Dbos };
  const workflow = DBOS.registerWorkflow(() => run(DBOS), { name: 'bench' });
  DBOS.setConfig({
    name: 'bench',
    systemDatabaseUrl: url,
    enableOTLP: false,
    tracingEnabled: false,
    logLevel: 'error',
  });
  await DBOS.launch();
  return (key) => DBOS.withNextWorkflowID(key, workflow);
}
