import type { Server } from 'node:http';
import type { Launch } from './setup.js';

const launch = JSON.parse(process.argv[2] ?? '') as Launch;
const { serve } = await (launch.isPlain ? import('./plain.js') : import('./nest.js'));
const server: Server = await serve(launch);
// Connections stay open while the other servers have their turns.
server.keepAliveTimeout = 600_000;
