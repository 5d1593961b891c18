import { deadline } from '../time.js';
import { refuse } from '../errors.js';

/** Claims are cheaper than transactions, so without a limit the queue for a connection could grow for ever. */
const BEGIN_LIMIT = 10_000;

export type Body = (tx: unknown) => Promise<unknown>;

/** Refuses a transaction that waits too long to begin. If it begins after all, `body` is not run. */
export function beginInTime(
  begin: (body: Body) => PromiseLike<unknown>,
  body: Body,
  retryAfter: number,
): Promise<unknown> {
  return new Promise((resolve, reject) => {
    let refusal: Error | undefined;
    const cancel = deadline(BEGIN_LIMIT, () => {
      const cause = new Error(`No transaction could begin within ${BEGIN_LIMIT} ms.`);
      reject((refusal = refuse.storeUnavailable(retryAfter, cause)));
    });
    const bodyInTime: Body = (tx) => {
      cancel();
      return refusal ? Promise.reject(refusal) : body(tx);
    };
    const run = async (): Promise<unknown> => begin(bodyInTime);
    run().finally(cancel).then(resolve, reject);
  });
}
