// A checker that passes everything proves nothing, so each of its rules meets a history that breaks it.
import { describe, expect, it } from '@jest/globals';
import type { Exchange } from '../history.js';
import { examineAnswers } from './answers.js';
import { append, type Evidence, type KeyLine, type StoreLine } from './evidence.js';
import { examineRepeats } from './repeats.js';
import { runsIn } from './runs.js';

const OPERATION = 'user-0/key-0';
/** Each attempt is named after the instance that runs it. */
const INSTANCES = { holder: 1, current: 0, first: 2 };
type Name = keyof typeof INSTANCES;

const stamp = (name: Name, at: number) => ({ at, instance: INSTANCES[name], pid: INSTANCES[name] });

function store(
  name: Name,
  type: StoreLine['type'],
  call: StoreLine['call'],
  at: number,
): StoreLine {
  return { type, call, key: '', token: name, sentAt: at - 1, ...stamp(name, at) };
}

function run(name: Name, at: number, takeover = name !== 'holder'): KeyLine[] {
  const handler = (['start', 'effect', 'end'] as const).map((type) => ({
    type,
    operation: OPERATION,
    attempt: name,
    takeover,
    ...stamp(name, at + 1),
  }));
  return [store(name, 'granted', 'claim', at), ...handler];
}

function heard(outcome: Exchange['outcome'], at: number, rest: Partial<Exchange> = {}): Exchange {
  return { outcome, sentAt: at, endedAt: at + 5, instance: 0, ...rest };
}

function answer(attempt: Name, at: number, operation = OPERATION): Exchange {
  return heard(201, at, { body: JSON.stringify({ operation, attempt }) });
}

interface History extends Partial<Evidence> {
  notes: KeyLine[];
  exchanges?: Exchange[];
  isStrict?: boolean;
  id?: string;
}

/** The findings, and the causes of the repeats that have one. */
function judge({
  notes,
  exchanges,
  isStrict = false,
  id = OPERATION,
  ...known
}: History): string[] {
  const lines = notes.toSorted((a, b) => a.at - b.at);
  const faults = known.faults ?? [{ name: 'some fault', from: 0, to: 2000 }];
  const evidence = {
    lines: new Map(),
    failures: new Map(),
    stalls: [],
    exits: [],
    faults,
    aftermaths: faults,
    ...known,
  };
  for (const line of lines) {
    if (line.type === 'rejected' || line.type === 'late') append(evidence.failures, line.pid, line);
  }
  const last = lines.findLast((line) => 'attempt' in line)?.attempt as Name;
  const operation = {
    id,
    isStrict,
    exchanges: [heard('broken', 0), ...(exchanges ?? [answer(last, 30_000)])],
  };
  const runs = runsIn(lines, evidence);
  const { findings, secondEffects } = examineRepeats(operation, lines, runs, evidence);
  return [
    ...examineAnswers(operation, runs, evidence, 'redis'),
    ...findings,
    ...secondEffects.map(({ cause }) => cause),
  ];
}

const once = [...run('holder', 10), store('holder', 'granted', 'complete', 20)];
const twice = [...run('holder', 10), ...run('current', 2000)];
const failedWrite = (at: number) => store('holder', 'rejected', 'complete', at);
const exit = (wasKilled: boolean) => [{ instance: INSTANCES.holder, from: 50, to: 60, wasKilled }];
const paused = [{ instance: INSTANCES.holder, from: 50, to: 2500 }];
const unexplained = (reason: string) => `unexplained second effect: ${reason}`;

describe('the checker of the overlap campaigns', () => {
  it('finds nothing in a key that ran once', () => {
    expect(judge({ notes: once })).toEqual([]);
  });

  it.each<[Name, string[]]>([
    ['first', []],
    ['current', ['blocked']],
  ])('lets only the first release hold a key for a slow reader: %s', (name, findings) => {
    const id = 'user-0/large-0';
    const notes = [...run(name, 10, false), store(name, 'granted', 'renew', 12_000)];
    const exchanges = [heard(409, 12_000), answer(name, 13_000, id)];
    expect(judge({ id, notes, exchanges })).toEqual(findings);
  });

  it.each<[string, History]>([
    ['Holder killed', { notes: twice, exits: exit(true) }],
    ['Holder paused', { notes: twice, stalls: paused }],
    [
      'Holder shut down without its store',
      { notes: [...twice, failedWrite(20)], exits: exit(false) },
    ],
    [
      'First release shut down mid-run',
      {
        notes: [...run('first', 10, false), ...run('current', 2000)],
        exits: [{ ...exit(false)[0], instance: INSTANCES.first }],
      },
    ],
    ['Taker had seen no failure', { notes: [...twice, failedWrite(20)] }],
    [
      'First release took over after a failure',
      { notes: [...run('holder', 10), failedWrite(20), ...run('first', 2000)] },
    ],
    [
      'Failure outlasted the hold-back',
      { notes: [...run('holder', 10), failedWrite(16_000), ...run('current', 17_000)] },
    ],
  ])('names the cause: %s', (cause, history) => {
    expect(judge(history)).toEqual([cause]);
  });

  it.each<[string, History]>([
    ['wrong user', { notes: once, exchanges: [answer('holder', 30, 'user-1/key-0')] }],
    ['hung', { notes: once, exchanges: [heard('hung', 0), answer('holder', 30)] }],
    ['blocked', { notes: once, exchanges: [heard(409, 30)] }],
    ['blocked', { notes: once, exchanges: [heard(409, 12_000), answer('holder', 13_000)] }],
    ['wrong status', { notes: once, exchanges: [heard(422, 0), answer('holder', 30)] }],
    [
      'needless 410',
      { notes: once, exchanges: [heard(410, 30, { code: 'IDEMPOTENCY_RESULT_UNAVAILABLE' })] },
    ],
    [
      'needless 410',
      { notes: once, exchanges: [heard(410, 30, { code: 'IDEMPOTENCY_OUTCOME_UNKNOWN' })] },
    ],
    ['no effect', { notes: [], exchanges: [answer('holder', 30)] }],
    ['rerun after record', { notes: [...once, ...run('current', 2000)], exits: exit(true) }],
    [unexplained('the holder could have written'), { notes: twice }],
    [unexplained('the holder could have written'), { notes: twice, exits: exit(false) }],
    [
      unexplained('the holder could have written'),
      { notes: [...run('holder', 10), failedWrite(20), ...run('first', 5000)] },
    ],
    [
      unexplained('the holder could have written'),
      {
        notes: [...run('holder', 10), ...run('current', 9000)],
        exits: [{ ...exit(true)[0], from: 8000, to: 8010 }],
      },
    ],
    [unexplained('there was no fault'), { notes: [...twice, failedWrite(20)], faults: [] }],
    [
      unexplained("the route is under 'reject'"),
      { notes: twice, exits: exit(true), isStrict: true },
    ],
    [
      unexplained('the second run saw no takeover'),
      { notes: [...run('holder', 10), ...run('current', 2000, false)], exits: exit(true) },
    ],
    [
      unexplained('the lease still held'),
      { notes: [...twice, store('holder', 'granted', 'renew', 1000)], stalls: paused },
    ],
    [
      unexplained('the taker did not hold back'),
      { notes: [...twice, failedWrite(20), store('current', 'rejected', 'claim', 1000)] },
    ],
    [
      'unexplained second answer: no write had failed',
      { notes: twice, stalls: paused, exchanges: [answer('holder', 30), answer('current', 2100)] },
    ],
    [
      'success after a lapsed lease',
      { notes: [...run('holder', 10), failedWrite(1800)], exchanges: [answer('holder', 1800)] },
    ],
  ])('finds: %s', (finding, history) => {
    expect(judge(history)).toContain(finding);
  });
});
