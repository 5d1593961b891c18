import { execFile } from 'node:child_process';
import { promisify } from 'node:util';
import { expect, it } from '@jest/globals';

const claim = { token: 'a', fingerprint: '', lease: 60_000, ttl: 60_000, mayTakeOver: true };

it('MemoryStore does not hold the process open', async () => {
  const script = `const { MemoryStore } = await import('nestjs-idempotency');
    console.log((await new MemoryStore().claim('key', ${JSON.stringify(claim)})).state);`;
  const { stdout } = await promisify(execFile)(
    process.execPath,
    ['--input-type=module', '-e', script],
    { timeout: 20_000 },
  );
  expect(stdout).toBe('acquired\n');
});
