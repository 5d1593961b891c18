// An app's test, whose timers are fake before the library loads. It prints what happened.
import { once } from 'node:events';
import { createServer, get, type IncomingMessage } from 'node:http';
import { syncBuiltinESMExports } from 'node:module';
import type { AddressInfo } from 'node:net';
import { mock } from 'node:test';

mock.timers.enable();
syncBuiltinESMExports();
const { createIdempotency } = await import('nestjs-idempotency/core');

const quiet = () => undefined;
const idempotency = createIdempotency({ logger: { warn: quiet, error: quiet } });
const protect = idempotency.middleware();
let runs = 0;
const server = createServer((request, response) =>
  protect(request, response, () => void response.writeHead(201).end(String(++runs))),
);
await once(server.listen(0, '127.0.0.1'), 'listening');

async function send() {
  const { port } = server.address() as AddressInfo;
  const headers = { 'Idempotency-Key': 'one' };
  const request = get({ host: '127.0.0.1', port, method: 'POST', headers, agent: false });
  const [response] = (await once(request, 'response')) as [IncomingMessage];
  return response.resume().statusCode;
}

const statuses = [await send(), await send()];
const call = idempotency.execute('two', () => 'ran', { process: 'default' });
mock.timers.tick(5000);
console.log(JSON.stringify({ statuses, runs, afterTick: await call }));
server.close();
