import type { Claim, IdempotencyStore } from 'nestjs-idempotency';
import { now } from '../history.js';
import type { Journal, StoreNote } from './journal.js';
import { STORE_TIMEOUT } from './settings.js';

/** By now the library has surely timed the call out. */
export const LATE = STORE_TIMEOUT + 200;

/** Notes what the store tells this process, so that the checker need not take the library's word for it. */
export function witnessed(store: IdempotencyStore, note: Journal): IdempotencyStore {
  function watch<Rest extends unknown[], Answer>(
    call: StoreNote['call'],
    send: (key: string, claim: Claim, ...rest: Rest) => Promise<Answer>,
    isGranted: (answer: Answer) => boolean,
  ): typeof send {
    return (key, claim, ...rest) => {
      const facts = { call, key, token: claim.token, sentAt: now() };
      const timer = setTimeout(() => note({ type: 'late', ...facts }), LATE).unref();
      const answer = send(key, claim, ...rest);
      answer.then(
        (value) => {
          clearTimeout(timer);
          if (isGranted(value)) note({ type: 'granted', ...facts });
        },
        () => {
          clearTimeout(timer);
          note({ type: 'rejected', ...facts });
        },
      );
      return answer;
    };
  }

  store.claim = watch('claim', store.claim.bind(store), ({ state }) => state === 'acquired');
  store.renew = watch('renew', store.renew.bind(store), Boolean);
  store.complete = watch('complete', store.complete.bind(store), Boolean);
  store.release = watch('release', store.release.bind(store), () => false);
  return store;
}
