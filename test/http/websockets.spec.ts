import { once } from 'node:events';
import { ServerResponse } from 'node:http';
import { expect, it } from '@jest/globals';
import { WebSocket, WebSocketServer } from 'ws';
import { expectReplay } from '../support/apps.js';
import { LOOPBACK } from '../support/servers/process.js';
import { eachServer } from '../support/stacks.js';
import { afterTest } from '../support/tools.js';

async function echoOf(port, message) {
  const headers = { 'Idempotency-Key': 'key-1' };
  const socket = new WebSocket(`ws://${LOOPBACK}:${port}/things`, { headers });
  await once(socket, 'open');
  socket.send(message);
  const [echo] = await once(socket, 'message');
  socket.close();
  await once(socket, 'close');
  return String(echo);
}

const echo = (socket) => socket.on('message', (message) => socket.send(message));

eachServer(({ route }) => {
  it('leaves a WebSocket on a protected path alone, and its key unused', async () => {
    const app = await route(({ run }) => ({ run }), { options: { required: true } });
    const sockets = new WebSocketServer({ server: app.server }).on('connection', echo);
    afterTest(() => sockets.close());
    const echoes = [await echoOf(app.port, 'a'), await echoOf(app.port, 'b')];
    expect({ echoes, events: app.events }).toEqual({ echoes: ['a', 'b'], events: [] });
    expectReplay(await app.send(), await app.send());
    expect(app.runs).toBe(1);
  });

  it('lets a protected handler upgrade its own connection, each time', async () => {
    const sockets = new WebSocketServer({ noServer: true });
    const app = await route(
      ({ req, res }) => {
        const request = req.raw ?? req;
        res.hijack?.();
        sockets.handleUpgrade(request, request.socket, Buffer.alloc(0), echo);
      },
      { ownsResponse: true },
    );
    // As express-ws and @fastify/websocket do, the upgrade is sent through the router.
    app.server.on('upgrade', (request) =>
      app.server.emit('request', request, new ServerResponse(request)),
    );
    const echoes = [await echoOf(app.port, 'a'), await echoOf(app.port, 'b')];
    expect({ echoes, runs: app.runs, events: app.events }).toEqual({
      echoes: ['a', 'b'],
      runs: 2,
      events: [],
    });
  });
});
