import { HOLD_BACK, isFinal, isNotKept, type Exchange, type Operation } from '../history.js';
import { overlaps, type Evidence } from './evidence.js';
import type { Run } from './runs.js';
import { isLarge, LEASE, RELEASES, type Result, type StoreName } from './settings.js';

export const ANSWER_FINDINGS = [
  'wrong user',
  'hung',
  'blocked',
  'wrong status',
  'needless 410',
] as const;

/** A handler that has lost its database throws, which is a 500. */
const OUTCOMES: Record<StoreName, Exchange['outcome'][]> = {
  redis: [201, 409, 410, 503, 'broken', 'hung'],
  postgres: [201, 409, 410, 500, 503, 'broken', 'hung'],
};

/** For a retried release or write to land, on a busy machine. */
const SLACK = 1500;

/** Judges what a key's clients heard. The rules are the same on every store. */
export function examineAnswers(
  { id, isStrict, exchanges }: Operation,
  runs: Run[],
  evidence: Evidence,
  store: StoreName,
): string[] {
  const began = Math.min(...exchanges.map(({ sentAt }) => sentAt));
  const disturbances = (until: number) =>
    [...evidence.aftermaths, ...evidence.stalls].filter((span) => overlaps(span, began, until));

  // The first release keeps renewing for as long as a client is slow to read.
  const endOf = (run: Run) =>
    run.release === 'first' && isLarge(id)
      ? Math.max(run.endedAt, ...run.calls.map(({ at }) => at))
      : run.endedAt;
  const isOverdue = ({ sentAt, endedAt, instance }: Exchange) => {
    const started = runs.filter(({ start, claim }) => (claim?.sentAt ?? start.at) <= endedAt);
    const lastRunEnd = Math.max(began, ...started.map(endOf));
    if (sentAt <= lastRunEnd + LEASE + SLACK) return false;
    const holdBack = RELEASES[instance!] === 'current' ? HOLD_BACK.afterFailure : 0;
    return !disturbances(endedAt).some(({ to }) => sentAt <= to + LEASE + holdBack + SLACK);
  };
  const isNeedless = (exchange: Exchange) => {
    if (isNotKept(exchange) && isLarge(id)) return false;
    if (!isNotKept(exchange)) return !isStrict || disturbances(exchange.endedAt).length === 0;
    // A result is given up only after a write of it has failed.
    return !runs.some(({ calls }) =>
      calls.some(({ call, type }) => call === 'complete' && type !== 'granted'),
    );
  };

  const found: Record<(typeof ANSWER_FINDINGS)[number], boolean> = {
    'wrong user': exchanges.some(
      ({ body }) => body && (JSON.parse(body) as Result).operation !== id,
    ),
    hung: exchanges.some(({ outcome }) => outcome === 'hung'),
    // The last is from the check after all the faults.
    blocked:
      !exchanges.slice(-1).some(isFinal) ||
      exchanges.some((each) => each.outcome === 409 && isOverdue(each)),
    'wrong status': exchanges.some(({ outcome }) => !OUTCOMES[store].includes(outcome)),
    'needless 410': exchanges.some((each) => each.outcome === 410 && isNeedless(each)),
  };
  return ANSWER_FINDINGS.filter((finding) => found[finding]);
}
