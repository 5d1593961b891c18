// Judges each key's history. Any finding fails the run.
import { examineCheckout } from './checkouts.js';
import { TAKEOVER_DELAY, isKind, isNotKept, isUndone, overlaps } from './history.js';
import type { Evidence, Exchange, Operation, Result } from './history.js';
import { examineRepeats, type Repeat } from './repeats.js';
import { findRuns, hasFailedWrite, isGranted, type Run } from './runs.js';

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
  /** What became of the checkouts: a name for each thing that happened to one. */
  endings: string[];
  evidence: Evidence;
}

export function check(operations: Operation[], evidence: Evidence): Verdict {
  const verdict: Verdict = {
    findings: new Map(),
    examples: new Map(),
    repeats: [],
    endings: [],
    evidence,
  };
  for (const operation of operations) {
    const runs = findRuns(evidence.lines.get(operation.id) ?? [], evidence);
    const checkout = evidence.checkouts && examineCheckout(operation, runs, evidence);
    const { findings, repeats } = checkout
      ? { findings: listFound(checkout.rules), repeats: [] }
      : examineRepeats(operation, runs, evidence);

    verdict.repeats.push(...repeats);
    verdict.endings.push(...listFound(checkout?.counts ?? {}));
    for (const finding of new Set([...examineAnswers(operation, runs, evidence), ...findings])) {
      verdict.findings.set(finding, (verdict.findings.get(finding) ?? 0) + 1);
      if (!verdict.examples.has(finding)) verdict.examples.set(finding, operation);
    }
  }
  return verdict;
}

/** What the key's clients heard. These rules are the same on every store. */
function examineAnswers(operation: Operation, runs: Run[], evidence: Evidence): string[] {
  const { id, rejectsAbandoned, neverRetries, exchanges, lastAnswer } = operation;
  const { lease, orphanLifetime = 0, faults, stalls, checkouts } = evidence;
  const began = Math.min(...exchanges.map(({ sentAt }) => sentAt));
  const disturbances = (until: number) =>
    [...faults, ...stalls].filter((span) => overlaps(span, began, until));
  // An instance also claims a checkout's key in order to close it, before an undo.
  const lines = (checkouts && evidence.lines.get(id)) ?? [];
  const claims = lines.filter((line) => 'token' in line).filter(isGranted('claim'));

  const isOverdue = ({ sentAt, endedAt }: Exchange) => {
    const started = runs.filter(({ askedAt }) => askedAt <= endedAt);
    const lastRunEnd = Math.max(
      began,
      ...started.map((run) => run.endedAt),
      ...claims.flatMap((claim) => (claim.sentAt <= endedAt ? claim.at : [])),
    );
    if (sentAt <= lastRunEnd + lease + SLACK) return false;
    const delay = lease + Math.max(TAKEOVER_DELAY.afterFailure, orphanLifetime) + SLACK;
    return !disturbances(endedAt).some(({ to }) => sentAt <= to + delay);
  };
  const isNeedless = (exchange: Exchange) =>
    isNotKept(exchange)
      ? !isKind('large', id) && !runs.some(hasFailedWrite)
      : !rejectsAbandoned || disturbances(exchange.endedAt).length === 0;
  // A handler that has lost its database throws, which is a 500.
  const outcomes = checkouts ? [...OUTCOMES, 500, 'sold out'] : OUTCOMES;

  return listFound({
    'wrong user': exchanges.some(({ body }) => body && parse(body).operation !== id),
    hung: exchanges.some(({ outcome }) => outcome === 'hung'),
    blocked:
      !(lastAnswer ?? neverRetries) ||
      exchanges.some((each) => each.outcome === 409 && isOverdue(each)),
    'wrong status': exchanges.some(({ outcome }) => !outcomes.includes(outcome)),
    'needless 410': exchanges.some(
      (each) => each.outcome === 410 && !(checkouts && isUndone(each)) && isNeedless(each),
    ),
  });
}

const parse = (body: string) => JSON.parse(body) as Result;

function listFound(rules: Record<string, boolean>): string[] {
  return Object.keys(rules).filter((finding) => rules[finding]);
}
