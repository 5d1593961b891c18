import { equal } from 'node:assert/strict';
import { execFile } from 'node:child_process';
import type { Server } from 'node:http';
import type { AddressInfo } from 'node:net';
import { Readable } from 'node:stream';
import { promisify } from 'node:util';
import { Controller, Module, Post, StreamableFile } from '@nestjs/common';
import { NestFactory } from '@nestjs/core';
import { FastifyAdapter } from '@nestjs/platform-fastify';
import { IdempotencyModule, Idempotent, MemoryStore } from 'nestjs-idempotency';
import { manyRecords } from './records.js';
import { serviceOn } from './service.js';
import { median } from './statistics.js';
import { megabytes, memoryInUse, ORDER, printTable, type Figures } from './subject.js';

export async function measureScale(): Promise<void> {
  const figures = { ...(await manyRecords()), ...(await fingerprints()), ...(await streams()) };
  printTable(
    'Scale',
    Object.entries(figures).map(([Measure, Result]) => ({ Measure, Result })),
  );
}

async function fingerprints(): Promise<Figures> {
  const [service, app] = await serviceOn(new MemoryStore());
  const figures: Figures = {};
  for (const bytes of [1e5, 1e6, 1e7]) {
    const fingerprint: unknown = JSON.parse(JSON.stringify(Array(bytes / 200).fill(ORDER)));
    const times = [];
    for (let round = 0; round < 15; round++) {
      const startedAt = performance.now();
      await service.execute(bytes, () => 1, { process: 'default', fingerprint });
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
