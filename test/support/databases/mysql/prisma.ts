import { existsSync } from 'node:fs';
import { createRequire } from 'node:module';
import { resolve } from 'node:path';
import { prismaClient, prismaLibrary as onPostgres } from '../postgres/prisma.js';

const CLIENT = resolve('test/prisma/node_modules/.prisma/mysql/index.js');

export const prismaLibrary: typeof onPostgres = {
  ...onPostgres,
  installAdvice: existsSync(CLIENT)
    ? undefined
    : 'npm ci --prefix test/prisma && npm run --prefix test/prisma generate',
  async connect(url, connectionLimit) {
    const load = createRequire(resolve('test/prisma/package.json'));
    const { hostname: host, port, username: user, pathname } = new URL(url);
    const database = pathname.slice(1);
    const settings = { host, port: Number(port), user, database, connectionLimit };
    const adapter = new (load('@prisma/adapter-mariadb').PrismaMariaDb)(settings);
    // The adapter opens the pool, and Prisma keeps it to itself.
    const connect = adapter.connect.bind(adapter);
    let pool;
    adapter.connect = async () => {
      const connected = await connect();
      pool = connected.underlyingDriver();
      return connected;
    };
    return prismaClient(load(CLIENT).PrismaClient, adapter, () => pool?.activeConnections() ?? 0);
  },
};
