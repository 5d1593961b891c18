import { isNotKept, type Exchange, type Operation } from '../history.js';
import { explain, type Repeat } from './causes.js';
import type { Evidence, KeyLine } from './evidence.js';
import { isGranted, leaseEnd, storeLinesIn, type Run } from './runs.js';
import { LEASE, STORE_TIMEOUT, type Result } from './settings.js';

export const REPEAT_FINDINGS = [
  'no effect',
  'rerun after record',
  'unexplained second effect',
  'unexplained second answer',
  'success after a lapsed lease',
];

export interface Repeats {
  /** Each is one of `REPEAT_FINDINGS`, and then perhaps a colon and the reason. */
  findings: string[];
  secondEffects: Repeat[];
  /** Those second effects whose key also had a second answer. */
  secondAnswers: Repeat[];
}

/** Judges a key's effects on Redis, where each repeat needs a cause. */
export function examineRepeats(
  { isStrict, exchanges }: Operation,
  lines: KeyLine[],
  runs: Run[],
  evidence: Evidence,
): Repeats {
  const findings: string[] = [];
  const effects = inOrderOfClaims(runs.filter(({ effectAt }) => effectAt !== undefined));
  const storeLines = storeLinesIn(lines);
  const answers = [...new Set(exchanges.flatMap(({ body }) => body ?? []))].map((body) =>
    effects.find(({ attempt }) => attempt === (JSON.parse(body) as Result).attempt),
  );

  const isSaidDone = exchanges.some(isNotKept);
  if (answers.includes(undefined) || (isSaidDone && effects.length === 0)) {
    findings.push('no effect');
  }
  const recordedAt = storeLines.find(isGranted('complete'))?.at ?? Infinity;
  if (runs.some(({ claim, start }) => (claim?.sentAt ?? start.at) > recordedAt)) {
    findings.push('rerun after record');
  }

  const secondEffects: Repeat[] = [];
  const claims = storeLines.filter(({ call }) => call === 'claim');
  for (const [index, next] of effects.slice(1).entries()) {
    const repeat = isStrict
      ? "the route is under 'reject'"
      : explain(effects[index], next, claims, evidence);
    if (typeof repeat === 'string') findings.push(`unexplained second effect: ${repeat}`);
    else secondEffects.push(repeat);
  }

  const answered = effects.filter((run) => answers.includes(run));
  const doubt = answers.length > 1 && doubtOf(answered, answers.length);
  if (doubt) findings.push(`unexplained second answer: ${doubt}`);
  if (answered.some((run) => answeredOnLapsedLease(run, exchanges))) {
    findings.push('success after a lapsed lease');
  }
  const secondAnswers = secondEffects.filter(({ holder }) =>
    answered.slice(0, -1).includes(holder),
  );
  return { findings, secondEffects, secondAnswers };
}

/** A process that was paused learns of its claim late, but the first claim is the one that saw no takeover. */
function inOrderOfClaims(runs: Run[]): Run[] {
  const sentAt = ({ claim, start }: Run) => claim?.sentAt ?? start.at;
  return runs.toSorted((a, b) => Number(a.takeover) - Number(b.takeover) || sentAt(a) - sentAt(b));
}

/** A key may have several answers only if all but one were given while their write was failing. */
function doubtOf(answered: Run[], answers: number): string | undefined {
  if (answers > answered.length) return 'one run gave different bytes';
  if (answered.filter(({ recordedAt }) => recordedAt).length > 1) return 'both were recorded';
  if (answered.filter((run) => !hasFailedWrite(run)).length > 1) return 'no write had failed';
}

function hasFailedWrite({ calls, recordedAt, exit }: Run): boolean {
  const hasFailed = calls.some(({ call, type }) => call === 'complete' && type !== 'granted');
  // A process that ends while its write is under way notes nothing.
  const lastNoteAt = calls.at(-1)?.at ?? 0;
  return hasFailed || (!recordedAt && exit !== undefined && exit.from < lastNoteAt + LEASE);
}

/** The current release may answer without a record only while it knows that its lease holds. */
function answeredOnLapsedLease(run: Run, exchanges: Exchange[]): boolean {
  const answer = exchanges.find(({ body, isReplay }) => !isReplay && body?.includes(run.attempt));
  const write = run.calls.find(({ call }) => call === 'complete');
  if (run.release !== 'current' || !answer || !write) return false;
  if (run.recordedAt !== undefined && run.recordedAt <= answer.endedAt) return false;
  const failedAt = Math.min(write.at, write.sentAt + STORE_TIMEOUT);
  return failedAt > leaseEnd(run, answer.endedAt);
}
