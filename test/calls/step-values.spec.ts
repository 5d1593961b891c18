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

describe.each([jsonCodec(), v8Codec()])("a step's value under the $name codec", (codec) => {
  describe.each(ADAPTERS)('on %s', (adapter) => {
    async function resumed(stepOptions) {
      const app = await startRoute(
        adapter,
        async ({ attempt, run }) => {
          const account = await attempt.step('open', () => new Account(), stepOptions);
          return run === 1 ? down() : account;
        },
        { module: { codec }, decorators: [UseInterceptors(ClassSerializerInterceptor)] },
      );
      await app.send();
      return { body: (await app.send()).json, warnings: logged('warn') };
    }

    it("is warned of with the step's name and the step's type", async () => {
      expect((await resumed({})).warnings).toEqual([
        expect.stringMatching(
          /step "open" .*Things\.create.*Account.*step\("open", fn, \{ type: Account \}\)/,
        ),
      ]);
    });

    it('hides its excluded fields once that advice is followed', async () => {
      expect(await resumed({ type: Account })).toEqual({ body: { id: 1 }, warnings: [] });
    });
  });

  it('is blamed on the step if it cannot be encoded, or is an Observable', async () => {
    const { service } = await startContext({ module: { codec } });
    await service.execute('a', (attempt) => attempt.step('sign', () => Symbol()).then(() => 1));
    const { message } = await failureOf(
      service.execute('b', (attempt) => attempt.step('call', () => of(1))),
    );
    expect({ errors: logged('error'), message }).toEqual({
      errors: [expect.stringContaining('step "sign"')],
      message: expect.stringContaining('step "call"'),
    });
  });

  it('does not flood the log when steps are named after data', async () => {
    const { service } = await startContext({ module: { codec } });
    await service.execute('key', async (attempt) => {
      for (let line = 0; line < 50; line++) await attempt.step(`open-${line}`, () => new Account());
    });
    expect(logged('warn').length).toBeLessThan(10);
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
      const error = await failureOf(service.execute('key', operation, options));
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
      await service.forget('key');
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
      await service.forget('key');
      await attempt();
      expect({ outcome, runs }).toEqual({
        outcome: 'resumed',
        runs: ['ship é', 'charge', 'ship é'],
      });
    });
  });
});
