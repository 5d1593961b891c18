import { ok } from 'node:assert';
import { execFile } from 'node:child_process';
import { randomUUID } from 'node:crypto';
import { setTimeout as sleep } from 'node:timers/promises';
import { promisify } from 'node:util';
import { freePort, startServer, type Server } from '../test/support/servers/process.js';
import type { Stats } from './server.js';

const CONNECTIONS = 32;
const REPLAYED_KEYS = 200;

export type Traffic = 'first' | 'replay' | 'undecorated';

export interface Sample {
  perSecond: number;
  /** Milliseconds */
  p99: number;
  /** Microseconds of the server's CPU for each request */
  cpu: number;
  runs: number;
}

export async function startSubject(env: NodeJS.ProcessEnv): Promise<Server> {
  const port = await freePort();
  // Or a server that waits for its turn would collect garbage while another is measured.
  const args = ['--no-memory-reducer', 'bench/build/bench/server.js'];
  return startServer(process.execPath, port, args, {
    env: { NODE_ENV: 'production', PORT: String(port), ...env },
  });
}

export async function read<T>({ port }: Server, path: string): Promise<T> {
  return (await (await fetch(`http://127.0.0.1:${port}/${path}`)).json()) as T;
}

/** Runs wrk, and checks that first requests really ran and replays really did not. */
export async function measure(server: Server, traffic: Traffic, seconds: number): Promise<Sample> {
  const url = `http://127.0.0.1:${server.port}/${traffic === 'undecorated' ? traffic : 'orders'}`;
  // With the counter, a key is as long as a UUID.
  const prefix = randomUUID().slice(0, 23);
  if (traffic === 'replay') await record(url, prefix);

  const before = await read<Stats>(server, 'stats');
  const flags = ['-t1', `-c${CONNECTIONS}`, `-d${seconds}s`, '-s', 'bench/load.lua', url];
  const { stdout } = await promisify(execFile)('wrk', [
    ...flags,
    '--',
    prefix,
    String(traffic === 'replay' ? REPLAYED_KEYS : 0),
  ]);
  const result = JSON.parse(stdout.slice(stdout.indexOf('{'))) as Record<
    'requests' | 'seconds' | 'p99' | 'failures',
    number
  >;
  // For the requests that were in flight when wrk stopped.
  await sleep(50);
  const after = await read<Stats>(server, 'stats');

  const runs = after.runs - before.runs;
  const isRight =
    traffic === 'replay'
      ? runs === 0
      : runs >= result.requests && runs <= result.requests + CONNECTIONS;
  ok(
    isRight && result.failures === 0,
    `${traffic}: ${runs} runs and ${result.failures} failures in ${result.requests} requests`,
  );
  return {
    perSecond: result.requests / result.seconds,
    p99: result.p99,
    cpu: (after.cpu - before.cpu) / result.requests,
    runs,
  };
}

async function record(url: string, prefix: string): Promise<void> {
  const body = '{"item":"book","quantity":1,"note":"for the benchmark"}';
  const requests = Array.from({ length: REPLAYED_KEYS }, async (_, number) => {
    const headers = {
      'Content-Type': 'application/json',
      'Idempotency-Key': `${prefix}-${String(number).padStart(12, '0')}`,
    };
    const response = await fetch(url, { method: 'POST', headers, body });
    ok((await response.text()).length === 200);
  });
  await Promise.all(requests);
}
