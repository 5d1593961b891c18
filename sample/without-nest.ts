import { once } from 'node:events';
import type { AddressInfo } from 'node:net';
// #region express
import express from 'express';
import { createIdempotency } from 'nestjs-idempotency/core';

const idempotency = createIdempotency(); // in production, pass { store }
const app = express();

app.use(express.json(), idempotency.middleware({ ttl: '1h' }));
app.post('/orders', (request, response) => {
  response.status(201).json({ ...(request.body as object), id: crypto.randomUUID() });
});
// #endregion

const server = app.listen(0, '127.0.0.1');
await once(server, 'listening');

for (const item of ['book', 'book', 'lamp']) {
  const response = await fetch(
    `http://127.0.0.1:${(server.address() as AddressInfo).port}/orders`,
    {
      method: 'POST',
      headers: { 'Content-Type': 'application/json', 'Idempotency-Key': 'order-1' },
      body: JSON.stringify({ item }),
    },
  );
  const replayed = response.headers.has('Idempotency-Replayed') ? ' (replayed)' : '';
  console.log(`${response.status}${replayed} ${await response.text()}`);
}

server.close();
await idempotency.close();
