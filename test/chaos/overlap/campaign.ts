import { setTimeout as sleep } from 'node:timers/promises';
import { send } from '../../support/client.js';
import { chance } from '../../support/random.js';
import { until } from '../../support/servers/process.js';
import { now, type Fault } from '../history.js';
import type { Plan } from '../redis.campaign.js';
import { Rig } from '../rig.js';
import { USERS } from '../users.js';
import { check } from './checker.js';
import { introductionOf, readJournals, type Evidence } from './evidence.js';
import { Faults } from './faults.js';
import { count, failuresOf } from './figures.js';
import { buildFirstRelease } from './first-release.js';
import { memoryAtRest, readMemory } from './memory.js';
import { measureCapacity, overload } from './overload.js';
import { postgresStage } from './postgres.stage.js';
import { redisStage } from './redis.stage.js';
import { report, reportRound } from './report.js';
import { playRound, type Round } from './rounds.js';
import { SAFEGUARDS } from './safeguards.js';
import { deal } from './schedule.js';
import { LEASE, LONG_LIVED, STORE_TIMEOUT, type StoreName } from './settings.js';
import type { Stage } from './stage.js';
import { watchStalls } from './stalls.js';
import { Traffic } from './traffic.js';

export const STORES: Record<StoreName, { title: string; start: () => Promise<Stage> }> = {
  redis: { title: 'Redis', start: redisStage },
  postgres: { title: 'PostgreSQL', start: postgresStage },
};

/** `calm` is the longest time between two rounds. In a full run it is often longer than a hold-back. */
const TEMPO = {
  full: { clientShare: 1, warmUp: 5000, calm: 10_000 },
  short: { clientShare: 1 / 3, warmUp: 1000, calm: 500 },
};
const OVERLOAD_EVERY = 4;

/** Plays at least `plan.faults` rounds and `plan.size` requests. Returns for how many reasons the run fails. */
export async function overlapCampaign(
  plan: Plan,
  store: StoreName,
  isShort: boolean,
): Promise<number> {
  if (plan.without && !SAFEGUARDS[store].includes(plan.without)) {
    throw new Error(`Write --without and one of: ${SAFEGUARDS[store].join(', ')}.`);
  }
  const startedAt = now();
  buildFirstRelease();
  const stage = await STORES[store].start();
  const stalls: Fault[] = [];
  // The proxies run in this process, so to the apps its stall is a store freeze.
  const stopWatching = watchStalls((from, to) => stalls.push({ name: 'busy machine', from, to }));
  let rig: Rig | undefined;

  try {
    const { seed, without: sabotage } = plan;
    rig = await Rig.start(
      { seed, sabotage, lease: LEASE, storeTimeout: STORE_TIMEOUT, overlap: stage.settings },
      'overlap/app.js',
    );
    const { faults, ...measured } = await play(plan, TEMPO[isShort ? 'short' : 'full'], rig, stage);
    const audit = await stage.audit?.();
    const evidence = await gather(rig, faults, measured.rounds, stalls);
    const verdict = check(rig.operations, evidence, store, audit);
    const seconds = (now() - startedAt) / 1000;
    const figures = { ...measured, ...verdict, ...count(rig.operations), seconds };

    report(figures, STORES[store].title, !audit);
    const failures = failuresOf(figures, plan.size);
    console.log(['', ...failures].join('\n'));
    return failures.length;
  } finally {
    stopWatching();
    rig?.close();
    stage.close();
  }
}

async function play(plan: Plan, tempo: typeof TEMPO.full, rig: Rig, stage: Stage) {
  const { seed } = plan;
  const ports = rig.apps.map(({ port }) => port);
  const traffic = new Traffic(rig, stage, seed, Math.round(stage.clients * tempo.clientShare));
  const faults = new Faults(rig, stage, traffic);
  const hands = deal(seed, chosen(Object.keys(faults.kinds), plan.only));

  await introduceUsers(ports[0]);
  await traffic.steadyDuring(sleep(tempo.warmUp));
  await traffic.settled();
  const capacity = await measureCapacity(stage, traffic);
  await traffic.settled();
  const { live: base } = await readMemory(ports[LONG_LIVED]);

  const rounds: Round[] = [];
  const playRounds = async () => {
    // Each key is sent once more at the end.
    while (rounds.length < plan.faults || rig.requests + rig.operations.length < plan.size) {
      const number = rounds.length;
      await sleep(500 + chance(seed, number, 'calm') * tempo.calm);
      const flood =
        number % OVERLOAD_EVERY === 0 ? () => overload(stage, traffic, capacity) : undefined;
      const names = hands.next().value;
      const round = await playRound({ seed, number, names, overload: flood }, faults, ports);
      rig.checkApps();
      rounds.push(round);
      reportRound(round, rounds.length, rig.requests);
    }
  };
  await traffic.steadyDuring(playRounds());
  await traffic.settled();
  await traffic.sendAllAgain();
  rig.checkApps();
  rig.close();
  return { faults, rounds, capacity, memory: await memoryAtRest(ports[LONG_LIVED], base) };
}

function chosen(kinds: string[], only: string[] | undefined): string[] {
  const found = kinds.filter((name) => only?.some((part) => name.includes(part)) ?? true);
  if (found.length < 2) throw new Error(`--only must match two or more of: ${kinds.join(', ')}.`);
  return found;
}

async function introduceUsers(port: number): Promise<void> {
  for (const user of USERS) {
    const sent = { path: '/probe', key: introductionOf(user), headers: { 'x-user': user } };
    await until('the first answer', async () => (await send(port, sent)).status === 201);
  }
}

async function gather(
  rig: Rig,
  { exits, pauses }: Faults,
  rounds: Round[],
  stalls: Fault[],
): Promise<Evidence> {
  const journals = await readJournals(rig.ledgers, USERS);
  const aftermaths = rounds.flatMap(({ faults, recoveredAt }) =>
    faults.map((fault) => ({ ...fault, to: recoveredAt })),
  );
  return {
    ...journals,
    // A process that is killed while it is paused never notes its stall.
    stalls: [...journals.stalls, ...pauses],
    exits,
    faults: [...rounds.flatMap(({ faults }) => faults), ...stalls],
    aftermaths: [...aftermaths, ...stalls],
  };
}
