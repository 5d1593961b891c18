// Tries the manual's Prisma recipe. Prisma is 300 MB, so it is installed here and is no dependency.
import { deepStrictEqual, rejects } from 'node:assert';
import { execFileSync } from 'node:child_process';
import { writeFileSync } from 'node:fs';
import { createRequire } from 'node:module';
import { join } from 'node:path';
import { NestFactory } from '@nestjs/core';
import { IdempotencyModule, IdempotencyService } from 'nestjs-idempotency';
import { PostgresStore } from 'nestjs-idempotency/postgres';
import pg from 'pg';
import { viaPrisma } from '../../docs/snippets/transactions.js';
import { startPostgres } from '../support/servers/postgres.js';
import { scratchFolder, stopPrograms } from '../support/servers/process.js';

const cwd = scratchFolder();
writeFileSync(join(cwd, 'package.json'), '{}');
writeFileSync(
  join(cwd, 'schema.prisma'),
  'generator client {\nprovider = "prisma-client-js"\noutput = "./client"\n}\ndatasource db {\nprovider = "postgresql"\n}\n',
);
execFileSync(
  'npm',
  [
    'install',
    '--silent',
    '--ignore-scripts',
    'prisma@7',
    '@prisma/client@7',
    '@prisma/adapter-pg@7',
  ],
  { cwd },
);
// Only migrations need the schema engine, so it is not downloaded.
execFileSync('npx', ['prisma', 'generate', '--no-hints'], {
  cwd,
  env: { ...process.env, CHECKPOINT_DISABLE: '1', PRISMA_SCHEMA_ENGINE_BINARY: process.execPath },
});

const load = createRequire(join(cwd, 'package.json'));
const { url: connectionString } = await startPostgres();
const prisma = new (load('./client').PrismaClient)({
  adapter: new (load('@prisma/adapter-pg').PrismaPg)({ connectionString }),
});
const pool = new pg.Pool({ connectionString });
const store = new PostgresStore(pool);
await Promise.all([store.migrate(), pool.query('CREATE TABLE effects ()')]);
const app = await NestFactory.createApplicationContext(IdempotencyModule.forRoot({ store }), {
  logger: false,
});
const service = app.get(IdempotencyService);

const fail = () => Promise.reject(new Error('planned'));
const pay = (attempt, last = (): unknown => undefined) =>
  prisma.$transaction(async (tx) => {
    await tx.$executeRawUnsafe('INSERT INTO effects DEFAULT VALUES');
    await attempt.completeIn(viaPrisma(tx), 'receipt');
    await last();
  });

await rejects(
  service.execute('key', (attempt) => pay(attempt, fail)),
  /planned/,
);
await rejects(
  service.execute('key', (attempt) => pay(attempt).then(fail)),
  /planned/,
);
deepStrictEqual(await service.run('key', pay), { value: 'receipt', replayed: true });
await rejects(
  service.execute('lost', (attempt) => service.forget('lost').then(() => pay(attempt))),
  { code: 'IDEMPOTENCY_KEY_IN_USE' },
);
await rejects(
  service.execute('pool', (attempt) => attempt.completeIn(viaPrisma(prisma), 1)),
  /needs an open transaction/,
);
deepStrictEqual((await pool.query('SELECT FROM effects')).rowCount, 1);
console.log(
  'completeIn works through Prisma: a commit, a rollback, a lost claim and no transaction.',
);

await Promise.all([app.close(), prisma.$disconnect(), pool.end()]);
await stopPrograms();
