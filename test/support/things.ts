import { CurrentAttempt, Idempotent, type IdempotentOptions } from 'nestjs-idempotency';
import { decorateMethod, type AppSpec } from './apps.js';

export interface CallSpec extends AppSpec {
  options?: IdempotentOptions;
  /** Written above `@Idempotent()`. */
  decorators?: MethodDecorator[];
  /** Written below it. */
  innerDecorators?: MethodDecorator[];
  classDecorators?: ClassDecorator[];
  /** Given the instance, in its constructor. */
  construct?: (instance) => void;
}

/** A class whose `create` is protected by the `id` of its input, and counts its runs. */
export function things(handle, spec: CallSpec, kind: MethodDecorator[]) {
  const counter = { runs: 0 };
  class Things {
    constructor() {
      spec.construct?.(this);
    }
    async create(input, @CurrentAttempt() attempt?) {
      return handle({ input, attempt, run: ++counter.runs });
    }
  }
  decorateMethod(Things, 'create', [
    ...kind,
    ...(spec.decorators ?? []),
    Idempotent({ key: 'id', process: 'Things.create', ...spec.options }),
    ...(spec.innerDecorators ?? []),
  ]);
  Reflect.decorate(spec.classDecorators ?? [], Things);
  return { counter, Things };
}
