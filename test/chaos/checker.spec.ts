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
}

/** The findings, and the causes of the repeats that have one. */
function judge({ notes, rejectsAbandoned = false, ...known }: History): string[] {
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
    [{ id: OPERATION, rejectsAbandoned, exchanges, lastAnswer }],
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

/** A payment with a ledger row for each of `rows`, which names its charge. */
function payment(rows: string[], charges: string[], answers = [{}]): History {
  return {
    notes: once,
    exchanges: answers.map((rest) => answer('holder', 30, { receipt: { charge: 'a' }, ...rest })),
    payments: {
      rows: new Map([[OPERATION, rows.map((charge) => ({ charge }))]]),
      charges: new Map([[OPERATION, charges.map((id) => ({ id }))]]),
    },
  };
}

describe('the checker of the fault campaign', () => {
  it.each<[string, History]>([
    ['a key that ran once', { notes: once }],
    ['a payment that was made once', payment(['a'], ['a'])],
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
    ['no row', payment([], ['a'])],
    ['two or more rows', payment(['a', 'a'], ['a'])],
    ['no charge', payment(['a'], [])],
    ['two or more charges', payment(['a'], ['a', 'b'])],
    ['two answers', payment(['a'], ['a'], [{}, { attempt: 'taker' }])],
    ['wrong receipt', payment(['b'], ['b'])],
    ['wrong receipt', payment(['a'], ['b'])],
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
