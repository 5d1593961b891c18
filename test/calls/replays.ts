import { inspect } from 'node:util';
import { expect } from '@jest/globals';
import { jsonCodec, v8Codec, type Class } from 'nestjs-idempotency';
import { startContext } from '../support/apps.js';
import { logged } from '../support/tools.js';

export const CODECS = [jsonCodec(), v8Codec()];
export const shape = (value) => inspect(value, { depth: null });

/** What a retry gets, which is the refusal's code if the value was not kept. */
export async function replay(value, module = {}, type?: Class) {
  const { service } = await startContext({ module });
  let runs = 0;
  const call = () => service.execute('key', () => (runs++, value), { type });
  await call();
  const replayed = await call().catch((error) => error.code);
  expect({ runs }).toEqual({ runs: 1 });
  return { replayed, warnings: logged('warn') };
}

export function warningOf(className: string, path: string) {
  const escaped = path.replace(/[.[\]*]/g, '\\$&');
  return expect.stringMatching(new RegExp(`^(?=.*\\b${className}\\b).* at ${escaped}[, ]`));
}
