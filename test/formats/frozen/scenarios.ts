// What the recorder has a release write to every store, and what a retry must then get.
import { UseInterceptors } from '@nestjs/common';
import { NoFilesInterceptor } from '@nestjs/platform-express';
import { webhook } from 'nestjs-idempotency';
import { typed } from '../../support/client.js';
import {
  diesAt,
  finishes,
  hangsAt,
  inTurn,
  isMarkedDone,
  isRenewed,
  isResolved,
  throwsAt,
  ttl,
  type Scenario,
  type Work,
} from './attempts.js';
import { event, message, method, route, serviceCall } from './calls.js';

class Receipt {
  constructor(readonly by: string) {}
}
class Invoice {}

/** Two steps. The first keeps its derived key, for the retry to compare with its own. */
const checkout =
  ({ transactional } = { transactional: false }): Work =>
  async (attempt, effect) => {
    const key = attempt.deriveKey('charge');
    const step = (name, fields?) =>
      attempt.step(name, async () => ({ ...(await effect(name)), ...fields }), { transactional });
    const [charge, email] = [await step('charge', { key }), await step('email')];
    const { takeover } = attempt;
    return { charge: charge.by, email: email.by, takeover, isSameKey: charge.key === key };
  };

const payAfterTakeover: Work = async ({ takeover }, effect) => ({
  ...(await effect('pay')),
  takeover,
});

const USER = { scope: () => 'user-1', onAbandoned: 'retry' };
const PAY = { process: 'pay', fingerprint: { amount: 1 }, onConflict: 'reject' };
const pay = (options = {}, key = 'order-1') => serviceCall(key, { ...PAY, ...options });

const [OLD_KEY, NEW_KEY] = ['01'.repeat(32), '02'.repeat(32)];
const RESPONSE = { status: 202, headers: { location: '/2' }, body: { by: 'operator' } };
const AS_RECEIPT = { process: 'pay', type: Receipt };
const SPARSE_FORM =
  '--b\r\nContent-Disposition: form-data; name="quantity[2]"\r\n\r\n1\r\n--b--\r\n';
const TRANSACTIONAL = ['postgres', 'mysql', 'mongodb'];

const replaceWithResponse: Scenario['meanwhile'] = async (service, ref) => {
  await service.forget(ref, { from: 'ref' });
  await service.resolve(ref, { response: RESPONSE }, { from: 'ref', route: 'POST /things' });
};

/** A key's `ref`, and what `list` says of it. */
const at = (ref, process?, key?) => {
  const is = (state, years) => ({ ref, listed: { process, key, state, years } });
  return {
    ref,
    completed: is('completed', 60),
    running: is('running', 90),
    abandoned: is('abandoned', 60),
  };
};
const HEADER = at('XQjnKVs4tXyeDw5k::key-1', '', 'key-1');
const ORDER = at(':pay:order-1', 'pay', 'order-1');
const THING = at('XQjnKVs4tXyeDw5k:Things.create:1', 'Things.create', '1');
const ALMOST_TOO_LONG = 'k'.repeat(186);

const answers = (answer) => ({ answer, runs: [] });
const REPLAYS_RESPONSE = answers('201 /1 {"by":"first"}');
const REPLAYS_VALUE = answers({ by: 'first' });
const IS_IN_USE = answers('IDEMPOTENCY_KEY_IN_USE');
const TAKES_OVER = { answer: { by: 'retry', takeover: true }, runs: ['pay'] };
const resumed = (takeover) => ({ charge: 'first', email: 'retry', takeover, isSameKey: true });

const DIED_IN_SECOND_STEP = {
  work: checkout(),
  first: diesAt('email'),
  steps: ['charge completed', 'email abandoned'],
  retry: { answer: resumed(true), runs: ['email'] },
};

export const SCENARIOS: Record<string, Scenario> = {
  // Keys and fingerprints

  'a response': { call: route(USER), ...HEADER.completed, retry: REPLAYS_RESPONSE },
  "a response to a tenant's user": {
    call: route(USER),
    module: { tenant: () => 'acme' },
    ...at('63N-QNasBj8DUlIP.XQjnKVs4tXyeDw5k::key-1', '', 'key-1').completed,
    filter: { tenant: 'acme', scope: 'user-1' },
    retry: REPLAYS_RESPONSE,
  },
  "a tenant's value, under an escaped key": {
    call: pay({ tenant: 'acme' }, 'é:1'),
    ...at('63N-QNasBj8DUlIP.:pay:~00e9~003a1', 'pay', 'é:1').completed,
    retry: REPLAYS_VALUE,
  },
  'a request with exact integers': {
    call: route(
      USER,
      typed('application/json', '{"to":[9007199254740993],"from":-9007199254740995.0}'),
      { nest: { rawBody: true } },
    ),
    ...HEADER.completed,
    retry: REPLAYS_RESPONSE,
  },
  'a fingerprint with sparse arrays': {
    // The first has as many holes as are spelt out, so the gap in the second is written as its length.
    call: pay({ fingerprint: [100_001, 2].map((index) => Object.assign([], { [index]: 1 })) }),
    ...ORDER.completed,
    retry: REPLAYS_VALUE,
  },
  'a form with a sparse array': {
    call: route(USER, typed('multipart/form-data; boundary=b', SPARSE_FORM), {
      decorators: [UseInterceptors(NoFilesInterceptor())],
    }),
    ...HEADER.completed,
    retry: REPLAYS_RESPONSE,
  },
  'a webhook': {
    call: route(webhook({ key: 'body.id', process: 'stripe', ttl }), { body: { id: 'evt_1' } }),
    ...at(':stripe:evt_1', 'stripe', 'evt_1').completed,
    retry: REPLAYS_RESPONSE,
  },
  'a message': {
    call: message(
      { process: 'pay', scope: false, fingerprint: true },
      { idempotencyKey: 'order-1' },
    ),
    ...ORDER.completed,
    retry: REPLAYS_VALUE,
  },
  'an event': {
    call: event({ process: 'pay', key: 'id' }, { id: 'order-1', tenantId: 'acme' }),
    isReadOnly: true,
    ...ORDER.completed,
    retry: answers('hit'),
  },

  // Default processes

  'a service call that named no process': {
    first: finishes({ call: serviceCall('order-1', {}) }),
    call: serviceCall('order-1', { process: 'default' }),
    isReadOnly: true,
    ...at(':default:order-1', 'default', 'order-1').completed,
    retry: REPLAYS_VALUE,
  },
  'a method that named no process': {
    first: finishes({ call: method({}) }),
    call: method({ process: 'Payments.pay' }),
    isReadOnly: true,
    ...at(':Payments.pay:order-1', 'Payments.pay', 'order-1').completed,
    retry: REPLAYS_VALUE,
  },
  'a route that names no process': {
    call: route({ ...USER, key: 'body.amount' }, { key: null }),
    isReadOnly: true,
    ...THING.completed,
    retry: REPLAYS_RESPONSE,
  },
  'a route that names no process, and died in a step': {
    ...DIED_IN_SECOND_STEP,
    call: route({ ...USER, key: 'body.amount' }, { key: null }),
    isReadOnly: true,
    ...THING.abandoned,
    retry: { answer: `201 /1 ${JSON.stringify(resumed(true))}`, runs: ['email'] },
  },
  'a route that names no process, and threw in a step': {
    call: route({ ...USER, key: 'body.amount' }, { key: null }),
    work: checkout(),
    first: throwsAt('email'),
    isReadOnly: true,
    ref: THING.ref,
    retry: { answer: `201 /1 ${JSON.stringify(resumed(false))}`, runs: ['email'] },
  },

  // Results that were not kept, or were given to resolve()

  '"done", which a retry does not wait on': {
    call: route({ ...USER, maxResponseSize: 1 }),
    ...HEADER.completed,
    meanwhile: replaceWithResponse,
    retry: answers('IDEMPOTENCY_RESULT_UNAVAILABLE'),
  },
  '"done" in three bytes, which a retry waits on': {
    call: route(USER),
    first: isMarkedDone,
    ...HEADER.completed,
    meanwhile: replaceWithResponse,
    retry: answers('202 /2 {"by":"operator"}'),
  },
  'a resolved response': {
    call: route(USER),
    first: inTurn(diesAt('pay'), isResolved(HEADER.ref, { response: RESPONSE }, { from: 'ref' })),
    ...HEADER.completed,
    retry: answers('202 /2 {"by":"operator"}'),
  },
  'an imported response': {
    call: route(USER),
    first: isResolved('key-1', { response: RESPONSE }, { from: 'header', scope: 'user-1' }),
    isReadOnly: true,
    ...HEADER.completed,
    retry: answers('202 /2 {"by":"operator"}'),
  },
  'a value with no fingerprint, which was not imported': {
    first: finishes({ call: pay({ fingerprint: false }) }),
    call: pay(),
    ...ORDER.completed,
    retry: answers('IDEMPOTENCY_KEY_REUSED'),
  },
  'an imported value of a type': {
    call: pay({ type: Receipt }),
    first: isResolved('order-1', { value: new Receipt('operator') }, AS_RECEIPT),
    ...ORDER.completed,
    retry: answers(new Receipt('operator')),
  },
  'an imported value of another type': {
    call: pay({ type: Invoice }),
    first: isResolved('order-1', { value: new Receipt('operator') }, AS_RECEIPT),
    ...ORDER.completed,
    retry: answers('IDEMPOTENCY_RESULT_UNAVAILABLE'),
  },

  // Unfinished keys

  'a running key': { call: pay(), first: hangsAt('pay'), ...ORDER.running, retry: IS_IN_USE },
  'a renewed key': { call: pay(), first: isRenewed, ...ORDER.running, retry: IS_IN_USE },
  'an abandoned key': {
    call: pay(),
    work: payAfterTakeover,
    first: diesAt('pay'),
    ...ORDER.abandoned,
    retry: TAKES_OVER,
  },
  'a running takeover': {
    call: pay(),
    first: inTurn(diesAt('pay'), hangsAt('pay')),
    ...ORDER.running,
    retry: IS_IN_USE,
  },
  'a takeover that threw': {
    call: pay(),
    work: payAfterTakeover,
    first: inTurn(diesAt('pay'), throwsAt('pay', { module: { lease: '1m' } })),
    ...ORDER.abandoned,
    retry: TAKES_OVER,
  },

  // Steps

  'steps whose names the codec wrote': { ...DIED_IN_SECOND_STEP, call: pay(), ...ORDER.abandoned },
  'steps whose names are in a header': {
    ...DIED_IN_SECOND_STEP,
    call: pay(),
    module: {
      codec: {
        encode: (value) => JSON.stringify({ ...(value as object) }),
        decode: (bytes) => JSON.parse(String(bytes)),
      },
    },
    ...ORDER.abandoned,
  },
  'steps of a shortened key': {
    ...DIED_IN_SECOND_STEP,
    call: pay({}, 'k'.repeat(255)),
    ...at('~PyIPNq_BNx6eEAReVsCOUQXdECigZow7WxQ7aAATJk8').abandoned,
  },
  'shortened steps of a key that is not': {
    ...DIED_IN_SECOND_STEP,
    call: pay({}, ALMOST_TOO_LONG),
    ...at(`:pay:${ALMOST_TOO_LONG}`, 'pay', ALMOST_TOO_LONG).abandoned,
    // Without a filter, each such step is listed as a key.
    filter: { process: 'pay' },
  },

  // Encryption

  'a response that was sealed with an earlier key': {
    first: finishes({ module: { encryption: { keys: [OLD_KEY] } } }),
    call: route(USER),
    module: { encryption: { keys: [NEW_KEY, OLD_KEY] } },
    ...HEADER.completed,
    retry: REPLAYS_RESPONSE,
  },
  'sealed steps': {
    ...DIED_IN_SECOND_STEP,
    call: pay(),
    module: { encryption: { keys: [NEW_KEY] } },
    ...ORDER.abandoned,
  },

  // Transactions

  'a value that was committed with its work': {
    only: TRANSACTIONAL,
    call: pay({ transactional: true }),
    ...ORDER.completed,
    retry: REPLAYS_VALUE,
  },
  'transactional steps': {
    ...DIED_IN_SECOND_STEP,
    only: TRANSACTIONAL,
    call: pay(),
    work: checkout({ transactional: true }),
    ...ORDER.abandoned,
    steps: ['charge completed'],
  },
  'a key whose transaction joined it and never committed': {
    only: ['mongodb'],
    call: pay({ transactional: true }),
    work: payAfterTakeover,
    first: diesAt('pay', {
      work: (attempt, effect) => attempt.completeIn(attempt.tx, 'lost').then(() => effect('pay')),
    }),
    ref: ORDER.ref,
    listed: { ...ORDER.abandoned.listed, years: 90 },
    retry: TAKES_OVER,
  },
  'a witness that was committed with no record': {
    only: ['mysql'],
    call: pay({ transactional: true }),
    work: payAfterTakeover,
    // The connection has no transaction, as after a deadlock.
    first: (stage) =>
      diesAt('pay', {
        call: pay(),
        work: (attempt, effect) =>
          attempt.completeIn(stage.database['connection'], 'lost').catch(() => effect('pay')),
      })(stage),
    ...ORDER.abandoned,
    retry: TAKES_OVER,
  },
};
