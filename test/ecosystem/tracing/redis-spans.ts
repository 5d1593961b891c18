// Stores results in Redis under the standard instrumentations, and prints what their spans hold.
import { createRequire } from 'node:module';
import { IORedisInstrumentation } from '@opentelemetry/instrumentation-ioredis';
import { RedisInstrumentation } from '@opentelemetry/instrumentation-redis';
import {
  InMemorySpanExporter,
  NodeTracerProvider,
  SimpleSpanProcessor,
} from '@opentelemetry/sdk-trace-node';
import { RedisStore } from 'nestjs-idempotency/redis';

const exporter = new InMemorySpanExporter();
const provider = new NodeTracerProvider({ spanProcessors: [new SimpleSpanProcessor(exporter)] });
provider.register();
// The setting that the manual gives for keeping keys out too.
const config = process.argv[3] ? { dbStatementSerializer: (command: string) => command } : {};
new IORedisInstrumentation(config).enable();
new RedisInstrumentation(config).enable();

// The instrumentations patch what is required after them.
const require = createRequire(import.meta.url);
const { Redis } = require('ioredis') as typeof import('ioredis');
const { createClient } = require('redis') as typeof import('redis');

const address = { host: '127.0.0.1', port: Number(process.argv[2]) };
const ioredis = new Redis(address);
const pipelining = new Redis({ ...address, enableAutoPipelining: true });
const nodeRedis = await createClient({ socket: address }).connect();
const waiting = { waitForReplicas: 1, replicaTimeout: '10s' } as const;

const claim = { token: 'TOKEN', fingerprint: 'PRINT', lease: 9000, ttl: 9000, mayTakeOver: true };
const records = [Buffer.from('SMALL'), Buffer.from('LARGE'.repeat(2000))];

async function wordsInSpans(action: () => Promise<unknown>): Promise<string[]> {
  exporter.reset();
  await provider.getTracer('test').startActiveSpan('request', action);
  await provider.forceFlush();
  const text = JSON.stringify(exporter.getFinishedSpans().map(({ attributes }) => attributes));
  return ['SMALL', 'LARGE', 'TOKEN', 'PRINT', 'ORDER'].filter((word) => text.includes(word));
}

async function through(store: RedisStore) {
  await store.check();
  let isIntact = true;
  const words = await wordsInSpans(() =>
    Promise.all(
      records.map(async (record, index) => {
        const key = `ORDER${index}`;
        await store.claim(key, claim);
        await store.complete(key, claim, record);
        const found = await store.get(key);
        // As text, which also shows that the caller's own Buffer was left alone.
        isIntact &&= found?.state === 'completed' && String(found.record) === String(record);
        await store.deleteIf(key, 'completed', claim.token);
      }),
    ),
  );
  store.onShutdown();
  return { words, isIntact };
}

console.log(
  JSON.stringify({
    controls: {
      ioredis: await wordsInSpans(() => ioredis.eval('return 1', 0, ...records)),
      nodeRedis: await wordsInSpans(() => nodeRedis.eval('return 1', { arguments: records })),
    },
    stores: {
      ioredis: await through(new RedisStore(ioredis)),
      pipelining: await through(new RedisStore(pipelining)),
      ioredisWaiting: await through(new RedisStore(ioredis, waiting)),
      nodeRedis: await through(new RedisStore(nodeRedis)),
      nodeRedisWaiting: await through(new RedisStore(nodeRedis, waiting)),
    },
  }),
);
ioredis.disconnect();
pipelining.disconnect();
nodeRedis.destroy();
