import { execFile } from 'node:child_process';
import { dirname, join, resolve } from 'node:path';
import { promisify } from 'node:util';
import mysql from 'mysql2/promise';
import { freePort, LOOPBACK, scratchFolder, startServer, type Server } from './process.js';

export const MYSQL = '.tools/mysql-9/bin/mysqld';
export const MARIADB = 'mariadbd';

/** Commits survive a crash of the server, though not of the machine. */
const FAST = ['--innodb-flush-log-at-trx-commit=2', '--skip-log-bin'];

/** Starts either server, with an empty database named `app`. */
export async function startMysql(
  program: string,
  settings = FAST,
): Promise<Server & { readonly url: string }> {
  const folder = scratchFolder();
  const port = await freePort();
  const common = [
    '--no-defaults',
    `--datadir=${join(folder, 'data')}`,
    // A server that starts deletes the temporary tables that it finds there, even another server's.
    `--tmpdir=${folder}`,
    '--innodb-buffer-pool-size=64M',
    ...(process.getuid?.() === 0 ? ['--user=root'] : []),
  ];
  const run = (command: string, ...args: string[]) =>
    promisify(execFile)(command, [...common, ...args], { timeout: 60_000, killSignal: 'SIGKILL' });
  if (program === MARIADB) {
    await run('mariadb-install-db', '--auth-root-authentication-method=normal', '--skip-test-db');
  } else {
    common.push(`--basedir=${resolve(dirname(program), '..')}`, '--mysqlx=OFF');
    await run(program, '--initialize-insecure');
  }

  const root = `mysql://root@${LOOPBACK}:${port}`;
  const ready = async () => {
    const connection = await mysql.createConnection(root);
    return connection.query('CREATE DATABASE IF NOT EXISTS app').finally(() => connection.end());
  };
  const args = [
    ...common,
    `--port=${port}`,
    `--bind-address=${LOOPBACK}`,
    `--socket=${join(folder, 'socket')}`,
    '--performance-schema=OFF',
    ...settings,
  ];
  return Object.assign(await startServer(program, port, args, { ready }), { url: `${root}/app` });
}
