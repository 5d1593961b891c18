import { misuse } from './errors.js';
import { IdempotencyConfigError } from './options/config.error.js';

/** Is told of something that may give a wrong result. It logs a warning, or under `strict` throws. */
export type WarnOrRefuse = (warning: string) => void;

/** Under `strict`, for what shows only in a call. */
export function refuseCall(warning: string): never {
  throw misuse(`A call was refused, because strict is on. ${warning}`);
}

/** Under `strict`, for what the options show, so that it stops the boot. */
export function refuseOptions(warning: string, handler?: string): never {
  throw new IdempotencyConfigError('INVALID_OPTION', {
    option: 'strict',
    value: true,
    handler,
    fix: warning,
  });
}
