import { freePort, LOOPBACK, startServer, type Server } from './process.js';

export async function startMemcached(flags: string[] = []): Promise<Server> {
  const port = await freePort();
  const base = ['-l', LOOPBACK, '-p', `${port}`, '-u', 'nobody'];
  return startServer('memcached', port, [...base, ...flags]);
}
