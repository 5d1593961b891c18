import { setImmediate } from 'node:timers/promises';
import { setFlagsFromString } from 'node:v8';
import { runInNewContext } from 'node:vm';
import { Redis } from 'ioredis';
import type { IdempotencyStore } from 'nestjs-idempotency/core';

/** 200 bytes as JSON. */
export const ORDER = {
  id: '0b9c7e1e-6f0a-4d0c-9d57-3f2a8f6f4c11',
  item: 'book',
  quantity: 1,
  status: 'placed',
  note: 'x'.repeat(100),
};

const closers: (() => Promise<unknown>)[] = [];

export async function closeClients(): Promise<void> {
  await Promise.all(closers.map((close) => close()));
}

/** Default options and default clients. Only the memory store's cap is raised, so that no run fills it. */
export async function createStore(kind: string, url = ''): Promise<IdempotencyStore> {
  if (kind === 'memory') {
    const { MemoryStore } = await import('nestjs-idempotency/core');
    return new MemoryStore({ maxBytes: 2 ** 32 });
  }
  const { RedisStore } = await import('nestjs-idempotency/redis');
  const client = new Redis(url);
  closers.push(() => client.quit());
  return new RedisStore(client);
}

/** Heap and external bytes after a full collection. */
export async function memoryInUse(): Promise<number> {
  setFlagsFromString('--expose-gc');
  const collect = runInNewContext('gc') as () => void;
  for (let round = 0; round < 3; round++) await setImmediate(collect());
  const { heapUsed, external } = process.memoryUsage();
  return heapUsed + external;
}

export type Figures = Record<string, string>;

export function megabytes(bytes: number): string {
  return `${(bytes / 1e6).toFixed(1)} MB`;
}

export type Row = Record<string, string | number>;

export function printTable(title: string, rows: Row[]): void {
  const columns = Object.keys(rows[0] ?? {});
  const lines = [columns, columns.map(() => '---'), ...rows.map((row) => Object.values(row))];
  console.log(`\n${title}\n\n${lines.map((cells) => `| ${cells.join(' | ')} |`).join('\n')}`);
}
