import { readFileSync } from 'node:fs';
import {
  HOLD_BACK,
  isNotKept,
  type Exchange,
  type Fault,
  type LedgerLine,
  type Operation,
} from './history.js';

/** Each of these counts keys, and must be zero. */
export const VIOLATIONS = [
  'two answers',
  'rerun after record',
  'wrong user',
  'blocked',
  'hung',
  'other reruns',
] as const;
type Finding = (typeof VIOLATIONS)[number] | 'reruns after death' | 'refused as unknown';

/** For the time between a store's reply and the ledger's or the client's note of it, on a busy machine. */
const SLACK = 500;

interface Run {
  start: LedgerLine;
  hasEffect: boolean;
  endedAt: number;
}

export function readLedgers(files: string[]): Map<string, LedgerLine[]> {
  const byOperation = new Map<string, LedgerLine[]>();
  for (const text of files.flatMap((file) => readFileSync(file, 'utf8').split('\n').slice(0, -1))) {
    const line = JSON.parse(text) as LedgerLine;
    byOperation.set(line.operation, [...(byOperation.get(line.operation) ?? []), line]);
  }
  return byOperation;
}

/** What went wrong, or nearly so, for one key. */
export function examine(
  { id, isStrict, exchanges }: Operation,
  ledger: LedgerLine[],
  faults: Fault[],
  lease: number,
): Finding[] {
  const runs = runsIn(ledger, faults);
  const effects = runs.filter(({ hasEffect }) => hasEffect);
  const bodies = new Set(exchanges.flatMap(({ body }) => body ?? []));
  const recordedAt = Math.min(
    ...ledger.filter(({ type }) => type === 'recorded').map(({ at }) => at),
  );

  const wasInterrupted = ({ start, endedAt }: Run) =>
    faults.some(
      ({ from, to, instance = start.instance }) =>
        instance === start.instance && from <= endedAt + SLACK && to >= start.arrivedAt!,
    );
  // The first claim is the one that saw no takeover, whichever effect came first.
  const isAfterDeath =
    !isStrict &&
    effects.filter(({ start }) => !start.takeover).length <= 1 &&
    effects.filter((run) => !wasInterrupted(run)).length <= 1;

  const isBlockedAt = (sentAt: number, endedAt: number) => {
    const causes = [
      ...faults.filter(({ from }) => from <= endedAt).map(takeoversResumeAt),
      ...runs.filter(({ start }) => start.arrivedAt! <= endedAt).map((run) => run.endedAt),
    ];
    return sentAt > Math.max(exchanges[0].sentAt, ...causes) + lease + SLACK;
  };

  const isUnknown = (exchange: Exchange) => exchange.outcome === 410 && !isNotKept(exchange);
  const isAnswer = (exchange: Exchange) =>
    exchange.outcome === 201 ||
    (isNotKept(exchange) && effects.length > 0) ||
    (isUnknown(exchange) && isStrict);

  const found: Record<Finding, boolean> = {
    'two answers': bodies.size > 1,
    'rerun after record': runs.some(({ start }) => start.arrivedAt! > recordedAt),
    'wrong user': [...bodies].some((body) => JSON.parse(body).operation !== id),
    blocked:
      exchanges.some(
        ({ outcome, sentAt, endedAt }) => outcome === 409 && isBlockedAt(sentAt, endedAt),
      ) || !exchanges.some(isAnswer),
    hung: exchanges.some(({ outcome }) => outcome === 'hung'),
    'other reruns': effects.length > 1 && !isAfterDeath,
    'reruns after death': effects.length > 1 && isAfterDeath,
    'refused as unknown': exchanges.some(isUnknown),
  };
  return (Object.keys(found) as Finding[]).filter((finding) => found[finding]);
}

/** After a fault of the store, the apps hold back their takeovers. */
function takeoversResumeAt({ to, instance }: Fault): number {
  return instance === undefined ? to + HOLD_BACK.afterFailure : to;
}

function runsIn(ledger: LedgerLine[], faults: Fault[]): Run[] {
  return ledger
    .filter(({ type }) => type === 'start')
    .map((start) => {
      const own = ledger.filter(({ attempt }) => attempt === start.attempt);
      const killedAt = faults.find(
        ({ name, instance, to }) =>
          name === 'SIGKILL' && instance === start.instance && to >= start.at,
      )?.from;
      return {
        start,
        hasEffect: own.some(({ type }) => type === 'effect'),
        endedAt: own.find(({ type }) => type === 'end')?.at ?? killedAt ?? Infinity,
      };
    });
}

/** Prints the findings by fault, and returns how many of them are violations. */
export function report(
  operations: Operation[],
  ledgers: Map<string, LedgerLine[]>,
  faults: Fault[],
  lease: number,
): number {
  const columns = ['faults', 'requests', ...VIOLATIONS, 'reruns after death', 'refused as unknown'];
  const names = [...new Set(faults.map(({ name }) => name)), '(none)', 'all'];
  const table = Object.fromEntries(
    names.map((name) => [name, Object.fromEntries(columns.map((column) => [column, 0]))]),
  );
  const add = (name: string, column: string, count = 1) =>
    [name, 'all'].forEach((row) => (table[row][column] += count));

  for (const { name } of faults) add(name, 'faults');
  let shown = 0;
  for (const operation of operations) {
    // A key belongs to the first fault that fell between its first request and its first final answer.
    const { exchanges } = operation;
    const began = Math.min(...exchanges.map(({ sentAt }) => sentAt));
    const settled =
      exchanges.find(({ outcome }) => outcome === 201 || outcome === 410)?.endedAt ?? Infinity;
    const name = faults.find(({ from, to }) => from <= settled && to >= began)?.name ?? '(none)';
    add(name, 'requests', exchanges.length);

    const ledger = ledgers.get(operation.id) ?? [];
    const findings = examine(operation, ledger, faults, lease);
    for (const finding of findings) add(name, finding);
    if (
      process.env.CHAOS_TRACE &&
      findings.some((finding) => VIOLATIONS.includes(finding as never)) &&
      shown++ < 5
    ) {
      console.log(
        JSON.stringify({
          findings,
          operation,
          ledger,
          faults: faults.filter(({ from, to }) => from <= settled && to >= began),
        }),
      );
    }
  }
  console.table(table);
  return VIOLATIONS.reduce((total, violation) => total + table.all[violation], 0);
}
