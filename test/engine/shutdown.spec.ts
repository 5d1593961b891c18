import { describe, expect, it } from '@jest/globals';
import { MemoryStore } from 'nestjs-idempotency';
import { startContext } from '../support/apps.js';
import { pass, sleep, useFakeClock } from '../support/clock.js';
import { instanceOn, keys, lineTo, outcomeOf, slowStore, tally } from '../support/instances.js';
import { gate, tampered } from '../support/tools.js';

useFakeClock();

/** Each closes its client as the manual says: in `onApplicationShutdown`, or after `close()`. */
const HOSTS = {
  Nest: async (line) => {
    const client = { onApplicationShutdown: () => void (line.state = 'cut') };
    const { app, service } = await startContext({
      module: { store: line.store },
      providers: [{ provide: 'client', useValue: client }],
    });
    return { service, close: () => app.close() };
  },
  createIdempotency: async (line) => {
    const { service } = instanceOn(line.store);
    return { service, close: () => service.close().then(() => void (line.state = 'cut')) };
  },
};

async function setUp(host) {
  const store = new MemoryStore();
  const line = lineTo(store);
  const { service, close } = await host(line);
  const next = instanceOn(store, { onAbandoned: 'reject', onConflict: 'reject' });
  const start = (key) => {
    const work = gate();
    return {
      ...work,
      outcome: outcomeOf(
        service.execute(key, () => work.pass().then(() => key), { process: 'default' }),
      ),
    };
  };
  return { line, service, close, next, start };
}

describe.each(Object.entries(HOSTS))('shutdown under %s', (_, host) => {
  it('waits for a run whose claim was on its way', async () => {
    const { line, close, next, start } = await setUp(host);
    line.state = 'frozen';
    const run = start('late');
    await pass(0);
    const closed = close();
    await pass(1000);
    line.restore();
    await run.reached;
    await pass(5000);
    run.open();
    await closed;
    expect([await run.outcome, await next.call('late')]).toEqual(['late', 'late']);
  });

  it.each([
    ['during shutdown', 0],
    ['before shutdown', 2500],
  ])('releases a claim that lands after it has timed out %s', async (__, before) => {
    const { line, close, next, start } = await setUp(host);
    line.state = 'frozen';
    const run = start('late');
    await pass(before);
    const closed = close();
    await pass(3500 - before);
    expect(await run.outcome).toBe('STORE_UNAVAILABLE');
    line.restore();
    await pass(1000);
    await closed;
    await pass(60_000);
    expect(await next.call('late')).toBe('ran');
  });

  it('waits for a run that starts while it drains, and gives it its own time', async () => {
    const { close, next, start } = await setUp(host);
    const early = start('early');
    await early.reached;
    const closed = close();
    await pass(8000);
    const late = start('late');
    await late.reached;
    early.open();
    await pass(8000);
    late.open();
    await closed;
    expect([await next.call('early'), await next.call('late')]).toEqual(['early', 'late']);
  });

  it('ends under steady traffic, and keeps every run, with the calls that it makes', async () => {
    const { service, close, next } = await setUp(host);
    const ran: string[] = [];
    const answers: Promise<unknown>[] = [];
    const order = (key) => async () => {
      ran.push(key);
      await new Promise((resolve) => setTimeout(resolve, 500));
      return service.execute(`receipt of ${key}`, () => 'paid', { process: 'default' });
    };
    let isClosed = false;
    for (const [index, key] of keys(60).entries()) {
      if (index === 20) void close().then(() => (isClosed = true));
      answers.push(outcomeOf(service.execute(key, order(key), { process: 'default' })));
      await pass(50);
    }
    expect(isClosed).toBe(true);
    expect(tally(await Promise.all(answers))).toEqual({
      paid: ran.length,
      STORE_UNAVAILABLE: 60 - ran.length,
    });
    expect(tally(await Promise.all(ran.map((key) => next.call(key))))).toEqual({
      paid: ran.length,
    });
  });

  it('gives a result that comes late in a round its own time', async () => {
    const { line, close, next, start } = await setUp(host);
    const run = start('late');
    await run.reached;
    const closed = close();
    await pass(9500);
    line.state = 'cut';
    run.open();
    await pass(1000);
    line.restore();
    await pass(1000);
    await closed;
    expect([await run.outcome, await next.call('late')]).toEqual(['late', 'late']);
  });

  it('ends although the store and the work never do', async () => {
    const { line, close, start } = await setUp(host);
    await start('stuck').reached;
    line.state = 'frozen';
    start('unanswered');
    let isClosed = false;
    void close().then(() => (isClosed = true));
    await pass(30_000);
    expect(isClosed).toBe(true);
  });
});

it('starts no run whose claim comes after the last wait, and releases that claim', async () => {
  const store = new MemoryStore();
  const line = lineTo(store);
  const app = instanceOn(line.store, { storeTimeout: '1m' });
  line.state = 'frozen';
  const answer = app.call('key');
  const closed = app.service.close();
  await pass(11_000);
  await closed;
  line.restore();
  expect([await answer, app.runs]).toEqual(['STORE_UNAVAILABLE', 0]);
  await pass(0);
  expect(await instanceOn(store).service.inspect('key')).toBeUndefined();
});

it('leaves no work running and no claim, although a long line of calls is still waiting for the store', async () => {
  const store = new MemoryStore();
  const line = lineTo(slowStore(store, 10));
  const app = instanceOn(line.store);
  let ended = 0;
  for (const key of keys(2000)) void app.call(key, () => sleep(3000).then(() => ended++));
  await pass(100);
  const running = app.service.close().then(() => ((line.state = 'cut'), app.runs - ended));
  await pass(70_000);
  expect({ running: await running, startedLater: app.runs - ended }).toEqual({
    running: 0,
    startedLater: 0,
  });
  expect(app.runs).toBeGreaterThan(300);
  const next = instanceOn(store, { onAbandoned: 'reject' });
  const retries = await Promise.all(keys(2000).map((key) => next.call(key)));
  expect(tally(retries).OUTCOME_UNKNOWN).toBeUndefined();
});

it('tells the calls that were still in line that the app is shutting down, and runs none unprotected', async () => {
  const { service } = instanceOn(slowStore(new MemoryStore(), 5), { onStoreError: 'proceed' });
  const events: string[] = [];
  service.events$.subscribe(({ type }) => events.push(type));
  let runs = 0;
  const calls = keys(4000).map((key) =>
    service.execute(key, () => void runs++, { process: 'default' }).catch(({ cause }) => cause),
  );
  await pass(100);
  void service.close();
  await pass(70_000);
  const causes = (await Promise.all(calls)).filter(Boolean).map(({ message }) => message);
  expect([...new Set(causes)]).toEqual(['The app is shutting down.']);
  expect(runs).toBe(events.filter((type) => type === 'miss').length);
});

it('does not prolong a round for results that are in line for only a moment', async () => {
  const app = instanceOn(slowStore(new MemoryStore(), 2), { lease: '10m' });
  void app.call('hung', () => new Promise(() => undefined));
  const work = gate();
  const calls = keys(600).map((key) => app.call(key, () => work.pass().then(() => 'ran')));
  await pass(2000);
  let isClosed = false;
  void app.service.close().then(() => (isClosed = true));
  await pass(9900);
  work.open();
  await pass(3000);
  expect({ isClosed, ...tally(await Promise.all(calls)) }).toEqual({ isClosed: true, ran: 600 });
});

it('waits for attempts whose steps keep the line full, although none waits for long', async () => {
  const app = instanceOn(slowStore(new MemoryStore(), 2), { lease: '10m' });
  let ended = 0;
  const steps = async (attempt) => {
    for (const name of keys(8)) await attempt.step(name, () => 1);
    ended++;
  };
  for (const key of keys(500)) void app.call(key, steps);
  await pass(3000);
  const atClose = app.service.close().then(() => ended);
  await pass(40_000);
  expect({ started: app.runs, ended: await atClose }).toEqual({ started: 500, ended: 500 });
});

it('waits for results that are still in line for a store that answers', async () => {
  const store = new MemoryStore();
  const { complete } = slowStore(store, 5);
  const line = lineTo(tampered(store, { complete }));
  const app = instanceOn(line.store, { lease: '10m' });
  for (const key of keys(2500)) void app.call(key, () => sleep(100).then(() => 'first'));
  await pass(200);
  const closed = app.service.close().then(() => (line.state = 'cut'));
  await pass(20_000);
  await closed;
  const next = instanceOn(store, { onConflict: 'reject' });
  expect(tally(await Promise.all(keys(2500).map((key) => next.call(key))))).toEqual({
    first: 2500,
  });
});

it('lets no more calls at the store for having refused those that were in line', async () => {
  const store = new MemoryStore();
  const claims = { inFlight: 0, most: 0 };
  const claim = async (key, given) => {
    claims.most = Math.max(claims.most, ++claims.inFlight);
    // Slow enough that the limiter does not widen.
    await sleep(1200);
    claims.inFlight--;
    return store.claim(key, given);
  };
  const complete = (key, given, record) =>
    sleep(1200).then(() => store.complete(key, given, record));
  const app = instanceOn(tampered(store, { claim, complete }), { lease: '10m' });
  void app.call('running', () => sleep(5000));
  await pass(1500);
  void app.service.close();
  for (const key of keys(5000)) void app.call(key, () => app.call(`receipt-${key}`));
  await pass(60_000);
  expect(claims.most).toBeGreaterThan(0);
  expect(claims.most).toBeLessThan(300);
});

it('runs a call that an attempt starts in the last round, and does not wait for', async () => {
  const store = new MemoryStore();
  // So that the attempt has ended by the time that its call wins the key.
  const claim = (key, given) => sleep(10).then(() => store.claim(key, given));
  const app = instanceOn(tampered(store, { claim }));
  let receipt: Promise<unknown> | undefined;
  void app.call('order', () => sleep(25_000).then(() => void (receipt = app.call('receipt'))));
  await pass(100);
  const closed = app.service.close();
  for (const key of ['in round 1', 'in round 2']) {
    await pass(8500);
    void app.call(key, () => sleep(9000));
  }
  await pass(20_000);
  await closed;
  expect(await receipt).toBe('ran');
});

it('takes the calls of an attempt that began before shutdown, however long it runs', async () => {
  const { service, close, start } = await setUp(HOSTS.Nest);
  const work = gate();
  const order = () =>
    work.pass().then(() => service.execute('receipt', () => 'paid', { process: 'default' }));
  const answer = outcomeOf(service.execute('order', order, { process: 'default' }));
  await work.reached;
  const closed = close();
  const others: ReturnType<typeof start>[] = [];
  for (const key of ['in round 1', 'in round 2']) {
    await pass(9000);
    others.push(start(key));
  }
  await pass(3000);
  work.open();
  expect(await answer).toBe('paid');
  for (const { open } of others) open();
  await closed;
});
