// An app that is traced by the standard instrumentation. It records results in each way that a SQL store can,
// and prints which of them its spans hold.
import { createRequire } from 'node:module';
import { registerInstrumentations } from '@opentelemetry/instrumentation';
import { MySQL2Instrumentation } from '@opentelemetry/instrumentation-mysql2';
import { PgInstrumentation } from '@opentelemetry/instrumentation-pg';
import {
  InMemorySpanExporter,
  NodeTracerProvider,
  SimpleSpanProcessor,
} from '@opentelemetry/sdk-trace-node';
import type { Claim } from 'nestjs-idempotency/core';
import { MysqlStore } from 'nestjs-idempotency/mysql';
import { PostgresStore } from 'nestjs-idempotency/postgres';

const [url = '', settings = '{}'] = process.argv.slice(2);
const isMysql = url.startsWith('mysql');
const exporter = new InMemorySpanExporter();
const provider = new NodeTracerProvider({ spanProcessors: [new SimpleSpanProcessor(exporter)] });
provider.register();
const Instrumentation = isMysql ? MySQL2Instrumentation : PgInstrumentation;
const instrumentation = new Instrumentation(JSON.parse(settings));
registerInstrumentations({ instrumentations: [instrumentation] });
// The instrumentation hooks `require`.
const require = createRequire(import.meta.url);
require(isMysql ? 'mysql2' : 'pg');
// The worst case: once mysql2 has loaded, patching it again makes spans show bound values too.
instrumentation.disable();
instrumentation.enable();

const store = new (isMysql ? MysqlStore : PostgresStore)(url, { table: `spans${process.pid}` });
await store.migrate();

const claim = (): Claim => ({
  token: 'token',
  fingerprint: '',
  lease: 60_000,
  ttl: 60_000,
  mayTakeOver: true,
});
const keys: string[] = [];
const bodyOf = (key: string) => Buffer.from(`secret of ${key}`);

async function record(key: string, write: (body: Buffer) => Promise<boolean>) {
  if (!(await write(bodyOf(key)))) throw new Error(`${key} was not recorded.`);
  keys.push(key);
}

async function complete(key: string) {
  await store.claim(key, claim());
  await record(key, (body) => store.complete(key, claim(), body));
}

async function completeIn(key: string, tx: unknown) {
  await store.claim(key, claim());
  await record(key, (body) => store.completeIn(tx, key, claim(), body));
}

await complete('alone');
await Promise.all(['batch-1', 'batch-2', 'batch-3'].map(complete));
await record('absent', (body) => store.complete('absent', claim(), body));
await store.claim('expired', { ...claim(), token: 'other', lease: 0, ttl: 0 });
await record('expired', (body) => store.complete('expired', claim(), body));
if (isMysql) {
  const { DataSource } = require('typeorm') as typeof import('typeorm');
  const typeOrm = await new DataSource({ type: 'mysql', url }).initialize();
  await typeOrm.transaction((manager) => completeIn('typeorm', manager));
  await typeOrm.destroy();
  const { Sequelize } = require('sequelize') as typeof import('sequelize');
  const sequelize = new Sequelize(url, { logging: false });
  await sequelize.transaction((tx) => completeIn('sequelize', tx));
  await sequelize.close();
}
await store.transaction(async (tx) => {
  await record('step', (body) => store.insertIn(tx, 'step', claim(), body));
  await completeIn('transaction', tx);
  await (tx as { query(sql: string, values: []): Promise<unknown> }).query(
    "SELECT 'the next query'",
    [],
  );
});
await store.onShutdown();

await provider.forceFlush();
const spans = exporter.getFinishedSpans();
const text = JSON.stringify(spans.map((span) => [span.attributes, span.status, span.events]));
const isInSpans = (body: Buffer) =>
  (['utf8', 'hex'] as const).some((encoding) => text.includes(body.toString(encoding)));
console.log(
  JSON.stringify({
    leaked: keys.filter((key) => isInSpans(bodyOf(key))),
    isAppTraced: text.includes('the next query'),
  }),
);
