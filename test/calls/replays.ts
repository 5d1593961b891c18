import { inspect } from 'node:util';
import { expect } from '@jest/globals';
import { jsonCodec, v8Codec, type Class } from 'nestjs-idempotency';
import { startContext } from '../support/apps.js';
import { logged } from '../support/tools.js';

export const CODECS = [jsonCodec(), v8Codec()];
export const shape = (value) => inspect(value, { depth: null, compact: 9, breakLength: Infinity });

/** What a retry gets, which is the refusal's code if the value was not kept, and what was logged. */
export async function replay(value, module = {}, type?: Class) {
  const { service } = await startContext({ module });
  let runs = 0;
  const call = () => service.execute('key', () => (runs++, value), { process: 'pay', type });
  const isFirstAnswered = (await call()) === value;
  const replayed = await call().catch((error) => error.code);
  expect({ isFirstAnswered, runs }).toEqual({ isFirstAnswered: true, runs: 1 });
  return { replayed, log: [...logged('warn'), ...logged('error')] };
}

export function lineAbout(className: string, path: string, fix = '') {
  const escaped = path.replace(/[.[\]*]/g, '\\$&');
  return expect.stringMatching(new RegExp(`^(?=.*\\b${className}\\b).* at ${escaped}[, ].*${fix}`));
}

export function notKept(className: string, path: string, fix?: string) {
  return { replayed: 'IDEMPOTENCY_RESULT_UNAVAILABLE', log: [lineAbout(className, path, fix)] };
}

/** Compares as text, since V8 builds its objects outside Jest's realm. */
export async function expectSameReplay(value, module = {}, type?: Class) {
  const { replayed, log } = await replay(value, module, type);
  expect({ replayed: shape(replayed), log }).toEqual({ replayed: shape(value), log: [] });
  return replayed;
}
