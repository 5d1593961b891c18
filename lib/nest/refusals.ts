import type { ExecutionContext } from '@nestjs/common';
import { tap, type Observable } from 'rxjs';

/** The refusal that a call got on its latest try, as it was thrown. */
export const refusals = new WeakMap<ExecutionContext, Error>();

/** The app's interceptors in `chain` may replace a refusal with another error, but not with a success. */
export function upholdRefusal(
  context: ExecutionContext,
  chain: Observable<unknown>,
): Observable<unknown> {
  const check = (): void => {
    const refusal = refusals.get(context);
    if (refusal) throw refusal;
  };
  return chain.pipe(tap({ next: check, complete: check }));
}
