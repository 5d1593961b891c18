import { randomUUID } from 'node:crypto';
import type { Redis } from 'ioredis';
import { RedisStore } from 'nestjs-idempotency/redis';
import { encodeRecord, UNDONE } from '../../../lib/engine/record.js';
import { freePort, Program, until } from '../../support/servers/process.js';
import { startProxy } from '../../support/servers/proxy.js';
import type { Adapter, Plan, SetUp } from './adapter.js';

export const LEASE = 3000;
export const RETRY_AFTER = 200;
/** A Kafka group takes several session timeouts to get over a death. */
const PATIENCE = 60_000;

export interface Subject {
  title: string;
  /** The adapter's file in `adapters/`, and its name there. */
  file: string;
  name: string;
  adapter: Adapter;
}

interface Sent {
  plan?: Plan;
  lane?: number;
  /** By default the id. */
  key?: string | null;
  messageId?: string;
}

const newClaim = (lease: number) => ({
  token: randomUUID(),
  fingerprint: '',
  lease,
  ttl: 3_600_000,
  mayTakeOver: false,
});

/** One queue of one transport, its worker processes, and what they have reported. */
export async function setStage(
  { file, name, adapter }: Subject,
  url: string,
  redis: Redis,
  setUp: SetUp,
) {
  const queue = `q${randomUUID()}`;
  const reportPort = redis.options.port!;
  const workers = new Map<number, Program>();
  const [ports, everyWorker]: [number[], Program[]] = [[], []];
  const opened = await adapter.open(url, queue, ports, setUp);
  const store = await startProxy(reportPort);
  const keys = new RedisStore(redis, { prefix: `${queue}:keys:` });

  const reported = async (type: string): Promise<{ id: string; port: number }[]> =>
    (await redis.lrange(`${queue}:reports`, 0, -1))
      .map((report) => JSON.parse(report))
      .filter((report) => report.type === type);
  const idsOf = async (type: string) => (await reported(type)).map(({ id }) => id).sort();
  const log = () => everyWorker.map(({ output }) => output).join('');
  const waitFor = (what: string, probe: () => unknown) =>
    until(what, probe, PATIENCE).catch((cause) => {
      throw new Error(`${cause.message} The workers said:\n${log().slice(-3000)}`, { cause });
    });

  const send = (id: string, { plan, lane = 0, key = id, messageId }: Sent = {}) =>
    opened.publish({ id, plan }, key ?? undefined, lane, messageId);
  const seen = (type: string, id: string, times = 1) =>
    waitFor(
      `${times} × ${type} of ${id}`,
      async () => (await idsOf(type)).filter((each) => each === id).length >= times,
    );

  async function stopWorker(port: number, signal: NodeJS.Signals) {
    ports.splice(ports.indexOf(port), 1);
    await workers.get(port)!.stop(signal);
  }

  return {
    reported,
    idsOf,
    log,
    waitFor,
    stopWorker,
    queue: opened,
    async startWorker() {
      const port = await freePort();
      const settings = { file, name, url, queue, port, reportPort, storePort: store.port };
      const worker = new Program(process.execPath, ['build/test/ecosystem/brokers/worker.js'], {
        env: {
          // kafkajs retries differently under NODE_ENV=test.
          NODE_ENV: 'production',
          SETTINGS: JSON.stringify({ ...settings, setUp, lease: LEASE, retryAfter: RETRY_AFTER }),
        },
        ready: async () => (await reported('ready')).some((report) => report.port === port),
      });
      workers.set(port, worker);
      everyWorker.push(worker);
      await worker.start();
      ports.push(port);
      return port;
    },
    send,
    seen,
    /** With one message at a time, all before this one are settled when it has run. */
    flush: () => send('last').then(() => seen('complete', 'last')),
    openGate: () => redis.set(`${queue}:gate`, 'open'),
    /** As another consumer would, which then dies. */
    claim: (key: string, lease: number) => keys.claim(`:contract:${key}`, newClaim(lease)),
    /** Writes what the follow-ups of a database store leave under a key whose work they undo. */
    undo: (key: string) => keys.complete(`:contract:${key}`, newClaim(LEASE), encodeRecord(UNDONE)),
    setOutage(isDown: boolean) {
      store.dropsRequest = () => isDown;
    },
    /** Shuts the workers down, and says what has happened. */
    async finish() {
      // RabbitMQ counts only what no consumer has, so it is asked afterwards.
      if (adapter.broker !== 'rabbitmq' && opened.countLeft) {
        await waitFor('every message to be settled', async () => !(await opened.countLeft!()));
      }
      await Promise.all([...ports].map((port) => stopWorker(port, 'SIGTERM')));
      return {
        runs: await idsOf('run'),
        effects: await idsOf('effect'),
        left: (await opened.countLeft?.()) ?? 0,
        dead: (await opened.countDead?.()) ?? 0,
      };
    },
    async close() {
      await Promise.all(everyWorker.map((worker) => worker.stop()));
      await opened.close();
      store.close();
    },
  };
}

export type Stage = Awaited<ReturnType<typeof setStage>>;
