// The thread of startSlowProxy(). It is plain JavaScript, since Jest does not compile what a worker loads.
import { connect, createServer } from 'node:net';
import { setTimeout } from 'node:timers';
import { parentPort, workerData } from 'node:worker_threads';

const { host, port, targetPort, latency, depth } = workerData;

function carry(client) {
  const server = connect({ host, port: targetPort, noDelay: true });
  let requestDepth = 0;
  client.on('data', (chunk) => {
    const chunkDepth = Number(Atomics.load(depth, 0)) + 1;
    setTimeout(() => {
      requestDepth = chunkDepth;
      server.write(chunk);
    }, latency);
  });
  server.on('data', (chunk) => {
    Atomics.store(depth, 0, Math.max(Atomics.load(depth, 0), requestDepth));
    client.write(chunk);
  });
  // The end of a connection must not overtake its requests.
  client.on('close', () => setTimeout(() => server.end(), latency));
  server.on('close', () => client.end());
  client.on('error', () => server.destroy());
  server.on('error', () => client.destroy());
}

createServer({ noDelay: true }, carry).listen(port, host, () => parentPort.postMessage('ready'));
