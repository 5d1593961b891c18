// Judges each key's history. Any finding fails the run.
import { isDeepStrictEqual } from 'node:util';
import { TAKEOVER_DELAY, isKind, isNotKept, overlaps } from './history.js';
import type { Evidence, Exchange, Operation, Result } from './history.js';
import { examineRepeats, type Repeat } from './repeats.js';
import { findRuns, hasFailedWrite, type Run } from './runs.js';

const OUTCOMES: Exchange['outcome'][] = [201, 409, 410, 503, 'broken', 'hung up', 'hung'];
/** For a retried release or write to land, on a busy machine. */
const SLACK = 1500;

export interface Verdict {
  /** How many keys have each finding. */
  findings: Map<string, number>;
  /** The first key with each finding. */
  examples: Map<string, Operation>;
  /** The second effects that have a cause which the guarantees allow. */
  repeats: Repeat[];
  evidence: Evidence;
}

export function check(operations: Operation[], evidence: Evidence): Verdict {
  const verdict: Verdict = { findings: new Map(), examples: new Map(), repeats: [], evidence };
  for (const operation of operations) {
    const runs = findRuns(evidence.lines.get(operation.id) ?? [], evidence);
    const { findings, repeats } = evidence.payments
      ? { findings: examinePayment(operation, evidence.payments), repeats: [] }
      : examineRepeats(operation, runs, evidence);

    verdict.repeats.push(...repeats);
    for (const finding of new Set([...examineAnswers(operation, runs, evidence), ...findings])) {
      verdict.findings.set(finding, (verdict.findings.get(finding) ?? 0) + 1);
      if (!verdict.examples.has(finding)) verdict.examples.set(finding, operation);
    }
  }
  return verdict;
}

/** What the key's clients heard. These rules are the same on every store. */
function examineAnswers(operation: Operation, runs: Run[], evidence: Evidence): string[] {
  const { id, rejectsAbandoned, exchanges, lastAnswer } = operation;
  const { lease, orphanLifetime = 0, faults, stalls, payments } = evidence;
  const began = Math.min(...exchanges.map(({ sentAt }) => sentAt));
  const disturbances = (until: number) =>
    [...faults, ...stalls].filter((span) => overlaps(span, began, until));

  const isOverdue = ({ sentAt, endedAt }: Exchange) => {
    const started = runs.filter(({ askedAt }) => askedAt <= endedAt);
    const lastRunEnd = Math.max(began, ...started.map((run) => run.endedAt));
    if (sentAt <= lastRunEnd + lease + SLACK) return false;
    const delay = lease + Math.max(TAKEOVER_DELAY.afterFailure, orphanLifetime) + SLACK;
    return !disturbances(endedAt).some(({ to }) => sentAt <= to + delay);
  };
  const isNeedless = (exchange: Exchange) =>
    isNotKept(exchange)
      ? !isKind('large', id) && !runs.some(hasFailedWrite)
      : !rejectsAbandoned || disturbances(exchange.endedAt).length === 0;
  // A handler that has lost its database throws, which is a 500.
  const outcomes = payments ? [...OUTCOMES, 500] : OUTCOMES;

  return listFound({
    'wrong user': exchanges.some(({ body }) => body && parse(body).operation !== id),
    hung: exchanges.some(({ outcome }) => outcome === 'hung'),
    blocked: !lastAnswer || exchanges.some((each) => each.outcome === 409 && isOverdue(each)),
    'wrong status': exchanges.some(({ outcome }) => !outcomes.includes(outcome)),
    'needless 410': exchanges.some((each) => each.outcome === 410 && isNeedless(each)),
  });
}

/** With a transaction, no fault excuses a second effect. */
function examinePayment(
  { id, exchanges }: Operation,
  payments: NonNullable<Evidence['payments']>,
): string[] {
  const [rows, charges] = [payments.rows.get(id) ?? [], payments.charges.get(id) ?? []];
  const bodies = [...new Set(exchanges.flatMap(({ body }) => body ?? []))];
  const charged = rows.filter((row) => charges.some((charge) => charge.id === row.charge));
  const isTrue = (body: string) =>
    charged.some((row) => isDeepStrictEqual({ ...row }, parse(body).receipt));

  return listFound({
    'no row': rows.length === 0,
    'two or more rows': rows.length > 1,
    'no charge': charges.length === 0,
    'two or more charges': charges.length > 1,
    'two answers': bodies.length > 1,
    'wrong receipt': !bodies.every(isTrue),
  });
}

const parse = (body: string) => JSON.parse(body) as Result;

function listFound(rules: Record<string, boolean>): string[] {
  return Object.keys(rules).filter((finding) => rules[finding]);
}
