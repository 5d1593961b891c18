import { describe, expect, it, jest } from '@jest/globals';
import { MemoryStore } from 'nestjs-idempotency';
import { pass, sleep, useFakeClock } from '../support/clock.js';
import { instanceOn, keys, lineTo, slowStore, tally } from '../support/instances.js';
import { down, gate, STORE_METHODS, tampered, TRANSACTION_METHODS } from '../support/tools.js';

useFakeClock();

const MEGABYTE = 'x'.repeat(1_000_000);

/** Starts `perTick` new keys every 100 ms, and gives their calls. */
async function steadyCalls(app, { ticks, perTick, prefix = 'tick' }) {
  const calls: Promise<unknown>[] = [];
  for (let tick = 0; tick < ticks; tick++) {
    calls.push(...keys(perTick, `${prefix}-${tick}`).map((key) => app.call(key)));
    await pass(100);
  }
  return calls;
}

const never = () => new Promise(() => undefined);

/** A store that carries out each call after `wait`. */
function delayedStore(wait: (key: string) => Promise<unknown>) {
  const store = new MemoryStore();
  const delayed =
    (method) =>
    (key, ...rest) =>
      wait(key).then(() => store[method](key, ...rest));
  return Object.fromEntries(STORE_METHODS.map((name) => [name, delayed(name)]));
}

function setUp(options = {}) {
  const store = new MemoryStore();
  const line = lineTo(store);
  return { line, app: instanceOn(line.store, options), other: instanceOn(store) };
}

describe('a store that has stopped answering', () => {
  it('is sent a bounded number of calls, however many arrive', async () => {
    const { line, app } = setUp();
    line.state = 'frozen';
    const calls = await steadyCalls(app, { ticks: 80, perTick: 40 });
    await pass(2000);
    expect(tally(await Promise.all(calls))).toEqual({ STORE_UNAVAILABLE: 3200 });
    expect(line.sent.length).toBeLessThan(300);
  });

  it('is refused at once, and serves again as soon as it answers', async () => {
    const { line, app } = setUp();
    line.state = 'frozen';
    const timedOut = keys(10).map((key) => app.call(key));
    await pass(2000);
    await Promise.all(timedOut);
    // No time passes here. The first may go as a probe.
    void app.call('probe');
    expect(await app.call('refused')).toBe('STORE_UNAVAILABLE');
    expect(line.sent.map(({ key }) => key)).not.toContainEqual(expect.stringContaining('refused'));

    line.restore();
    await pass(0);
    expect(await app.call('refused')).toBe('ran');
  });

  it('is found again by a probe, if the calls that it had are lost', async () => {
    const store = new MemoryStore();
    let isSilent = true;
    const claim = (key, bid) => (isSilent ? new Promise(() => undefined) : store.claim(key, bid));
    const app = instanceOn(tampered(store, { claim }));
    for (const key of keys(500)) void app.call(key);
    await pass(5000);
    isSilent = false;
    await pass(1000);
    expect(await app.call('probe')).toBe('ran');
    const calls = keys(500, 'later').map((key) => app.call(key));
    expect(tally(await Promise.all(calls))).toEqual({ ran: 500 });
  });

  it('has the claims that landed late released, so that their keys are not abandoned', async () => {
    const { line, app, other } = setUp();
    line.state = 'frozen';
    for (const key of keys(300)) void app.call(key);
    await pass(8000);
    line.restore();
    await pass(1000);
    const retries = keys(300).map((key) => other.call(key, undefined, { onConflict: 'reject' }));
    expect(tally(await Promise.all(retries))).toEqual({ ran: 300 });
    expect(app.runs).toBe(0);
  });

  it('is not mistaken for one in which a few keys are locked', async () => {
    const store = new MemoryStore();
    const claim = (key, bid) =>
      key.includes('locked') ? new Promise(() => undefined) : store.claim(key, bid);
    const app = instanceOn(tampered(store, { claim }));
    for (const key of keys(400, 'locked')) {
      void app.call(key);
      expect(await app.call(`free-${key.slice(7)}`)).toBe('ran');
      await pass(50);
    }
  });
});

it.each([
  ['one', 1, 2],
  ['every', Infinity, 8],
])(
  'runs no crowd of duplicates unprotected if %s claim fails',
  async (_name, failures, mostRuns) => {
    const store = new MemoryStore();
    let claims = 0;
    const fails = () => (failures === 1 ? ++claims === 4 : true);
    const claim = (key, given) =>
      fails() ? sleep(5).then(down) : sleep(5).then(() => store.claim(key, given));
    const app = instanceOn(tampered(store, { claim }), { onStoreError: 'proceed' });
    const calls = keys(50).map(() => app.call('key'));
    await pass(5000);
    await Promise.all(calls);
    expect(app.runs).toBeGreaterThan(0);
    expect(app.runs).toBeLessThanOrEqual(mostRuns);
  },
);

it('serves the shards that answer, while the writes of many calls are stuck on one that does not', async () => {
  let isShardSilent = false;
  const app = instanceOn(
    delayedStore((key) => (isShardSilent && key.includes('silent') ? never() : sleep(5))),
  );
  for (const key of keys(600, 'silent')) void app.call(key, () => sleep(3300));
  const slow = app.call('slow', () => sleep(40_000).then(() => 'ran'));
  await pass(500);
  isShardSilent = true;
  for (const key of keys(600, 'silent-late')) void app.call(key);
  // The results are on their way, and none has timed out yet.
  await pass(3000);

  const quick: unknown[] = [];
  for (const key of keys(5, 'quick')) {
    void app.call(key).then((answer) => quick.push(answer));
    await pass(200);
  }
  expect(tally(quick)).toEqual({ ran: 5 });

  const calls = await steadyCalls(app, { ticks: 400, perTick: 1 });
  await pass(1000);
  const { ran } = tally(await Promise.all([...calls, slow]));
  expect(ran).toBeGreaterThan(395);
  expect(app.events.filter(({ type, key }) => type === 'lease-lost' && key === 'slow')).toEqual([]);
});

it('serves the steps of other calls, while those of one call are stuck on its shard', async () => {
  const store = new MemoryStore();
  const claim = (key, given) => (/silent.*step/.test(key) ? never() : store.claim(key, given));
  const app = instanceOn(tampered(store, { claim }));
  void app.call('silent', (attempt) =>
    Promise.all(keys(600).map((name) => attempt.step(name, () => 1))),
  );
  await pass(300);
  const answers: unknown[] = [];
  for (const key of keys(5)) {
    const call = app.call(key, (attempt) => attempt.step('only', () => 'ran'));
    void call.then((answer) => answers.push(answer));
    await pass(200);
  }
  expect(tally(answers)).toEqual({ ran: 5 });
});

it('refuses no call to the shards that answer, while a third of the traffic goes to one that does not', async () => {
  const app = instanceOn(
    delayedStore((key) => (Number(/\d+$/.exec(key)) % 3 === 0 ? never() : sleep(40))),
  );
  const calls = await steadyCalls(app, { ticks: 140, perTick: 48 });
  await pass(5000);
  expect(tally(await Promise.all(calls)).ran).toBe(140 * 32);
});

describe('a store that is slower than the calls that arrive', () => {
  it.each(['reject', 'proceed'])(
    'keeps serving at its own rate under onStoreError: %s',
    async (onStoreError) => {
      // 100 operations a second, which is 50 calls.
      const slowed = slowStore(new MemoryStore(), 10);
      const app = instanceOn(slowed, { onStoreError });
      const calls = await steadyCalls(app, { ticks: 300, perTick: 10 });
      expect(slowed.backlog()).toBeLessThan(2000);
      await pass(5000);
      const { ran, STORE_UNAVAILABLE: refused } = tally(await Promise.all(calls));
      expect(ran).toBeGreaterThan(0.9 * 50 * 30);
      // What is dropped unsent does not run unprotected.
      expect(refused).toBeGreaterThan(1000);
    },
  );

  it('serves 3,000 parallel steps, and replays another key meanwhile', async () => {
    const app = instanceOn(slowStore(new MemoryStore(), 1), { onStoreError: 'proceed' });
    void app.call('paid', () => 'once');
    await pass(100);
    const steps = (attempt) => Promise.all(keys(3000).map((name) => attempt.step(name, () => 1)));
    const batch = app.call('batch', steps);
    await pass(100);
    const retry = app.call('paid', () => 'twice');
    await pass(15_000);
    expect({ steps: tally([await batch].flat()), retry: await retry }).toEqual({
      steps: { 1: 3000 },
      retry: 'once',
    });
  });

  it('serves parallel steps whose writes are slow, although other calls are answered at once', async () => {
    const store = new MemoryStore();
    const { complete } = slowStore(store, 5);
    const app = instanceOn(tampered(store, { complete }));
    const batch = app.call('batch', (attempt) =>
      Promise.all(keys(1000).map((name) => attempt.step(name, () => 1))),
    );
    for (let tick = 0; tick < 70; tick++) {
      void app.service.inspect('other');
      await pass(200);
    }
    expect(tally([await batch].flat())).toEqual({ 1: 1000 });
  });

  it.each(['claim', 'complete', 'release'])(
    'lets no call of a burst time out if only %s is slow, and the other calls overtake it',
    async (method) => {
      const store = new MemoryStore();
      const app = instanceOn(tampered(store, { [method]: slowStore(store, 2)[method] }));
      const work = method === 'release' ? () => Promise.reject(new Error('failed')) : () => 'ran';
      const calls = keys(5000).map((key) => app.call(key, work));
      await pass(12_000);
      expect(tally(await Promise.all(calls))).toEqual({
        [method === 'release' ? 'failed' : 'ran']: 5000,
      });
      expect(app.events.filter(({ type }) => type === 'error').length).toBe(0);
    },
  );

  it('lets no call of a burst time out if it becomes three times as slow midway', async () => {
    const slowed = slowStore(new MemoryStore(), 1);
    const app = instanceOn(slowed);
    const calls = keys(4000).map((key) => app.call(key));
    await pass(3500);
    slowed.pace.milliseconds = 3;
    await pass(20_000);
    expect(tally(await Promise.all(calls))).toEqual({ ran: 4000 });
    expect(app.events.filter(({ type }) => type === 'error').length).toBe(0);
  });

  it('serves a burst whole although its last calls wait for over half a lease', async () => {
    const app = instanceOn(slowStore(new MemoryStore(), 5));
    const calls = keys(2000).map((key) => app.call(key));
    await pass(25_000);
    expect(tally(await Promise.all(calls))).toEqual({ ran: 2000 });
  });

  it('finishes parallel steps before it starts more, so that their leases need no renewal', async () => {
    const slowed = slowStore(new MemoryStore(), 5);
    const renewed = new Set();
    const renew = (key, claim) => (renewed.add(key), slowed.renew(key, claim));
    const app = instanceOn({ ...slowed, renew });
    const batch = app.call('batch', (attempt) =>
      Promise.all(keys(3000).map((name) => attempt.step(name, () => 1))),
    );
    await pass(50_000);
    expect(tally([await batch].flat())).toEqual({ 1: 3000 });
    expect(renewed.size).toBeLessThan(5);
  });

  it('keeps every large result if only those are slow, and serves small calls meanwhile', async () => {
    const store = new MemoryStore();
    const slowed = slowStore(store, 30);
    const complete = (key, claim, record) =>
      (record.length > 1000 ? slowed : store).complete(key, claim, record);
    const app = instanceOn(tampered(store, { complete }));
    for (const key of keys(400, 'large')) void app.call(key, () => MEGABYTE.slice(0, 300_000));
    const calls = await steadyCalls(app, { ticks: 130, perTick: 10 });
    expect(tally(await Promise.all(calls))).toEqual({ ran: 1300 });
    const kept = app.events.flatMap((event) => (event.type === 'complete' ? [event.kept] : []));
    expect(tally(kept)).toEqual({ true: 1700 });
  });

  it('starts work no faster than its results are written', async () => {
    const app = instanceOn(slowStore(new MemoryStore(), 0.5));
    let unwritten = 0;
    const work = () => sleep(500).then(() => unwritten++);
    for (const key of keys(6000)) void app.call(key, work).then(() => unwritten--);
    await pass(4000);
    expect(unwritten).toBeLessThan(1500);
  });

  it('sheds new calls rather than fail those whose steps have begun', async () => {
    const app = instanceOn(slowStore(new MemoryStore(), 10));
    const steps = (attempt) =>
      Promise.all(keys(12).map((name) => attempt.step(name, () => 1))).then(() => 'ran');
    const calls: Promise<unknown>[] = [];
    for (const key of keys(360)) {
      calls.push(app.call(key, steps));
      await pass(125);
    }
    await pass(90_000);
    expect(app.events.filter(({ type }) => type === 'lease-lost').length).toBe(0);
    expect(tally(await Promise.all(calls)).ran).toBeGreaterThan(0.9 * app.runs);
  });

  it('does not take a second burst for overload, if the first is still in line', async () => {
    const app = instanceOn(slowStore(new MemoryStore(), 1));
    const first = keys(4000, 'first').map((key) => app.call(key));
    await pass(3000);
    const second = keys(2000, 'second').map((key) => app.call(key));
    await pass(12_000);
    expect(tally(await Promise.all([...first, ...second]))).toEqual({ ran: 6000 });
  });

  it('serves a burst that was started while the event loop stood still', async () => {
    const app = instanceOn(slowStore(new MemoryStore(), 1));
    const calls: Promise<unknown>[] = [];
    const now = performance.now.bind(performance);
    let stalled = 0;
    const clock = jest.spyOn(performance, 'now').mockImplementation(() => now() + stalled);
    for (const key of keys(3500)) {
      calls.push(app.call(key));
      // Two milliseconds of CPU for each, with no turn of the event loop in between.
      stalled += await Promise.resolve(2);
    }
    await pass(20_000);
    clock.mockRestore();
    expect(tally(await Promise.all(calls))).toEqual({ ran: 3500 });
  });

  it('refuses a call whose transaction has not begun in 10 seconds, and never runs it', async () => {
    const [store, connection] = [new MemoryStore(), gate()];
    const transactions = { run: (work) => connection.pass().then(() => work({})) };
    const app = instanceOn(
      tampered(store, Object.fromEntries(TRANSACTION_METHODS.map((name) => [name, down]))),
      { transactions },
    );
    const answer = app.call('key', undefined, { transactional: true });
    await pass(10_000);
    expect(await answer).toBe('STORE_UNAVAILABLE');
    connection.open();
    await pass(0);
    expect([app.runs, await app.service.inspect('key')]).toEqual([0, undefined]);
  });
});

describe('a store that is far away, and keeps up', () => {
  const distant = (latency) => instanceOn(delayedStore(() => sleep(latency)));

  it('serves a large burst whole', async () => {
    const app = distant(200);
    const calls = keys(5000).map((key) => app.call(key));
    await pass(3000);
    expect(tally(await Promise.all(calls))).toEqual({ ran: 5000 });
  });

  it('serves steady calls that each take over half of storeTimeout', async () => {
    const app = distant(1100);
    const calls = await steadyCalls(app, { ticks: 100, perTick: 10 });
    await pass(3000);
    expect(tally(await Promise.all(calls))).toEqual({ ran: 1000 });
  });

  it.each([
    [100, 300, 0],
    [20, 300, 3000],
    [30, 700, 3000],
  ])(
    'serves %i calls each 100 ms again once it has moved to %i ms away, with an outage of %i ms',
    async (perTick, latency, outage) => {
      let distance = 1;
      const line = lineTo(delayedStore(() => sleep(distance)));
      const app = instanceOn(line.store);
      void (await steadyCalls(app, { ticks: 5, perTick, prefix: 'near' }));
      line.state = 'frozen';
      void (await steadyCalls(app, { ticks: outage / 100, perTick, prefix: 'away' }));
      distance = latency;
      line.restore();
      const calls = await steadyCalls(app, { ticks: 100, perTick });
      await pass(4000);
      expect(tally(await Promise.all(calls.slice(-20 * perTick)))).toEqual({ ran: 20 * perTick });
    },
  );

  it('writes the results of an outage at once, although new calls keep coming', async () => {
    const line = lineTo(delayedStore(() => sleep(300)));
    const app = instanceOn(line.store);
    const work = gate();
    for (const key of keys(1500, 'held')) void app.call(key, work.pass);
    await pass(2000);
    line.state = 'cut';
    work.open();
    await pass(3000);
    line.restore();
    void (await steadyCalls(app, { ticks: 50, perTick: 50 }));
    const written = app.events.filter(({ type, key }) => type === 'complete' && /held/.test(key));
    expect(written.length).toBe(1500);
  });

  it('keeps every result of a burst that is past the limit on unwritten ones', async () => {
    const app = distant(200);
    for (const key of keys(80)) void app.call(key, () => MEGABYTE);
    await pass(3000);
    const completions = app.events.flatMap((event) =>
      event.type === 'complete' ? [event.kept] : [],
    );
    expect(tally(completions)).toEqual({ true: 80 });
  });
});

describe('results that wait for the store', () => {
  const large = ({ sent }) => sent.filter(({ bytes }) => bytes > MEGABYTE.length).length;

  async function finishWhileFrozen(count) {
    const { line, app, other } = setUp({ storeTimeout: 200 });
    const ends = await Promise.all(keys(count).map((key) => app.begin(key, MEGABYTE)));
    line.state = 'frozen';
    const pending = Promise.all(ends.map((end) => end()));
    await pass(5000);
    const answers = (await pending).map((answer) => answer === MEGABYTE);
    const copies = large(line);
    line.restore();
    await pass(2000);
    const retries = await Promise.all(keys(count).map((key) => other.call(key)));
    const kept = tally(retries.map((value) => (value === MEGABYTE ? 'replayed' : value)));
    return { answers: tally(answers), copies, kept, reruns: other.runs };
  }

  it('have one copy each in flight', async () => {
    expect(await finishWhileFrozen(30)).toEqual({
      answers: { true: 30 },
      copies: 30,
      kept: { replayed: 30 },
      reruns: 0,
    });
  });

  it('are kept up to 64 MiB, and past that count as done', async () => {
    expect(await finishWhileFrozen(80)).toEqual({
      answers: { true: 80 },
      copies: 67,
      kept: { replayed: 67, RESULT_UNAVAILABLE: 13 },
      reruns: 0,
    });
  });
});

describe('a result that the store will not take', () => {
  function refusingLarge(refusal) {
    const store = new MemoryStore();
    const limit = { bytes: 1000 };
    const complete = (key, claim, record) =>
      record.length > limit.bytes ? refusal() : store.complete(key, claim, record);
    return { limit, app: instanceOn(tampered(store, { complete })), other: instanceOn(store) };
  }

  it.each([
    ['rejects', down],
    ['never answers', () => new Promise(() => undefined)],
  ])('counts as done if the store %s', async (_, refusal) => {
    const { app, other } = refusingLarge(refusal);
    const first = app.call('key', () => MEGABYTE);
    await pass(60_000);
    expect(await first).toHaveLength(MEGABYTE.length);
    expect(app.events).toContainEqual(expect.objectContaining({ type: 'complete', kept: false }));
    expect(await other.call('key')).toBe('RESULT_UNAVAILABLE');
  });

  it('counts as done before its caller is answered, in case the process then ends', async () => {
    const { app, other } = refusingLarge(down);
    await app.call('key', () => MEGABYTE);
    expect(await other.service.inspect('key')).toMatchObject({ state: 'completed' });
  });

  it('is not replaced by the mark if it was stored, and only the answer was lost', async () => {
    const store = new MemoryStore();
    const line = lineTo(
      tampered(store, {
        complete: (key, claim, record) => store.complete(key, claim, record).then(down),
      }),
    );
    await instanceOn(line.store).call('key', () => 'paid');
    line.state = 'cut';
    expect(await instanceOn(store).service.inspect('key')).toMatchObject({ value: 'paid' });
  });

  it('is sent again if the mark may have landed on top of it', async () => {
    const store = new MemoryStore();
    // When each write lands, and how long its answer then takes: first the result, then the mark.
    const timings = [
      [3000, 1070],
      [1000, 1010],
    ];
    const complete = async (key, claim, record) => {
      const [landing, answering] = timings.shift() ?? [0, 0];
      await sleep(landing);
      return store.complete(key, claim, record).finally(() => sleep(answering));
    };
    void instanceOn(tampered(store, { complete })).call('key', () => 'paid');
    await pass(20_000);
    expect(await instanceOn(store).service.inspect('key')).toMatchObject({ value: 'paid' });
  });

  it('is not undone by a mark that lands after it', async () => {
    const store = new MemoryStore();
    const writes = [down, (write) => sleep(5000).then(write)];
    const complete = (key, claim, record) => {
      const write = () => store.complete(key, claim, record);
      return writes.shift()?.(write) ?? write();
    };
    void instanceOn(tampered(store, { complete })).call('key', () => 'paid');
    await pass(10_000);
    expect(await instanceOn(store).service.inspect('key')).toMatchObject({ value: 'paid' });
  });

  it('is still stored if the refusal was a passing one', async () => {
    const { limit, app, other } = refusingLarge(down);
    await app.call('key', () => MEGABYTE);
    await pass(3000);
    limit.bytes = Infinity;
    await pass(1000);
    expect(await other.call('key')).toHaveLength(MEGABYTE.length);
  });
});
