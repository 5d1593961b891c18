import { deepStrictEqual } from 'node:assert';
import { countRuns, placeOrder, show } from './show.js';

// The demo ignores the environment, so it is always the demo shop on the memory store.
process.env = {};
const { AppModule, createApp } = await import('./app.js');

const app = await createApp(AppModule, { logger: ['warn', 'error'] });
await app.listen(0, '127.0.0.1');
const url = await app.getUrl();

const pending = placeOrder(url, 'order-1', 'book');
while ((await countRuns(url)) === 0);
const duplicate = await placeOrder(url, 'order-1', 'book');

const first = await show('POST /orders with Idempotency-Key: order-1', await pending);
const replay = await show('The same request again', await placeOrder(url, 'order-1', 'book'));
const conflict = await show('The same request, sent while the first was still running', duplicate);
const reuse = await show(
  'The same key with another body',
  await placeOrder(url, 'order-1', 'lamp'),
);
const runs = await countRuns(url);
console.log(`\nRequests: 4. Handler runs: ${runs}.`);
await app.close();

deepStrictEqual(
  [replay, conflict.status, reuse.status, runs],
  [{ ...first, replayed: true }, 409, 422, 1],
);
