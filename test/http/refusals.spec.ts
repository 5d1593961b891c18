import { expect, it } from '@jest/globals';
import {
  BadRequestException,
  Body,
  Catch,
  HttpException,
  UseFilters,
  UseInterceptors,
} from '@nestjs/common';
import { MemoryStore } from 'nestjs-idempotency';
import { catchError } from 'rxjs';
import { expectRefusal, expectReplay } from '../support/apps.js';
import { until } from '../support/servers/process.js';
import { eachServer, eachStack } from '../support/stacks.js';
import { gate, logged, tampered } from '../support/tools.js';

const numbered = ({ run }) => ({ run });
const down = () => Promise.reject(new Error('connection refused'));

eachServer(({ route }) => {
  it('touches no store for a request with no key, or with a method that is not listed', async () => {
    const store = tampered(new MemoryStore(), { claim: down });
    const app = await route(numbered, { module: { store } });
    const answers = [
      await app.send({ key: null }),
      await app.send({ key: null }),
      await app.send({ method: 'GET' }),
    ];
    expect(answers.map(({ json }) => json.run)).toEqual([1, 2, 3]);
    expect(app.events).toEqual([]);
  });

  it('runs one of many concurrent duplicates, and answers the others 409', async () => {
    const work = gate();
    const app = await route(() => work.pass(), { options: { retryAfter: '1500ms' } });
    const first = app.send();
    await work.reached;
    for (const answer of await Promise.all(Array.from({ length: 10 }, () => app.send()))) {
      expectRefusal(answer, 409, 'KEY_IN_USE');
      expect(answer.headers['retry-after']).toBe('2');
    }
    expectRefusal(await app.send({ body: { other: true } }), 422, 'KEY_REUSED');
    work.open();
    expectReplay(await first, await app.send());
    expect(app.runs).toBe(1);
  });

  it('lets a duplicate wait for the result', async () => {
    const work = gate();
    const app = await route(() => work.pass().then(Math.random), {
      options: { onConflict: 'wait' },
    });
    const first = app.send();
    await work.reached;
    const second = app.send();
    await app.seen('contention');
    work.open();
    expectReplay(await first, await second);
    expect(app.runs).toBe(1);
  });

  it("leaves the holder's claim alone when a wait runs out", async () => {
    const work = gate();
    const app = await route(() => work.pass(), {
      options: { onConflict: 'wait', wait: { retries: 2, interval: 1 } },
    });
    const first = app.send();
    await work.reached;
    expectRefusal(await app.send(), 409, 'WAIT_EXHAUSTED');
    work.open();
    expectReplay(await first, await app.send());
  });

  it('refuses a missing key where one is required', async () => {
    const app = await route(numbered, { options: { required: true, header: 'X-Request-Key' } });
    const answer = await app.send();
    expectRefusal(answer, 400, 'KEY_REQUIRED');
    expect(answer.json.detail).toContain('X-Request-Key');
    expect(app.runs).toBe(0);
  });

  it('refuses a key that is not usable, and says why', async () => {
    const app = await route(numbered);
    const faults: [string | string[], string][] = [
      ['', 'empty'],
      ['""', 'empty'],
      ['k'.repeat(256), 'longer than 255'],
      ['clé', 'printable ASCII'],
      ['a\tb', 'printable ASCII'],
      [['a', 'b'], 'twice'],
      ['"open', 'quoted'],
    ];
    for (const [key, fault] of faults) {
      const answer = await app.send({ key });
      expectRefusal(answer, 400, 'KEY_INVALID');
      expect(answer.json.detail).toContain(fault);
    }
    const rejected = { type: 'rejected', code: 'IDEMPOTENCY_KEY_INVALID', key: '' };
    expect({ runs: app.runs, events: app.events }).toEqual({
      runs: 0,
      events: faults.map(() => expect.objectContaining(rejected)),
    });
  });

  it('takes any printable key as text', async () => {
    const app = await route(numbered);
    const keys = [
      `'); DROP TABLE x; --`,
      `]] redis.call('flushall') --`,
      '{slot}',
      '%0041',
      'A',
      'a:b',
      '__proto__',
      'k'.repeat(255),
      'k'.repeat(254) + 'x',
    ];
    for (const key of keys) expectReplay(await app.send({ key }), await app.send({ key }));
    expect(app.runs).toBe(keys.length);
  });

  it.each([500, 503, 408, 425, 429])('frees the key after a %i, thrown or set', async (status) => {
    const app = await route(({ run, res }) => {
      if (run === 1) throw new HttpException('no', status);
      if (run === 2) res.status(status);
    });
    const statuses = [
      (await app.send()).status,
      (await app.send()).status,
      (await app.send()).status,
    ];
    const { replayed } = await app.send();
    expect({ statuses, replayed, runs: app.runs }).toEqual({
      statuses: [status, status, 200],
      replayed: true,
      runs: 3,
    });
  });

  it('frees the key after an unexpected error, and after a 500 through @Res()', async () => {
    const app = await route(
      ({ run, res }) =>
        run === 1
          ? Promise.reject(new Error('bug'))
          : void res.status(run === 2 ? 500 : 201).send(),
      { ownsResponse: true },
    );
    expect([
      (await app.send()).status,
      (await app.send()).status,
      (await app.send()).status,
    ]).toEqual([500, 500, 201]);
  });

  it('records what cacheable says', async () => {
    const app = await route(
      ({ req }) => Promise.reject(new HttpException('no', Number(req.url.split('/').pop()))),
      {
        options: { cacheable: (status) => status === 502 },
      },
    );
    for (const status of [502, 502, 400, 400]) {
      await app.send({ key: `${status}`, path: `/things/${status}` });
    }
    expect(app.runs).toBe(3);
  });

  it('answers 503 without running when the store is down, or runs unprotected if told to', async () => {
    const store = tampered(new MemoryStore(), { claim: down });
    const careful = await route(numbered, { module: { store } });
    const answer = await careful.send();
    expectRefusal(answer, 503, 'STORE_UNAVAILABLE');
    expect(answer.headers['retry-after']).toBe('1');
    expect(careful.runs).toBe(0);
    expect(answer.text).not.toContain('connection refused');

    const eager = await route(numbered, { module: { store, onStoreError: 'proceed' } });
    expect([(await eager.send()).json, (await eager.send()).json]).toEqual([
      { run: 1 },
      { run: 2 },
    ]);
  });

  it('answers 503 when the store is slow, and releases the claim that lands late', async () => {
    const store = new MemoryStore();
    const [slow, released] = [gate(), gate()];
    const claim = (key, given) => slow.pass().then(() => store.claim(key, given));
    const release = (key, given) => store.release(key, given).then(() => void released.pass());
    const late = await route(numbered, {
      module: { store: tampered(store, { claim, release }), storeTimeout: 30 },
    });
    expectRefusal(await late.send(), 503, 'STORE_UNAVAILABLE');
    slow.open();
    await released.reached;
    const healthy = await route(numbered, { module: { store } });
    const { status } = await healthy.send();
    expect({ status, lateRuns: late.runs }).toEqual({ status: 200, lateRuns: 0 });
  });

  it('delivers a result that could not be stored, keeps the claim, and stores it later', async () => {
    const store = new MemoryStore();
    const errors: string[] = [];
    let isDown = true;
    const complete = (key, claim, record) => (isDown ? down() : store.complete(key, claim, record));
    const app = await route(numbered, {
      module: {
        store: tampered(store, { complete }),
        onError: (error) => errors.push(error.message),
      },
    });
    const first = await app.send();
    expectRefusal(await app.send(), 409, 'KEY_IN_USE');
    isDown = false;
    await app.seen('complete');
    expectReplay(first, await app.send());
    expect(errors).toContain('connection refused');
  });

  it.each([
    ['of a later version', [2, 2, 0, 0, 200, 0, 0, 0, 2, 123, 125]],
    ['that is cut short', [1, 2, 0, 0, 200, 0, 0, 9, 9]],
    ['with damaged headers', [1, 2, 0, 0, 200, 0, 0, 0, 1, 123]],
    ['that is empty', []],
  ])('answers 500 for a record %s, even under onStoreError: proceed', async (_name, bytes) => {
    const store = new MemoryStore();
    const complete = (key, claim) => store.complete(key, claim, Buffer.from(bytes));
    const app = await route(numbered, {
      module: { store: tampered(store, { complete }), onStoreError: 'proceed' },
    });
    await app.send();
    expectRefusal(await app.send(), 500, 'RECORD_UNREADABLE');
    expect(app.runs).toBe(1);
  });

  it('takes over from an attempt that stopped renewing, which then must not answer', async () => {
    const store = new MemoryStore();
    const work = gate();
    let signal;
    const stalled = await route(
      ({ attempt, res }) => (
        (signal = attempt.signal),
        work.pass().then(() => void res.header('set-cookie', 'a=b').header('location', '/stale'))
      ),
      { module: { store: tampered(store, { renew: down }), lease: 60 } },
    );
    const strict = await route(numbered, { module: { store, onAbandoned: 'reject' } });
    const heir = await route(({ attempt }) => ({ takeover: attempt.takeover }), {
      module: { store, onAbandoned: 'retry' },
    });

    const late = stalled.send();
    await work.reached;
    await until(
      'the lease to lapse',
      async () => signal.aborted && (await strict.send()).status !== 409,
    );
    expectRefusal(await strict.send(), 410, 'OUTCOME_UNKNOWN');
    const first = await heir.send();
    expect(first.json).toEqual({ takeover: true });

    work.open();
    expectRefusal(await late, 409, 'KEY_IN_USE');
    expect(Object.keys((await late).headers)).not.toEqual(expect.arrayContaining(['location']));
    expectReplay(first, await stalled.send());
    expect({ stalled: stalled.runs, strict: strict.runs, heir: heir.runs }).toEqual({
      stalled: 1,
      strict: 0,
      heir: 1,
    });
  });
});

eachStack(({ route }) => {
  it('frees the key after a 500 that a passthrough handler sends itself', async () => {
    const app = await route(({ run, res }) => (run === 1 ? res.status(500).send() : 'second'), {
      passthrough: true,
    });
    expect((await app.send()).status).toBe(500);
    expect((await app.send()).text).toBe('second');
  });

  it('shows refusals to interceptors as HttpExceptions', async () => {
    const mask = catchError((error) =>
      Promise.reject(error instanceof HttpException ? error : new Error('masked')),
    );
    const app = await route(numbered, {
      decorators: [UseInterceptors({ intercept: (_, next) => next.handle().pipe(mask) })],
    });
    await app.send();
    expectRefusal(await app.send({ method: 'PUT' }), 422, 'KEY_REUSED');
  });

  it('frees the key when a pipe refuses, but not when the handler gives the same 400', async () => {
    const transform = (body) =>
      body.amount > 0 ? body : Promise.reject(new BadRequestException());
    const app = await route(() => Promise.reject(new BadRequestException()), {
      parameters: [Body({ transform })],
    });
    const { status } = await app.send({ body: { amount: -1 } });
    expect({ status, runs: app.runs }).toEqual({ status: 400, runs: 0 });
    expectReplay(await app.send({ body: { amount: 1 } }), await app.send({ body: { amount: 1 } }));
    expect(app.runs).toBe(1);
  });

  it("shows refusals to the app's filters", async () => {
    @Catch(HttpException)
    class Envelope {
      catch(exception, host) {
        host
          .switchToHttp()
          .getResponse()
          .status(exception.getStatus())
          .send({ failure: exception.code });
      }
    }
    const app = await route(numbered, { decorators: [UseFilters(Envelope)] });
    const answer = await app.send({ key: '' });
    expect(answer.json).toEqual({ failure: 'IDEMPOTENCY_KEY_INVALID' });
    expect(answer.headers['content-type']).toBe('application/json; charset=utf-8');
  });

  it('keeps its message and its code through a filter that knows only the errors of Nest', async () => {
    @Catch(HttpException)
    class Envelope {
      catch(exception, host) {
        const response = host.switchToHttp().getResponse();
        response.status(exception.getStatus()).send({ why: exception.getResponse().message });
      }
    }
    const app = await route(numbered, { decorators: [UseFilters(Envelope)] });
    const { json, headers } = await app.send({ key: '' });
    expect({ json, code: headers['idempotency-error-code'] }).toEqual({
      json: { why: 'The idempotency key is empty.' },
      code: 'IDEMPOTENCY_KEY_INVALID',
    });
  });

  it('lets a filter change its message', async () => {
    @Catch(HttpException)
    class Translating {
      catch(exception, host) {
        const body = exception.getResponse();
        body.message = [body.message];
        host
          .switchToHttp()
          .getResponse()
          .status(exception.getStatus())
          .send({ ...body });
      }
    }
    const app = await route(numbered, { decorators: [UseFilters(Translating)] });
    expect((await app.send({ key: '' })).json.message).toEqual(['The idempotency key is empty.']);
  });

  it("answers a service call's refusal in the same way, with a key or without, and does not record it", async () => {
    const app = await route(({ run }) =>
      app.service.execute('inner', () => 'ok', {
        process: 'default',
        fingerprint: run < 3 ? 'other' : 'same',
      }),
    );
    await app.service.execute('inner', () => 'ok', { process: 'default', fingerprint: 'same' });
    expectRefusal(await app.send({ key: null }), 422, 'KEY_REUSED');
    expectRefusal(await app.send(), 422, 'KEY_REUSED');
    const { text } = await app.send();
    expect({ text, warnings: logged('warn'), errors: logged('error') }).toEqual({
      text: 'ok',
      warnings: [],
      errors: [],
    });
  });
});
