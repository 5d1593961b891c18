import { describe, expect, it } from '@jest/globals';
import { ClassSerializerInterceptor, UseInterceptors } from '@nestjs/common';
import { Exclude } from 'class-transformer';
import { jsonCodec, MemoryStore, v8Codec, type Codec } from 'nestjs-idempotency';
import { of } from 'rxjs';
import { ADAPTERS, startContext, startRoute } from '../support/apps.js';
import { down, failureOf, logged } from '../support/tools.js';

class Account {
  id = 1;
  @Exclude() secret = 'hidden';
}

class Money {
  format() {}
}

const PAY = { process: 'pay' };

describe.each(ADAPTERS)("a step's value on %s", (adapter) => {
  it.each([
    ['by default', {}, {}],
    ['under v8Codec, with its type', { codec: v8Codec() }, { type: Account }],
  ])('hides its excluded fields after a retry %s', async (_name, module, stepOptions) => {
    let opened = 0;
    const app = await startRoute(
      adapter,
      async ({ attempt, run }) => {
        const account = await attempt.step('open', () => (opened++, new Account()), stepOptions);
        return run === 1 ? down() : account;
      },
      { module, decorators: [UseInterceptors(ClassSerializerInterceptor)] },
    );
    await app.send();
    expect({ body: (await app.send()).json, opened }).toEqual({ body: { id: 1 }, opened: 1 });
  });
});

describe.each([jsonCodec(), v8Codec()])("a step's value under the $name codec", (codec) => {
  it('fails the first run if it cannot be kept, and the step does not run again', async () => {
    const { service } = await startContext({ module: { codec } });
    let runs = 0;
    const charge = (attempt) => attempt.step('charge', () => (runs++, new Money())).then(() => 1);
    const { code, message } = await failureOf(service.execute('key', charge, PAY));
    await failureOf(service.execute('key', charge, PAY));
    expect({ code, message, runs }).toEqual({
      code: 'IDEMPOTENCY_MISUSE',
      message: expect.stringMatching(
        /step "charge" of pay.*Money at result.*step\("charge", fn, \{ type: Money \}\)/,
      ),
      runs: 1,
    });
  });

  it('is blamed on the step if it is an Observable', async () => {
    const { service } = await startContext({ module: { codec } });
    const { message } = await failureOf(
      service.execute('key', (attempt) => attempt.step('call', () => of(1)), PAY),
    );
    expect(message).toContain('step "call"');
  });
});

const parse = (bytes) => JSON.parse(bytes.toString());

/** Each keeps `{ id }`, and no text. */
const NARROW: Record<string, Codec> = {
  'throws on text': {
    encode: ({ id }: { id: number }) => id.toFixed(),
    decode: (bytes) => ({ id: parse(bytes) }),
  },
  'cannot decode text': {
    encode: ({ id }: { id: number }) => String(id),
    decode: (bytes) => ({ id: parse(bytes) }),
  },
  'mangles text': { encode: (value: object) => JSON.stringify({ ...value }), decode: parse },
};

const WRAPPING: Codec = {
  encode: (json) => JSON.stringify({ json }),
  decode: (bytes) => parse(bytes).json,
};

/** A value record as 0.1 stored it, or "done, result not kept" if the codec throws. */
function releasedRecord(codec: Codec, value: unknown) {
  try {
    return Buffer.concat([Buffer.of(1, 1, 0, 0, 0, 0, 0, 0, 0), Buffer.from(codec.encode(value))]);
  } catch {
    return Buffer.of(1, 0);
  }
}

describe('the index of steps', () => {
  const DEFAULT = { process: 'default' };
  const SLOT = ':default:key:slot:0';

  async function start(codec: Codec) {
    const store = new MemoryStore();
    const { service } = await startContext({ module: { codec, store } });
    const runs: string[] = [];
    const attempt = async (options = {}) => {
      const operation = async (given) => {
        for (const name of ['charge', 'ship é']) {
          await given.step(name, () => ({ id: runs.push(name) }));
        }
        throw new Error('resumed');
      };
      const error = await failureOf(service.execute('key', operation, { ...DEFAULT, ...options }));
      return error.code ?? error.message;
    };
    const storeAsReleased = async () => {
      const claim = { token: 't', fingerprint: '', lease: 60_000, ttl: 60_000, mayTakeOver: true };
      await store.complete(SLOT, claim, releasedRecord(codec, 'charge'));
      await store.complete(':default:key:step:charge', claim, releasedRecord(codec, { id: 1 }));
    };
    return { service, runs, attempt, storeAsReleased };
  }

  const WIDE = Object.entries({ json: jsonCodec(), v8: v8Codec(), wrapping: WRAPPING });

  describe.each([...Object.entries(NARROW), ...WIDE])('under a codec (%s)', (_name, codec) => {
    it('lets a retry resume, refuses another request, and lets forget find every step', async () => {
      const { service, runs, attempt } = await start(codec);
      const outcomes = [await attempt(), await attempt(), await attempt({ fingerprint: 'other' })];
      await service.forget('key', DEFAULT);
      await attempt();
      expect({ outcomes, runs, errors: logged('error') }).toEqual({
        outcomes: ['resumed', 'resumed', 'IDEMPOTENCY_KEY_REUSED'],
        runs: ['charge', 'ship é', 'charge', 'ship é'],
        errors: [],
      });
    });

    it('resumes from what 0.1 stored, and then forgets it', async () => {
      const { service, runs, attempt, storeAsReleased } = await start(codec);
      await storeAsReleased();
      const outcome = await attempt();
      await service.forget('key', DEFAULT);
      await attempt();
      expect({ outcome, runs }).toEqual({
        outcome: 'resumed',
        runs: ['ship é', 'charge', 'ship é'],
      });
    });
  });
});
