// A checker that passes everything proves nothing, so each of its rules meets a history that breaks it.
import { describe, expect, it } from '@jest/globals';
import { check } from './checker.js';
import { append, isFinal } from './history.js';
import type { Evidence, Exchange, Line, StoreLine } from './history.js';

const OPERATION = 'user-0/key-0';
/** Each attempt is named after the instance that runs it. */
const INSTANCES = { holder: 1, taker: 0 };
type Name = keyof typeof INSTANCES;

const stamp = (name: Name, at: number) => ({ at, instance: INSTANCES[name], pid: INSTANCES[name] });

function store(name: Name, type: StoreLine['type'], call: StoreLine['call'], at: number): Line {
  return { type, call, key: '', token: name, sentAt: at - 1, ...stamp(name, at) };
}

function run(name: Name, at: number, takeover = name === 'taker'): Line[] {
  const note = { operation: OPERATION, attempt: name, takeover, ...stamp(name, at + 1) };
  const handler = (['start', 'effect', 'end'] as const).map((type) => ({ type, ...note }));
  return [store(name, 'granted', 'claim', at), ...handler];
}

function heard(outcome: Exchange['outcome'], at: number, rest: Partial<Exchange> = {}): Exchange {
  return { outcome, sentAt: at, endedAt: at + 5, instance: 0, ...rest };
}

function answer(attempt: Name, at: number, rest = {}): Exchange {
  return heard(201, at, { body: JSON.stringify({ operation: OPERATION, attempt, ...rest }) });
}

interface History extends Partial<Evidence> {
  notes: Line[];
  exchanges?: Exchange[];
  rejectsAbandoned?: boolean;
  neverRetries?: boolean;
}

/** The findings, and the causes of the repeats that have one. */
function judge({ notes, rejectsAbandoned = false, neverRetries, ...known }: History): string[] {
  const lines = notes.toSorted((a, b) => a.at - b.at);
  const evidence: Evidence = {
    lease: 1500,
    lines: new Map([[OPERATION, lines]]),
    failures: new Map(),
    stalls: [],
    exits: [],
    faults: [{ name: 'some fault', from: 0, to: 2000 }],
    ...known,
  };
  for (const line of lines) if (line.type === 'rejected') append(evidence.failures, line.pid, line);
  const last = lines.findLast((line) => 'attempt' in line)?.attempt as Name;
  const exchanges = [heard('broken', 0), ...(known.exchanges ?? [answer(last, 30_000)])];
  const lastAnswer = exchanges.findLast(isFinal);
  const { findings, repeats } = check(
    [{ id: OPERATION, rejectsAbandoned, neverRetries, exchanges, lastAnswer }],
    evidence,
  );
  return [...findings.keys(), ...repeats.map(({ cause }) => cause)];
}

const recorded = (name: Name, at: number) => store(name, 'granted', 'complete', at);
const failedWrite = (at: number) => store('holder', 'rejected', 'complete', at);
const gone = (code: string) => [heard(410, 30, { code: `IDEMPOTENCY_${code}` })];
const exit = (wasKilled: boolean, from = 50) => [{ instance: 1, from, to: from + 10, wasKilled }];
const paused = [{ instance: 1, from: 50, to: 2500 }];
const once = [...run('holder', 10), recorded('holder', 20)];
const twice = [...run('holder', 10), ...run('taker', 2000)];
const bothAnswers = [answer('holder', 30), answer('taker', 2100)];

const orderFor = (charge: string) => ({ id: 1, customer: OPERATION, item: 'book', charge });
const receipt = (rest = {}) => answer('holder', 30, { receipt: orderFor('a'), ...rest });
const event = (key = 'job', orderId = 1): Line => ({
  type: 'event',
  stepKey: '',
  key,
  orderId,
  ...stamp('holder', 40),
});
const undone = (at: number) => [heard(410, at, { code: 'IDEMPOTENCY_UNDONE' })];

/** By default, one that went well. `orders` name their charges, and `charges` count their refunds. */
function checkout({
  orders = ['a'],
  charges = { a: 0 },
  notes = [event()],
  ...rest
}: Partial<History> & { orders?: string[]; charges?: Record<string, number> } = {}): History {
  return {
    notes: [...once, ...notes],
    exchanges: [receipt()],
    checkouts: {
      undoAfter: 1000,
      orders: new Map([[OPERATION, orders.map(orderFor)]]),
      charges: new Map([
        [OPERATION, Object.entries(charges).map(([id, refunds]) => ({ id, refunds }))],
      ]),
    },
    ...rest,
  };
}
const refunded = { orders: [], charges: { a: 1 }, notes: [], exchanges: undone(2000) };

/** An event whose second try starts at this time, while the first has not ended. */
function twoTries(at: number): Line[] {
  const start = (name: Name, time: number): Line => ({
    type: 'follow-up start',
    stepKey: '',
    key: 'job',
    run: name,
    ...stamp(name, time),
  });
  return [start('holder', 30), event(), start('taker', at), event()];
}

describe('the checker of the fault campaign', () => {
  it.each<[string, History]>([
    ['a key that ran once', { notes: once }],
    ['a checkout that was made once', checkout()],
    ['one that was undone', checkout(refunded)],
    ['one whose client left', checkout({ ...refunded, exchanges: [], neverRetries: true })],
    ['a follow-up that was killed', checkout({ notes: twoTries(2000), exits: exit(true) })],
    ['one that was paused', checkout({ notes: twoTries(2000), stalls: paused })],
    ['one that was cut off', checkout({ notes: [...twoTries(2000), failedWrite(1000)] })],
  ])('finds nothing in %s', (_name, history) => {
    expect(judge(history)).toEqual([]);
  });

  it.each<[string, History]>([
    ['Holder killed', { notes: twice, exits: exit(true) }],
    ['Holder paused', { notes: twice, stalls: paused }],
    [
      'Holder shut down without its store',
      { notes: [...twice, failedWrite(20)], exits: exit(false) },
    ],
    ['Taker had seen no failure', { notes: [...twice, failedWrite(20)] }],
    [
      'Failure outlasted the delay',
      { notes: [...run('holder', 10), failedWrite(16_000), ...run('taker', 17_000)] },
    ],
  ])('names the cause: %s', (cause, history) => {
    expect(judge(history)).toEqual([cause]);
  });

  it.each<[string, History]>([
    [
      'wrong user',
      { notes: once, exchanges: [answer('holder', 30, { operation: 'user-1/key-0' })] },
    ],
    ['hung', { notes: once, exchanges: [heard('hung', 0), answer('holder', 30)] }],
    ['blocked', { notes: once, exchanges: [heard(409, 30)] }],
    ['blocked', { notes: once, exchanges: [heard(409, 12_000), answer('holder', 13_000)] }],
    ['wrong status', { notes: once, exchanges: [heard(500, 0), answer('holder', 30)] }],
    ['needless 410', { notes: once, exchanges: gone('RESULT_UNAVAILABLE') }],
    ['needless 410', { notes: once, exchanges: gone('OUTCOME_UNKNOWN') }],
    ['no effect', { notes: [], exchanges: [answer('holder', 30)] }],
    ['rerun after record', { notes: [...once, ...run('taker', 2000)], exits: exit(true) }],
    [
      'success after a lapsed lease',
      { notes: [...run('holder', 10), failedWrite(1800)], exchanges: [answer('holder', 1800)] },
    ],
    ['two or more orders', checkout({ orders: ['a', 'a'] })],
    ['two or more charges', checkout({ charges: { a: 0, b: 1 } })],
    ['two or more refunds', checkout({ ...refunded, charges: { a: 2 } })],
    ['unpaid order', checkout({ charges: { b: 0 } })],
    ['unpaid order', checkout({ charges: { a: 1 } })],
    ['charge without an order', checkout({ ...refunded, charges: { a: 0 } })],
    ['no event', checkout({ notes: [] })],
    ['two or more events', checkout({ notes: [event(), event('other job')] })],
    ['event without its order', checkout({ notes: [event('job', 2)] })],
    ['event without its order', checkout({ ...refunded, notes: [event()] })],
    ['two answers', checkout({ exchanges: [receipt(), receipt({ attempt: 'taker' })] })],
    ['wrong receipt', checkout({ orders: ['b'], charges: { b: 0 } })],
    ['wrong receipt', checkout({ ...refunded, exchanges: gone('RESULT_UNAVAILABLE') })],
    ['order despite a refusal', checkout({ exchanges: undone(2000) })],
    ['order despite a refusal', checkout({ exchanges: [heard('sold out', 30)] })],
    ['undone too soon', checkout({ ...refunded, exchanges: undone(500) })],
    ['follow-up ran twice at once', checkout({ notes: twoTries(2000) })],
    ['follow-up ran twice at once', checkout({ notes: [...twoTries(100), failedWrite(50)] })],
  ])('finds: %s', (finding, history) => {
    expect(judge(history)).toContain(finding);
  });

  it.each<[string, History]>([
    ['the holder could have written', { notes: twice }],
    ['the holder could have written', { notes: twice, exits: exit(false) }],
    [
      'the holder could have written',
      { notes: [...run('holder', 10), failedWrite(20), ...run('taker', 5000)] },
    ],
    [
      'the holder could have written',
      { notes: [...run('holder', 10), ...run('taker', 9000)], exits: exit(true, 8000) },
    ],
    ['there was no fault', { notes: [...twice, failedWrite(20)], faults: [] }],
    ["the route is under 'reject'", { notes: twice, exits: exit(true), rejectsAbandoned: true }],
    ['a run had no claim', { notes: twice.slice(1), exits: exit(true) }],
    [
      'the second run saw no takeover',
      { notes: [...run('holder', 10), ...run('taker', 2000, false)], exits: exit(true) },
    ],
    [
      'the lease still held',
      { notes: [...twice, store('holder', 'granted', 'renew', 1000)], stalls: paused },
    ],
    [
      'the taker did not wait',
      { notes: [...twice, failedWrite(20), store('taker', 'rejected', 'claim', 1000)] },
    ],
  ])('refuses a second effect if %s', (reason, history) => {
    expect(judge(history)).toContain(`second effect: ${reason}`);
  });

  it.each<[string, History]>([
    ['no write had failed', { notes: twice, stalls: paused, exchanges: bothAnswers }],
    [
      'both were recorded',
      {
        notes: [...twice, recorded('taker', 2050), recorded('holder', 2500)],
        exchanges: bothAnswers,
      },
    ],
    [
      'one run gave different bytes',
      { notes: once, exchanges: [answer('holder', 30), answer('holder', 40, { padding: ' ' })] },
    ],
  ])('refuses a second answer if %s', (reason, history) => {
    expect(judge(history)).toContain(`second answer: ${reason}`);
  });
});
