import { equal } from 'node:assert/strict';
import { execFile } from 'node:child_process';
import type { Server } from 'node:http';
import type { AddressInfo } from 'node:net';
import { monitorEventLoopDelay } from 'node:perf_hooks';
import { Readable } from 'node:stream';
import { setTimeout as sleep } from 'node:timers/promises';
import { promisify } from 'node:util';
import { Controller, Module, Post, StreamableFile } from '@nestjs/common';
import { NestFactory } from '@nestjs/core';
import { FastifyAdapter } from '@nestjs/platform-fastify';
import { IdempotencyModule, Idempotent, MemoryStore } from 'nestjs-idempotency';
import { callRate, serviceOn } from './service.js';
import { median, memoryInUse, ORDER, printTable } from './subject.js';

type Figures = Record<string, string>;

const megabytes = (bytes: number): string => `${(bytes / 1e6).toFixed(1)} MB`;

export async function measureScale(): Promise<void> {
  const figures = { ...(await manyRecords()), ...(await fingerprints()), ...(await streams()) };
  printTable(
    'Scale',
    Object.entries(figures).map(([Measure, Result]) => ({ Measure, Result })),
  );
}

async function manyRecords(): Promise<Figures> {
  const ttl = 40;
  const [service, app] = await serviceOn(
    new MemoryStore({ maxBytes: 2 ** 32, cleanupInterval: '2s' }),
  );
  const base = await memoryInUse();
  const figures: Figures = {};
  let records = 0;
  const add = (count: number): Promise<number> =>
    callRate(service, `batch-${(records += count)}`, count, count, `${ttl}s`);

  const startedAt = performance.now();
  for (const size of [100_000, 1_000_000]) {
    await add(size - records);
    const rates = [];
    for (let round = 0; round < 9; round++) rates.push(await add(2000));
    figures[`A first call at ${size.toLocaleString('en')} records`] =
      `${(1e6 / median(rates)).toFixed(1)} µs`;
  }
  equal(performance.now() - startedAt < ttl * 1000, true, 'Records expired before all were in.');

  const full = await memoryInUse();
  const delay = monitorEventLoopDelay({ resolution: 1 });
  delay.enable();
  await sleep((ttl + 5) * 1000);
  delay.disable();
  figures['Event-loop delay while they are swept, p99.9 and longest'] = [
    delay.percentile(99.9),
    delay.max,
  ]
    .map((time) => `${(time / 1e6).toFixed(1)} ms`)
    .join(', ');
  figures['Memory before, full and after expiry'] = [base, full, await memoryInUse()]
    .map(megabytes)
    .join(', ');
  await app.close();
  return figures;
}

async function fingerprints(): Promise<Figures> {
  const [service, app] = await serviceOn(new MemoryStore());
  const figures: Figures = {};
  for (const bytes of [1e5, 1e6, 1e7]) {
    const fingerprint: unknown = JSON.parse(JSON.stringify(Array(bytes / 200).fill(ORDER)));
    const times = [];
    for (let round = 0; round < 15; round++) {
      const startedAt = performance.now();
      await service.execute(bytes, () => 1, { fingerprint });
      times.push(performance.now() - startedAt);
    }
    figures[`Fingerprint of ${megabytes(bytes)} of JSON`] = `${median(times).toFixed(1)} ms`;
  }
  await app.close();
  return figures;
}

async function streams(): Promise<Figures> {
  const [chunkSize, chunks] = [2 ** 16, 2 ** 14];
  let held: number[] = [];
  async function* gigabyte(): AsyncGenerator<Buffer> {
    for (let chunk = 0; chunk < chunks; chunk++) {
      // Before the first byte, just under maxResponseSize, and then along the way.
      if (chunk === 15 || chunk % 2048 === 0) held.push(await memoryInUse());
      yield Buffer.alloc(chunkSize);
    }
  }

  @Controller()
  class Downloads {
    @Post() @Idempotent() download(): StreamableFile {
      return new StreamableFile(Readable.from(gigabyte(), { objectMode: false }));
    }
  }
  @Module({ imports: [IdempotencyModule.forRoot()], controllers: [Downloads] })
  class Root {}

  const figures: Figures = {};
  for (const adapter of ['Express', 'Fastify']) {
    const options = { logger: false } as const;
    const app = await (adapter === 'Fastify'
      ? NestFactory.create(Root, new FastifyAdapter(), options)
      : NestFactory.create(Root, options));
    await app.listen(0, '127.0.0.1');
    const { port } = (app.getHttpServer() as Server).address() as AddressInfo;
    held = [];
    const flags = [
      '-s',
      '-X',
      'POST',
      '-H',
      'Idempotency-Key: large',
      '-o',
      '/dev/null',
      '-w',
      '%{size_download}',
    ];
    equal(
      Number((await promisify(execFile)('curl', [...flags, `http://127.0.0.1:${port}`])).stdout),
      chunkSize * chunks,
    );
    figures[`Most held while streaming 1 GiB on ${adapter}`] = megabytes(
      Math.max(...held) - (held[0] ?? NaN),
    );
    await app.close();
  }
  return figures;
}
