// A few cases through the whole library, which every store must pass. All other behaviour is tested on memory.
import { randomBytes } from 'node:crypto';
import { describe, expect, it, jest } from '@jest/globals';
import { UseInterceptors } from '@nestjs/common';
import fc from 'fast-check';
import type { IdempotencyStore } from 'nestjs-idempotency';
import { concatMap } from 'rxjs';
import {
  AT,
  codeOf,
  collect,
  daysLeft,
  fail,
  halfway,
  never,
  NOTHING_LEFT,
  onCall,
  ORDER,
  PAY,
  rerun,
  RESUME,
  SEALED,
} from '../on-call/support.js';
import {
  expectRefusal,
  expectReplay,
  hijacked,
  startContext,
  startRoute,
} from '../support/apps.js';
import { until } from '../support/servers/process.js';
import { down, failureOf, gate } from '../support/tools.js';

/** Gives an empty store. */
type NewStore = () => Promise<IdempotencyStore>;

const OTHER_ORDER = { ...PAY, fingerprint: { amount: 6 } };
/** For bursts, which test who wins and not how fast: on a busy machine, one call can take seconds. */
const UNTIMED = { storeTimeout: '20s' } as const;
const hoursLeft = ({ expiresAt }) => Math.round((expiresAt.getTime() - Date.now()) / 3_600_000);

export function endToEndCases(newStore: NewStore) {
  describe('a route', () => routeCases(newStore));
  describe('the service', () => serviceCases(newStore));
  describe('on call', () => onCallCases(newStore));
}

function routeCases(newStore: NewStore) {
  it('abandons its key at once if an interceptor fails after the handler', async () => {
    const intercept = (_context, next) => next.handle().pipe(concatMap(down));
    const app = await startRoute('Express', () => 'paid', {
      module: { store: await newStore(), lease: '1h', onAbandoned: 'reject' },
      decorators: [UseInterceptors({ intercept })],
    });
    expect((await app.send()).status).toBe(500);
    const retry = await until('the key to be abandoned', async () => {
      const answer = await app.send();
      return answer.status === 409 ? undefined : answer;
    });
    expectRefusal(retry, 410, 'OUTCOME_UNKNOWN');
  });

  it('frees its key after a failure, refuses a duplicate and another body, and replays every byte', async () => {
    const [work, bytes] = [gate(), randomBytes(200_000)];
    const app = await startRoute(
      'Express',
      async ({ res, run }) => {
        await (run === 1 ? down() : work.pass());
        res.status(201).header('location', '/things/1').send(bytes);
      },
      { ownsResponse: true, module: { store: await newStore() } },
    );
    expect((await app.send()).status).toBe(500);
    const first = app.send();
    await work.reached;
    expectRefusal(await app.send(), 409, 'KEY_IN_USE');
    work.open();
    expectReplay(await first, await app.send());
    expectRefusal(await app.send({ body: { other: true } }), 422, 'KEY_REUSED');
    expect({ isWhole: (await first).bytes.equals(bytes), runs: app.runs }).toEqual({
      isWhole: true,
      runs: 2,
    });
  });

  it('is marked as done while its response is late, and then replays that response', async () => {
    const rest = gate();
    const app = await startRoute(
      'Fastify',
      (given) => {
        const raw = hijacked(given).writeHead(200);
        raw.write('half');
        void rest.pass().then(() => raw.end(' and the rest'));
      },
      {
        ownsResponse: true,
        options: { lease: 600, maxRunTime: 600 },
        module: { store: await newStore() },
      },
    );
    const first = app.send();
    await app.seen('complete');
    expectRefusal(await app.send(), 410, 'RESULT_UNAVAILABLE');
    rest.open();
    const texts = [(await first).text, (await app.send()).text];
    expect({ texts, runs: app.runs }).toEqual({
      texts: ['half and the rest', 'half and the rest'],
      runs: 1,
    });
  });
}

function serviceCases(newStore: NewStore) {
  const start = async (module = {}) =>
    startContext({ module: { store: await newStore(), ...UNTIMED, ...module } });

  it('runs one of many concurrent calls, and gives all of them its result', async () => {
    const { service } = await start();
    const operation = jest.fn(Math.random);
    const results = await Promise.all(
      Array.from({ length: 20 }, () => service.execute('key', operation, { process: 'default' })),
    );
    expect({ distinctResults: new Set(results).size, runs: operation.mock.calls.length }).toEqual({
      distinctResults: 1,
      runs: 1,
    });
  });

  it('keeps every triple of scope, process and key apart', async () => {
    const { service } = await start({ keyMaxLength: 0 });
    const part = fc.string({
      unit: fc.constantFrom(
        ':',
        '%',
        '%003a',
        'a',
        'A',
        '\0',
        '\ud800',
        '\ud801',
        'é',
        'x'.repeat(200),
      ),
      minLength: 1,
      maxLength: 2,
    });
    const property = fc.asyncProperty(
      fc.option(part, { nil: undefined }),
      part,
      part,
      async (scope, process, key) => {
        expect(
          await service.execute(key, () => [scope, process, key], {
            scope: scope ?? false,
            process,
          }),
        ).toEqual([scope, process, key]);
      },
    );
    const examples: [string | undefined, string, string][] = [
      ['a:a', 'a', 'a'],
      ['a', 'a:a', 'a'],
      ['a', 'a', 'a:a'],
      ['a', 'a', 'a%003aa'],
      ['\ud800', 'a', 'a'],
      ['\ud801', 'a', 'a'],
      ['a', 'a', '\ud800'],
      ['a', 'a', '\ud801'],
    ];
    await fc.assert(property, { seed: 3, numRuns: 150, examples });
  });

  it('runs steps once, so that a retry resumes, until the key is forgotten', async () => {
    const { service, events } = await start();
    const names = Array.from({ length: 20 }, (_, index) => `step ${index}`);
    const step = jest.fn(() => new Date(Math.random() * 1e12));
    const seen: unknown[] = [];
    const operation = (last) => async (attempt) => {
      seen.push(await Promise.all(names.map((name) => attempt.step(name, step))));
      return attempt.step('last', last);
    };
    await failureOf(service.execute('key', operation(down), { process: 'default' }));
    expect(
      await service.execute(
        'key',
        operation(() => 'done'),
        { process: 'default' },
      ),
    ).toBe('done');
    expect({ resumedValues: seen[1], stepRuns: step.mock.calls.length }).toEqual({
      resumedValues: seen[0],
      stepRuns: 20,
    });
    expect(events.map(({ type }) => type)).toEqual(['miss', 'release', 'miss', 'complete']);

    await service.forget('key');
    expect({
      result: await service.execute(
        'key',
        operation(() => 'again'),
        { process: 'default', fingerprint: 'new' },
      ),
      stepRuns: step.mock.calls.length,
    }).toEqual({ result: 'again', stepRuns: 40 });
  });
}

function onCallCases(newStore: NewStore) {
  it('lists keys in each state, without their steps, and shows the steps of one', async () => {
    const { service, abandon } = await onCall(await newStore());
    await service.execute('done', (attempt) => attempt.step('charge', () => 1), PAY);
    await abandon(
      'dead',
      async ({ attempt, hang }) => {
        await attempt.step('reserve', () => 1);
        await attempt.step('thrown', down).catch(() => undefined);
        await attempt.step('charge', hang);
      },
      { ttl: '2h' },
    );
    const work = gate();
    void service.execute('busy', work.pass, { process: 'ship', ttl: '3h' });
    await work.reached;
    await service.ping();

    const listed = (await collect(service.list())).sort((a, b) => a.key!.localeCompare(b.key!));
    expect(listed.map((each) => ({ ...each, expiresAt: hoursLeft(each) }))).toEqual([
      { ref: expect.any(String), key: 'busy', process: 'ship', state: 'running', expiresAt: 3 },
      { ref: expect.any(String), key: 'dead', process: 'pay', state: 'abandoned', expiresAt: 2 },
      { ref: expect.any(String), key: 'done', process: 'pay', state: 'completed', expiresAt: 24 },
    ]);
    const abandoned = await collect(service.list({ state: 'abandoned', process: 'pay' }));
    expect(abandoned.map(({ key }) => key)).toEqual(['dead']);

    const found = (await service.inspect(listed[1].ref, AT))!;
    expect({ ...found, expiresAt: hoursLeft(found as never) }).toEqual({
      state: 'abandoned',
      expiresAt: 2,
      steps: [
        { name: 'reserve', state: 'completed', value: 1 },
        { name: 'charge', state: expect.stringMatching(/abandoned|running/) },
      ],
    });
  });

  it("lists a failed key, and erases one caller's results while its keys stay done", async () => {
    const { service } = await onCall(await newStore(), SEALED);
    const [ann, bob] = ['ann', 'bob'].map((scope) => ({
      ...ORDER,
      tenant: 'shop',
      scope,
      ttl: '2h' as const,
    }));
    // So long that the keys of its step and its slot are shortened.
    const long = 'k'.repeat(160);
    const work = (attempt) => attempt.step('charge', () => 'secret');
    await Promise.all([
      service.execute('key', work, ann),
      service.execute('key', work, bob),
      fail(service, long, ann),
    ]);
    const failed = await collect(service.list({ state: 'failed', tenant: 'shop' }));
    const { steps } = (await service.inspect(long, ann))!;
    expect({
      failed: failed.map(({ key }) => key),
      steps,
      erasure: await service.erase({ tenant: 'shop', scope: 'ann' }),
      hoursLeft: hoursLeft((await service.inspect('key', ann)) as never),
      retry: await codeOf(service.execute('key', never, ann)),
      retryOfFailed: await codeOf(service.execute(long, work, ann)),
      bob: await service.execute('key', never, bob),
      isForgotten: await service.forget(long, { ...ann, ifState: 'failed' }),
    }).toEqual({
      failed: [long],
      steps: [{ name: 'charge', state: 'completed', value: 'ch_1' }],
      erasure: { erased: 3, ...NOTHING_LEFT },
      hoursLeft: 2,
      retry: 'IDEMPOTENCY_RESULT_UNAVAILABLE',
      retryOfFailed: 'IDEMPOTENCY_OUTCOME_UNKNOWN',
      bob: 'secret',
      isForgotten: true,
    });
  });

  it('resolves an abandoned key for its own request, for as long as its handler meant', async () => {
    const { service, abandon } = await onCall(await newStore(), SEALED);
    await abandon('key', undefined, { ...ORDER, ttl: '7d' });
    const before = await codeOf(service.execute('key', never, ORDER));
    const [{ ref }] = await collect(service.list({ state: 'abandoned' }));
    expect({
      before,
      first: await service.resolve(ref, { value: { charge: 'ch_1' } }, AT),
      second: await service.resolve(ref, { value: 'other' }, AT),
      retry: await service.run('key', never, ORDER),
      otherRequest: await codeOf(service.execute('key', never, OTHER_ORDER)),
      days: await daysLeft(service),
    }).toEqual({
      before: 'IDEMPOTENCY_OUTCOME_UNKNOWN',
      first: true,
      second: false,
      retry: { value: { charge: 'ch_1' }, replayed: true },
      otherRequest: 'IDEMPOTENCY_KEY_REUSED',
      days: 7,
    });
  });

  it('resolves an absent key for any request in its scope', async () => {
    const { service } = await onCall(await newStore(), SEALED);
    const ann = { scope: 'ann' };
    expect({
      isResolved: await service.resolve('key', { value: 'imported' }, { ...PAY, ...ann }),
      one: await service.execute('key', never, { ...ORDER, ...ann }),
      other: await service.execute('key', never, { ...OTHER_ORDER, ...ann }),
      bob: await service.execute('key', () => 'ran', {
        ...ORDER,
        scope: 'bob',
      }),
    }).toEqual({ isResolved: true, one: 'imported', other: 'imported', bob: 'ran' });
  });

  it('leaves a running key and its steps alone', async () => {
    const { service } = await onCall(await newStore());
    const work = gate();
    const running = service.execute(
      'key',
      (attempt) => attempt.step('charge', () => 'real').finally(work.pass),
      PAY,
    );
    await work.reached;
    const acted = [
      await service.resolve('key', { value: 'guess' }, PAY),
      await service.forget('key', { ...PAY, ifState: 'abandoned' }),
      await service.forget('key', { ...PAY, ifState: 'completed' }),
    ];
    work.open();
    await running;
    acted.push(await service.forget('key', { ...PAY, ifState: 'running' }));
    expect({ acted, found: await service.inspect('key', PAY) }).toMatchObject({
      acted: [false, false, false, false],
      found: { value: 'real', steps: [{ name: 'charge', state: 'completed' }] },
    });
  });

  it('gives one answer and one effect when operators and retries race', async () => {
    const { service, abandon } = await onCall(await newStore(), UNTIMED);
    const race = async (round) => {
      const key = `key-${round}`;
      await abandon(key);
      let runs = 0;
      const answers = new Set();
      const retry = async (delay) => {
        for (let turn = 0; turn < delay; turn++) await service.ping();
        const options = { process: 'pay', wait: { interval: 5, retries: 12 } };
        answers.add(await service.execute(key, () => `run ${++runs}`, options));
      };
      const operators = [
        () => service.resolve(key, { value: 'resolved' }, PAY).then((did) => ((runs += +did), did)),
        () => service.forget(key, RESUME),
      ];
      const [first, second] = [operators[round % 2], operators[(round >> 1) % 2]];
      await Promise.all([first(), second(), retry(round >> 2), retry(round >> 1)]);
      await retry(0);
      return { effects: runs, answers: answers.size };
    };
    const rounds = await Promise.all(Array.from({ length: 16 }, (_, round) => race(round)));
    expect(rounds).toEqual(Array(16).fill({ effects: 1, answers: 1 }));
  });

  it.each([
    [true, ['ship']],
    [false, ['charge', 'ship']],
  ])(
    'forgets an abandoned key with keepSteps: %s, and the rerun does %j',
    async (keepSteps, ran) => {
      const { service, abandon } = await onCall(await newStore(), SEALED);
      await abandon('key', halfway);
      expect({
        isForgotten: await service.forget('key', { ...RESUME, keepSteps }),
        ran: await rerun(service),
      }).toEqual({ isForgotten: true, ran });
    },
  );
}
