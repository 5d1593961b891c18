import { randomUUID } from 'node:crypto';
import { setTimeout as sleep } from 'node:timers/promises';
import { send } from '../../support/client.js';
import { now } from '../history.js';
import { STORE_TIMEOUT } from './settings.js';

const STREAK = 5;
const INTERVAL = 25;
const LIMIT = 60_000;

/**
 * Milliseconds from now until an instance gives normal service: the answer to the first of five new keys
 * in a row that each succeed within `storeTimeout`.
 */
export async function timeToRecover(port: number): Promise<number> {
  const from = now();
  let streak: number[] = [];
  while (streak.length < STREAK) {
    if (now() - from > LIMIT) throw new Error(`An app did not recover in ${LIMIT / 1000} seconds.`);
    streak = (await probe(port)) ? [...streak, now()] : [];
    await sleep(INTERVAL);
  }
  return streak[0] - from;
}

function probe(port: number): Promise<boolean> {
  const signal = AbortSignal.timeout(STORE_TIMEOUT);
  return send(port, {
    path: '/probe',
    key: randomUUID(),
    headers: { 'x-user': 'probe' },
    signal,
  }).then(
    ({ status }) => status === 201,
    () => false,
  );
}
