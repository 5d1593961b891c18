import { execFileSync } from 'node:child_process';
import { chownSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import pg from 'pg';
import {
  findProgram,
  freePort,
  LOOPBACK,
  scratchFolder,
  startServer,
  type Server,
} from './process.js';

export type Database = Server & { readonly url: string };

/** Neither PostgreSQL nor PgBouncer will run as root. */
const NOBODY = process.getuid?.() === 0 ? { uid: 65534, gid: 65534 } : undefined;

function ownFolder(): string {
  const folder = scratchFolder();
  if (NOBODY) chownSync(folder, NOBODY.uid, NOBODY.gid);
  return folder;
}

async function serve(
  command: string,
  port: number,
  args: string[],
  cwd: string,
  stopSignal: NodeJS.Signals,
): Promise<Database> {
  const url = `postgres://app@${LOOPBACK}:${port}/postgres`;
  const ready = async (): Promise<boolean> => {
    const client = new pg.Client(url);
    await client.connect();
    return client.end().then(() => true);
  };
  return Object.assign(
    await startServer(command, port, args, { ...NOBODY, cwd, ready, stopSignal }),
    { url },
  );
}

export async function startPostgres(settings: string[] = ['fsync=off']): Promise<Database> {
  const folder = ownFolder();
  const port = await freePort();
  const initdb = findProgram('initdb');
  if (!initdb) throw new Error('initdb is not on PATH. Install PostgreSQL first.');
  execFileSync(
    initdb,
    ['-D', folder, '-U', 'app', '-A', 'trust', '-E', 'UTF8', '--no-locale', '--no-sync'],
    // Jest's own timeout cannot interrupt a synchronous call.
    { ...NOBODY, cwd: folder, timeout: 60_000, killSignal: 'SIGKILL' },
  );
  const flags = [
    `port=${port}`,
    `listen_addresses=${LOOPBACK}`,
    'unix_socket_directories=',
    ...settings,
  ];
  // SIGQUIT is PostgreSQL's crash stop, and ends its backends too.
  return serve(
    'postgres',
    port,
    ['-D', folder, ...flags.flatMap((flag) => ['-c', flag])],
    folder,
    'SIGQUIT',
  );
}

export async function startPgBouncer(database: Database): Promise<Database> {
  const folder = ownFolder();
  const port = await freePort();
  const file = join(folder, 'pgbouncer.ini');
  const lines = [
    '[databases]',
    `postgres = host=${LOOPBACK} port=${database.port} user=app`,
    '[pgbouncer]',
    `listen_addr = ${LOOPBACK}`,
    `listen_port = ${port}`,
    'unix_socket_dir =',
    'auth_type = any',
    'pool_mode = transaction',
    'default_pool_size = 3',
    'server_round_robin = 1',
  ];
  writeFileSync(file, lines.join('\n'));
  return serve('pgbouncer', port, [file], folder, 'SIGKILL');
}
