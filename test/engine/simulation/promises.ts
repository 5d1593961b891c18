import type { Entry, Weather, World } from './world.js';

const isResult = ({ answer }: Entry) => answer?.startsWith('result');

/** The promises that one key's history breaks. `last` is the call that came after all faults had passed. */
export function brokenPromises(world: World, weather: Weather, last: Entry): string[] {
  const onKey = ({ key }) => key === last.key;
  const entries = world.entries.filter(onKey);
  const runs = entries.filter(({ startedAt }) => startedAt !== undefined);
  const successes = runs.filter(({ work }) => work === 'succeeded');
  const answers = entries.filter(isResult);
  const replays = answers.filter((entry) => !runs.includes(entry));
  const authorOf = ({ answer }: Entry) => successes.find(({ id }) => id === answer);
  const recordedAt = world.records.find(onKey)?.at ?? Infinity;
  const hasDeath = entries.some(({ connection }) => connection.isDead);
  const laterRuns = (run: Entry) => runs.filter(({ startedAt }) => startedAt! > run.startedAt!);

  const kept = {
    'every call is answered': entries.every(
      ({ answer, connection }) => answer || connection.isDead,
    ),
    'a result is that of the same request': answers.every(
      (entry) => authorOf(entry)?.fingerprint === entry.fingerprint,
    ),
    'no claim is granted after the record': world.grants
      .filter(onKey)
      .every(({ at }) => at < recordedAt),
    'every replay is the same': new Set(replays.map(({ answer }) => answer)).size <= 1,
    // Otherwise the first answered before its record, and then lost the key.
    'a second answer comes only from work that started after the first': answers
      .filter((entry) => runs.includes(entry))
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
      Boolean(weather.mishaps || weather.deaths || weather.partitions) || successes.length <= 1,
    'the success of a living instance is recorded':
      recordedAt < Infinity || successes.every(({ connection }) => connection.isDead),
    'no key stays in use': !/IN_USE|EXHAUSTED|UNAVAILABLE/.test(
      String(last.answer).replace('RESULT_UNAVAILABLE', ''),
    ),
    'a replayed result stays, unless its instance dies':
      hasDeath || replays.length === 0 || last.answer !== 'RESULT_UNAVAILABLE',
    'only a death leaves an outcome unknown': hasDeath || last.answer !== 'OUTCOME_UNKNOWN',
  };
  return Object.keys(kept).filter((promise) => !kept[promise]);
}
