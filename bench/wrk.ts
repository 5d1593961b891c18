// The same requests as load.ts sends, from wrk, which answers sooner and so leaves a server less to batch.
import { execFile } from 'node:child_process';
import { promisify } from 'node:util';
import { LOOPBACK } from '../test/support/servers/process.js';
import { REQUEST_BODY } from './load.js';

/** Sends for a second. Its keys are `prefix` and twelve digits, which start again after `keys` of them. */
export async function runWrk(
  port: number,
  path: string,
  connections: number,
  { prefix, keys }: { prefix: string; keys: number },
): Promise<{ requests: number; seconds: number }> {
  const { stdout } = await promisify(execFile)('wrk', [
    ...['--threads=1', `--connections=${connections}`, '--duration=1s', '--script=bench/wrk.lua'],
    ...[`http://${LOOPBACK}:${port}${path}`, '--', REQUEST_BODY, prefix, String(keys)],
  ]);
  const [requests = 0, microseconds = 0, errors] = stdout.trim().split(/\s/).slice(-3).map(Number);
  if (errors !== 0) throw new Error(`A request failed: ${stdout}`);
  return { requests, seconds: microseconds / 1e6 };
}
