import { ofCheckout } from './checkout-promises.js';
import type { History, Shutdown, Try } from './history.js';
import { CHECKOUTS } from './shop.js';
import { LONGEST_SHUTDOWN, type Weather } from './world.js';

type Promises = Record<string, boolean>;

const hasValue = ({ answer }: Try) => /^(result|value) /.test(answer ?? '');
const hasRun = ({ startedAt }: Try) => startedAt !== undefined;
const hasSucceeded = ({ succeededAt }: Try) => succeededAt !== undefined;
const isReplay = (work: Try) => hasValue(work) && !hasRun(work);
const areAlike = (tries: Try[]) => new Set(tries.map(({ answer }) => answer)).size <= 1;

/** The promises that one play has broken, each with the key or the shutdown that shows it. */
export function brokenPromises(history: History, weather: Weather) {
  const broken: { promise: string; by: string }[] = [];
  const check = (by: string, promises: Promises) => {
    for (const promise in promises) if (!promises[promise]) broken.push({ promise, by });
  };
  if (weather.checkouts) {
    for (const key of CHECKOUTS) check(key, ofCheckout(key, history, weather));
    return broken;
  }
  for (const { last, listedSteps } of history.endings) {
    const calls = history.calls.filter(({ key }) => key === last.key);
    check(last.key, ofKey(calls, last, history, weather));
    if (last.isTransactional) check(last.key, { ...ofCommits(calls), ...ofLastCall(calls, last) });

    const allSteps = history.steps.filter(({ key }) => key.startsWith(last.key));
    for (const stepKey of new Set(allSteps.map(({ key }) => key))) {
      const steps = allSteps.filter(({ key }) => key === stepKey);
      check(stepKey, ofStep(steps, history, weather));
      if (listedSteps && history.recordedAt(stepKey) < last.askedAt) {
        check(stepKey, ofListing(steps, listedSteps));
      }
      if (steps[0].isTransactional) check(stepKey, ofCommits(steps));
    }
  }
  history.shutdowns.forEach((shutdown, index) => {
    check(`shutdown ${index}`, ofShutdown(shutdown, history));
  });
  return broken;
}

/** `last` is the call that came after all faults had passed. */
function ofKey(calls: Try[], last: Try, history: History, weather: Weather): Promises {
  const runs = calls.filter(hasRun);
  const successes = runs.filter(hasSucceeded);
  const answers = calls.filter(hasValue);
  const replays = calls.filter(isReplay);
  const authorOf = ({ answer }: Try) => successes.find(({ id }) => id === answer);
  const recordedAt = history.recordedAt(last.key);
  const hasDeath = calls.some(({ connection }) => connection.isDead);
  const laterRuns = (run: Try) => runs.filter(({ startedAt }) => startedAt! > run.startedAt!);

  return {
    'every call is answered': calls.every(({ answer, connection }) => answer || connection.isDead),
    'a result is that of the same request': answers.every(
      (call) => authorOf(call)?.fingerprint === call.fingerprint,
    ),
    'no claim is granted after the record': history.grants
      .filter(({ key }) => key === last.key)
      .every(({ at }) => at < recordedAt),
    'every replay is the same': areAlike(replays),
    // Otherwise the first answered before its record, and then lost the key.
    'a second answer comes only from work that started after the first': answers
      .filter(hasRun)
      .every(
        (run) =>
          !laterRuns(run).some(
            (later) => later.answer === later.id && later.startedAt! < run.answeredAt!,
          ),
      ),
    'work that follows a success is told so': successes.every((run) =>
      laterRuns(run).every(({ isTakeover }) => isTakeover),
    ),
    'work succeeds once under reject': last.key.startsWith('retry') || successes.length <= 1,
    'work succeeds once with no fault, or only an outage':
      mayRepeatWork(weather) || successes.length <= 1,
    'the success of a living instance is recorded':
      recordedAt < Infinity || successes.every(({ connection }) => connection.isDead),
    'no key stays in use': !/IN_USE|EXHAUSTED|STORE_UNAVAILABLE/.test(String(last.answer)),
    'a replayed result stays, unless its instance dies':
      hasDeath || replays.length === 0 || last.answer !== 'RESULT_UNAVAILABLE',
    'only a death leaves an outcome unknown': hasDeath || last.answer !== 'OUTCOME_UNKNOWN',
  };
}

/** `steps` are all the tries at one step of one key. */
function ofStep(steps: Try[], history: History, weather: Weather): Promises {
  const [{ key }] = steps;
  const runs = steps.filter(hasRun);
  const replays = steps.filter(isReplay);
  return {
    // One that was asked for earlier may have been told, before the record, that it could run.
    'a recorded step never runs again': runs.every(
      ({ askedAt }) => askedAt < history.recordedAt(key),
    ),
    'a step replays one value, that of the same request':
      areAlike(replays) &&
      replays.every(({ answer, fingerprint }) =>
        runs.some((run) => run.id === answer && run.fingerprint === fingerprint),
      ),
    'a step succeeds once under reject, or with no fault':
      (key.startsWith('retry') && mayRepeatWork(weather)) || runs.filter(hasSucceeded).length <= 1,
  };
}

/** `forget` removes only the steps that `inspect` lists. */
function ofListing(steps: Try[], listedSteps: string[]): Promises {
  const isListed = listedSteps.some((name) => steps[0].key.endsWith(`:${name}`));
  return steps.some(({ connection }) => connection.isDead)
    ? { 'a recorded step is listed, even after a death': isListed }
    : { 'a recorded step is listed': isListed };
}

/** For transactional calls and steps, whatever the faults. */
function ofCommits(tries: Try[]): Promises {
  const commits = tries.filter(hasSucceeded);
  const hadCommitted = ({ answer, answeredAt }: Try) =>
    commits.some(({ id, succeededAt }) => id === answer && succeededAt! < answeredAt!);
  return {
    'work that committed never commits again': commits.length <= 1,
    'work is reported as done only after its commit': tries
      .filter((work) => hasValue(work) && hasRun(work) && !work.isProvisional)
      .every(hadCommitted),
    'work is replayed only after its commit': tries.filter(isReplay).every(hadCommitted),
  };
}

function ofLastCall(calls: Try[], last: Try): Promises {
  const commit = calls.find((call) => call !== last && hasSucceeded(call));
  const replay = commit?.fingerprint === last.fingerprint ? commit.id : 'KEY_REUSED';
  return { 'work that committed is replayed in the end': !commit || last.answer === replay };
}

function ofShutdown(shutdown: Shutdown, history: History): Promises {
  const { connection, isReachable, duration, endedAt = Infinity } = shutdown;
  const ends = { 'a shutdown ends in time': duration <= LONGEST_SHUTDOWN };
  if (!isReachable) return ends;
  const isOwn = (work: Try) => work.connection === connection;
  // A transaction's record cannot be lost, since it commits with its work.
  const successes = [...history.calls, ...history.steps].filter(
    (work) => isOwn(work) && hasSucceeded(work) && !work.isTransactional,
  );
  const openSteps = history.steps.filter(
    (step) => isOwn(step) && step.askedAt < endedAt && (step.answeredAt ?? Infinity) > endedAt,
  );
  return {
    ...ends,
    'a shutdown loses no result': successes.every(({ key }) => history.recordedAt(key) < endedAt),
    'a shutdown leaves no claim': !shutdown.claimsLeft,
    'a shutdown waits for a step that outlives its attempt': openSteps.length === 0,
    'a shutdown leaves no timer': !shutdown.timersLeft,
  };
}

function mayRepeatWork({ mishaps, deaths, partitions }: Weather) {
  return Boolean(mishaps || deaths || partitions);
}
